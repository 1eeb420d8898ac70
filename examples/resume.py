"""A frontend is killed in mid-answer. Its successor carries on from the daemon's KV, with no prefill.

All that a frontend must keep for that is the sequence's id and the tokens so far. The successor claims
the sequence, so a predecessor that was only stalled can no longer write to it.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import attnd

QUESTION = ("user", "Name the planets of the solar system in order.")
ANSWER_TOKENS = 24


def frontend(address: str, notes: Path) -> None:
    import attnd.transformers
    import smollm
    import torch

    model, tokenizer = smollm.load()
    prompt = smollm.chat_tokens(tokenizer, QUESTION)
    saved = json.loads(notes.read_text()) if notes.exists() else {"seq_ids": [], "tokens": prompt.tolist()}
    with attnd.Client(address) as client, attnd.transformers.attach(model, client, name="answers") as remote:
        past, tokens = remote.past(saved["seq_ids"], claim=True), torch.tensor(saved["tokens"])
        past.crop(tokens.shape[1] - 1)  # the daemon may be a token ahead of the notes
        print(f"computing {tokens.shape[1] - past.get_seq_length()} of {tokens.shape[1]} tokens", flush=True)
        while tokens.shape[1] < prompt.shape[1] + ANSWER_TOKENS:
            tokens = smollm.extend(model, tokens, past, 1)
            notes.with_suffix(".new").write_text(
                json.dumps({"seq_ids": past.seq_ids, "tokens": tokens.tolist()})
            )
            notes.with_suffix(".new").replace(notes)
            print(json.dumps(tokenizer.decode(tokens[0, prompt.shape[1] :])), flush=True)


def main() -> None:
    with attnd.launch() as client, tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, client.address, f"{folder}/notes.json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first:
            assert first.stdout
            lines = [first.stdout.readline().strip() for _ in range(8)]
            first.kill()
        print(f"first frontend, {lines[0]}, was killed at: {lines[-1]}")
        lines = subprocess.check_output(command, text=True).splitlines()
        print(f"second frontend, {lines[0]}, ended with: {lines[-1]}")


if __name__ == "__main__":
    if len(sys.argv) > 1:
        frontend(sys.argv[1], Path(sys.argv[2]))
    else:
        main()
