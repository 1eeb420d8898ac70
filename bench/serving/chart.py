"""The chart of throughput against latency."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from .daemon import Json


def draw(results: Json, path: Path) -> None:
    """One panel for each length of context, with a point for each number of connections."""
    crowds = [result for result in results["workloads"].values() if "sweep" in result]
    figure = Figure(figsize=(4.8 * len(crowds), 3.8), layout="constrained")
    figure.suptitle(f"One GQA token for each request, on {results['device']}")
    for axes, crowd in zip(figure.subplots(1, len(crowds), squeeze=False)[0], crowds, strict=True):
        rates = [point["requests_per_s"] for point in crowd["sweep"]]
        for key, label, style in (("p50_us", "median", "o-"), ("p99_us", "99th percentile", ".--")):
            axes.plot(rates, [point[key] / 1e6 for point in crowd["sweep"]], style, label=label)
        for point in crowd["sweep"]:
            place = (point["requests_per_s"], point["p50_us"] / 1e6)
            axes.annotate(str(point["connections"]), place, xytext=(6, -9), textcoords="offset points")
        axes.set(title=f"{crowd['context']:,}-token contexts", yscale="log", xlim=(0, 1.12 * max(rates)))
        axes.set(xlabel="requests a second (labels: connections)", ylabel="round trip")
        axes.xaxis.set_major_formatter(EngFormatter())
        axes.yaxis.set_major_formatter(EngFormatter("s"))
        axes.grid(alpha=0.3)
        axes.legend(loc="upper left")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, metadata={"Date": None})
