"""The load test's table in docs/performance/serving.md, and its chart."""

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from .daemon import Json

_ROWS = {
    "long_contexts": (
        "{connections} connections, each one GQA token on its own {context:,}-token context",
        "{requests_per_s:,.0f} requests/s in batches of {mean_batch:.0f}:"
        " **{bandwidth_share:.0%}** of a streaming kernel's {device_gb_per_s:,.0f} GB/s",
    ),
    "short_contexts": ("The same on {context:,}-token contexts", "**{requests_per_s:,.0f} requests/s**"),
    "several_loops": (
        "The same with `--loops {loops}`",
        "**{requests_per_s:,.0f} requests/s** in batches of {mean_batch:.0f}",
    ),
    "large_tensors": (
        "A prefill of {mib:.0f} MiB in and out, through the Python client and a Unix socket",
        "**{gb_per_s:.1f} GB/s**",
    ),
    "lone_request": (
        "One connection, one such token, TCP",
        "**{overhead_us:.0f} µs** beyond the kernel's {kernel_us:.0f}",
    ),
    "cuda_shared_memory": (
        "MLA on 64 × 1,024 tokens with 128 heads, through CUDA shared memory and a Unix socket",
        "**{overhead_us:.0f} µs** beyond the kernel's {kernel_us:.0f}",
    ),
    "system_shared_memory": (
        "The same through system shared memory",
        "**{overhead_us:.0f} µs** beyond the kernel and {copies_us:.0f} µs of PCIe copies",
    ),
    "decode_beside_prefill": (
        "One decoding connection beside long prefills",
        "**{added_p99_us:+,.0f} µs** at the 99th percentile;"
        " a prefill takes {prefill_ms:.0f} ms, and {prefill_alone_ms:.0f} alone",
    ),
    "python_client": (
        "One GQA token through the Python client",
        "**{added_us:+.0f} µs** on a bare socket's {socket_p50_us:.0f}",
    ),
    "start_up": ("Process start to the first MLA reply", "**{first_reply_s:.2f} s**"),
    "idle": ("Idle", "{cpu_share:.2%} of a core"),
    "memory_growth": (
        "{replies:,} tiny requests",
        "resident memory {growth:+.2%}, from {resident_mib:.0f} MiB",
    ),
    "scaling": (
        "Host time for a tiny request",
        "{host_us:.1f} µs; {ten_times_connections:.2f}× with ten times the connections and sequences,"
        " {ten_times_pages:.2f}× with ten times the pages",
    ),
}


def table(results: Json) -> str:
    lines = [
        "{device} and {host}; {date}.\n".format(**results),
        "| Workload | Median, µs | 99th percentile, µs | Result |",
        "| --- | ---: | ---: | --- |",
    ]
    for name, (workload, outcome) in _ROWS.items():
        if (figures := results["workloads"].get(name)) and "skipped" not in figures:
            times = [f"{figures[key]:,.0f}" if key in figures else "–" for key in ("p50_us", "p99_us")]
            lines.append(f"| {' | '.join([workload, *times, outcome]).format(**figures)} |")
    return "".join(f"{line}\n" for line in lines)


def draw(figure: Figure, results: Json) -> None:
    """One panel for each length of context, with a point for each number of connections."""
    sweeps = [result for result in results["workloads"].values() if "sweep" in result]
    if not sweeps:
        return
    figure.set_size_inches(4.5 * len(sweeps), 3.4)
    figure.suptitle(f"One GQA token for each request, on {results['device']}")
    for axes, workload in zip(figure.subplots(1, len(sweeps), squeeze=False)[0], sweeps, strict=True):
        rates = [point["requests_per_s"] for point in workload["sweep"]]
        for key, label, style in (("p50_us", "median", "o-"), ("p99_us", "99th percentile", ".--")):
            axes.plot(rates, [point[key] / 1e6 for point in workload["sweep"]], style, label=label)
        for point in workload["sweep"]:
            place = (point["requests_per_s"], point["p50_us"] / 1e6)
            axes.annotate(str(point["connections"]), place, xytext=(6, -9), textcoords="offset points")
        axes.set(title=f"{workload['context']:,}-token contexts", yscale="log", xlim=(0, 1.12 * max(rates)))
        axes.set(xlabel="requests a second (labels: connections)", ylabel="round trip")
        axes.xaxis.set_major_formatter(EngFormatter())
        axes.yaxis.set_major_formatter(EngFormatter("s"))
        axes.grid(alpha=0.3)
        axes.legend(loc="upper left", frameon=False)
