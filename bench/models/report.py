"""The tables of docs/performance/models.md."""

from .shapes import Json


def table(results: Json) -> str:
    lines = ["{device}; PyTorch {torch}; {date}.".format(**results)]
    if attach := results.get("attach"):
        lines += [
            "",
            f"`generate` of transformers {attach['transformers']}. First token / each step, ms:",
            "",
        ]
        lines += ["| Batch × prompt | PyTorch's attention | `attach`, mapped | `attach`, over HTTP | Ratio |"]
        lines += ["| --- | ---: | ---: | ---: | ---: |"]
        for case in attach["cases"]:
            paths = (case.get(path) for path in ("pytorch", "mapped", "http"))
            times = ["{first_ms:,.0f} / {step_ms:.1f}".format(**path) if path else "–" for path in paths]
            ratio = "{:.2f} ({:.2f} to {:.2f})".format(case["step_ratio"], *case["step_ratio_quartiles"])
            lines.append(f"| {case['batch']} × {case['prompt']:,} | {' | '.join(times)} | {ratio} |")
    lines += ["", "| On leases | |", "| --- | ---: |"]
    if frontend := results.get("frontend"):
        lines += [
            "| The example frontend's step, on {context:,} tokens | {step_ms:.2f} ms |".format(**frontend),
            "| After a kill, from having loaded its weights to its next token, with {prefilled} tokens"
            " prefilled | {first_token_s:.2f} s |".format(**frontend["successor"]),
            "| Before that, opening the GPU and loading kernels | {warm_up_s:.2f} s |".format(
                **frontend["successor"]
            ),
        ]
    if leases := results.get("leases"):
        lines += [
            "| `step.advance()` for {sequences} sequences of {context:,} tokens | {advance_us:,} µs |".format(
                **leases
            ),
            "| The same with `ahead={ahead}`, in the mean | {ahead_us:,} µs |".format(**leases),
            "| A whole `with mapped.step()` block for those sequences | {block_us:,} µs |".format(**leases),
        ]
    return "".join(f"{line}\n" for line in lines)
