"""Two frontends answer different questions from forks of one prompt, which is computed and stored once."""

import subprocess
import sys

import attnd
import attnd.transformers
import smollm

SYSTEM = ("system", "You are a geography tutor. Answer each question in one short, plain sentence. " * 8)
QUESTIONS = ["What is the capital of France?", "What is the capital of Japan?"]


def frontend(address: str, prompt_id: int, question: str) -> None:
    model, tokenizer = smollm.load()
    with attnd.Client(address) as client, attnd.transformers.attach(model, client, name="tutor") as remote:
        prompt = smollm.chat_tokens(tokenizer, SYSTEM, ("user", question))
        with remote.past([prompt_id]).fork() as past:
            shared = past.get_seq_length()
            answer = smollm.extend(model, prompt, past, 16)[0, prompt.shape[1] :]
        text = tokenizer.decode(answer, skip_special_tokens=True)
        print(f"[{shared} of {prompt.shape[1]} tokens shared] {text}")


def main() -> None:
    model, tokenizer = smollm.load()
    with attnd.launch() as client, attnd.transformers.attach(model, client, name="tutor") as remote:
        past = remote.past()
        smollm.extend(model, smollm.chat_tokens(tokenizer, SYSTEM, add_generation_prompt=False), past, 1)
        command = [sys.executable, __file__, client.address, str(past.seq_ids[0])]
        frontends = [subprocess.Popen([*command, question]) for question in QUESTIONS]
        sys.exit(max(abs(process.wait()) for process in frontends))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        frontend(sys.argv[1], int(sys.argv[2]), sys.argv[3])
    else:
        main()
