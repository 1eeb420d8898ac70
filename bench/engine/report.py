"""The table of docs/performance/vllm.md."""

from typing import Any

_ROWS = {
    "step_ms": "One sequence, ms a step",
    "first_token_ms": "First token of 32,768, ms",
    "prefix_hit_ms": "The same with 64 more tokens, on a prefix hit, ms",
    "shared_prompt_tokens_per_s": "128 requests on one 8,192-token prompt and 128 tokens each: tokens/s",
    "mixed_tokens_per_s": "256 requests of 100 to 8,000 tokens, log-uniform: tokens/s",
    "other_memory_gib": "PyTorch's memory beyond weights and KV, GiB",
}


def table(results: dict[str, Any]) -> str:
    lines = ["| Workload | FlashAttention-3 | attnd | Speed-up |", "| --- | ---: | ---: | ---: |"]
    for name, label in _ROWS.items():
        if len(results.get(name, ())) == 2:
            theirs, ours = results[name]["FA3"], results[name]["attnd"]
            ratio = (
                ""
                if name.endswith("gib")
                else f"{theirs / ours if name.endswith('ms') else ours / theirs:.2f}"
            )
            cells = (f"{value:,.{2 if value < 100 else 0}f}" for value in (theirs, ours))
            lines.append(f"| {label} | {' | '.join(cells)} | {ratio} |")
    setup = "{device}; vLLM {vllm}; PyTorch {torch}; {kv_gib:g} GiB of KV each; {date}.".format(**results)
    return "\n".join([*lines, "", setup, ""])
