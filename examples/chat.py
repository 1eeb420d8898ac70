"""Chat with a model whose context lives in a daemon. Each line of input is one turn."""

import sys

import attnd
import attnd.transformers
import smollm
import torch


def main() -> None:
    model, tokenizer = smollm.load()
    turns: list[tuple[str, str]] = []
    cached = torch.zeros(0, dtype=torch.long)
    with attnd.launch() as client, attnd.transformers.attach(model, client) as remote, remote.past() as past:
        print("Say something; Ctrl-D ends the chat.", file=sys.stderr)
        for line in sys.stdin:
            turns.append(("user", line.strip()))
            prompt = smollm.chat_tokens(tokenizer, *turns)
            # Text can tokenise differently the second time, so keep only the part that still matches.
            same = cached[: prompt.shape[1] - 1]
            kept = int((same == prompt[0, : len(same)]).cumprod(0).sum())
            past.crop(kept - len(cached))
            tokens = smollm.extend(model, prompt, past, 48)[0]
            cached = tokens[:-1]
            turns.append(("assistant", tokenizer.decode(tokens[prompt.shape[1] :], skip_special_tokens=True)))
            print(f"[{kept} tokens were in the daemon] {turns[-1][1]}", flush=True)


if __name__ == "__main__":
    main()
