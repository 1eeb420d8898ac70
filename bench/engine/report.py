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


def _connector(results: dict[str, Any]) -> list[str]:
    rows = (
        (
            "First token of 32,768 that an engine before it computed, ms",
            "first_token_ms",
            "loaded_first_token_ms",
        ),
        ("First token of a new 32,768, ms", "first_token_ms", "saved_first_token_ms"),
        ("The 256 requests, of which none hits: tokens/s", "mixed_tokens_per_s", "missing_tokens_per_s"),
    )
    lines = [
        "",
        "| On attnd's backend | Alone | With the connector | Speed-up |",
        "| --- | ---: | ---: | ---: |",
    ]
    return lines + [_row(label, name, results[name]["attnd"], results[other]) for label, name, other in rows]


def _row(label: str, name: str, before: float, after: float) -> str:
    ratio = "" if name.endswith("gib") else f"{before / after if name.endswith('ms') else after / before:.2f}"
    cells = (f"{value:,.{2 if value < 100 else 0}f}" for value in (before, after))
    return f"| {label} | {' | '.join(cells)} | {ratio} |"


def table(results: dict[str, Any]) -> str:
    lines = ["| Workload | FlashAttention-3 | attnd | Speed-up |", "| --- | ---: | ---: | ---: |"]
    for name, label in _ROWS.items():
        if len(results.get(name, ())) == 2:
            lines.append(_row(label, name, results[name]["FA3"], results[name]["attnd"]))
    if "loaded_first_token_ms" in results and "attnd" in results.get("first_token_ms", ()):
        lines += _connector(results)
    setup = "{device}; vLLM {vllm}; PyTorch {torch}; {kv_gib:g} GiB of KV each; {date}.".format(**results)
    return "\n".join([*lines, "", setup, ""])
