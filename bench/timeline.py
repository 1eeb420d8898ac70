"""Draws one SM of a trace from `attnd profile` as a picture. Needs matplotlib and perfetto."""

import argparse
import importlib
from collections import defaultdict
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

Spans = dict[tuple[str, str], list[tuple[float, float]]]  # beginnings and lengths, by warp group and event

COLOURS = {"gemm": "#d1490a", "wait": "#b5b5b5", "issue": "#1f5fa8", "write": "#2f7d32"}
OTHER_COLOUR = "#8a5fb0"


def read_spans(trace: Path, sm: int) -> Spans:
    protos = importlib.import_module("perfetto.protos.perfetto.trace.perfetto_trace_pb2")
    paths: dict[int, tuple[str, ...]] = {0: ()}
    begun: dict[int, list[tuple[str, int]]] = defaultdict(list)
    spans: Spans = defaultdict(list)
    for packet in protos.Trace.FromString(trace.read_bytes()).packet:
        track, event = packet.track_descriptor, packet.track_event
        if track.uuid:
            paths[track.uuid] = (*paths[track.parent_uuid], track.name)
        elif event.name:
            begun[event.track_uuid].append((event.name, packet.timestamp))
        else:
            (name, begin_ns), (_, parent, group) = begun[event.track_uuid].pop(), paths[event.track_uuid]
            if parent == f"SM {sm}" and not name.startswith("block "):
                spans[group, name].append((begin_ns / 1e3, (packet.timestamp - begin_ns) / 1e3))
    return spans


def draw(spans: Spans, picture: Path) -> None:
    rows = sorted(spans, key=lambda row: (row[0], min(spans[row])))
    figure = Figure((10, 0.7 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for y, (group, name) in enumerate(rows):
        colour = COLOURS.get(name.split("-")[0], OTHER_COLOUR)
        axes.broken_barh(spans[group, name], (y - 0.4, 0.8), color=colour, linewidth=0)
        if y == 0 or rows[y - 1][0] != group:
            axes.axhline(y - 0.5, color="black", linewidth=0.6)
            axes.text(1.01, y, group, va="center", transform=axes.get_yaxis_transform())
    axes.set_yticks(range(len(rows)), [name for _, name in rows])
    axes.set(xlabel="µs from the start of the first block", xlim=(0, None), ylim=(len(rows) - 0.5, -0.5))
    figure.savefig(picture, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.timeline", description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("picture", type=Path, help="an .svg or .png file to write")
    parser.add_argument("--sm", type=int, default=0)
    options = parser.parse_args()
    spans = read_spans(options.trace, options.sm)
    if not spans:
        parser.error(f"{options.trace} has no events on SM {options.sm}")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "attnd", "font.size": 9})
    draw(spans, options.picture)


if __name__ == "__main__":
    main()
