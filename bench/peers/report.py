"""Rewrites the marked blocks of docs/performance.md and docs/performance/, and draws the figures.

A block lies between the lines `<!-- results: NAME -->` and `<!-- end -->`. NAME is `setup`, `summary`
followed by nothing or by tables' names, the name of one table, `verdict` and such a name for
its worst case and its figure, `serving` for the load test, or `models`.
"""

import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..engine import report as engine_report
from ..models import report as models_report
from ..serving import report as serving_report
from .figures import draw_figures
from .results import OURS, YARDSTICKS, Result, Table, load_own_form, load_tables, recorded_rows, verdict

_BLOCK = re.compile(r"(<!-- results: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
_OWN_TABLES = {"serving": serving_report.table, "models": models_report.table, "vllm": engine_report.table}
_NOTHING = "–"


def _number(value: float | None) -> str:
    return _NOTHING if not value else f"{value:,.1f}" if value < 1000 else f"{value:,.0f}"


def _ratio(value: float | None) -> str:
    """A loss beyond the 3% of a tie stands out."""
    return _NOTHING if not value else f"**{value:.2f}**" if round(value, 2) < 0.97 else f"{value:.2f}"


def _share(value: float | None) -> str:
    return f"{value:.0%}" if value else _NOTHING


def _times(cold: float | None, back_to_back: float | None) -> str:
    return _number(cold) + (f" / {_number(back_to_back)}" if cold and back_to_back else "")


def _markdown(columns: dict[str, list[str]]) -> str:
    """Leaves out the columns that hold nothing."""
    kept = {name: cells for name, cells in columns.items() if set(cells) != {_NOTHING}}
    rules = [
        "---:" if all(re.match(r"\**[\d–]", cell) for cell in cells) else "---" for cells in kept.values()
    ]
    rows: list[Iterable[str]] = [kept, rules, *zip(*kept.values(), strict=True)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _measured(result: Result, name: str) -> str:
    if name in result.failures:
        return "failed"
    return _times(result.cold_us.get(name), result.back_to_back_us.get(name))


def detail(table: Table) -> str:
    run, results = table.run, table.results
    columns = {
        name: [value if isinstance(value := r.shape[name], str) else f"{value:,}" for r in results]
        for name in results[0].shape
    }
    for name in [OURS, *table.peers(False)]:
        columns[f"{name}, µs"] = [_measured(r, name) for r in results]
    for name in table.peers(True):
        columns[f"{name} †"] = [
            _times(run.recorded(r).get(name), run.recorded(r, "back_to_back_us").get(name)) for r in results
        ]
    columns["Speed-up"] = [_ratio(ratio) for ratio in table.speedups(False)]
    columns["Speed-up †"] = [_ratio(ratio) for ratio in table.speedups(True)]
    columns["TFLOP/s"] = [_number(r.us and r.flop / r.us / 1e6) for r in results]
    columns["GB/s"] = [_number(r.us and r.bytes / r.us / 1e3) for r in results]
    columns["Ceiling"] = [_share(run.ceiling_share(r)) for r in results]
    return _markdown(columns)


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value]
    return statistics.geometric_mean(known) if known else None


def _spread(ratios: Sequence[float | None]) -> str:
    known = [ratio for ratio in ratios if ratio]
    part = f", {len(known)} cases" if len(known) < len(ratios) else ""
    return f"{_ratio(_mean(known))} ({min(known):.2f} to {max(known):.2f}{part})" if known else _NOTHING


def _count(table: Table) -> str:
    failed = sum(result.us is None for result in table.results)
    return str(len(table.results)) + (f", **{failed} failed**" if failed else "")


def _peers(table: Table) -> str:
    others = [name for name in table.peers(False) if name not in YARDSTICKS]
    return ", ".join(others + [f"{name} †" for name in table.peers(True)]) or _NOTHING


def summary(tables: Sequence[Table]) -> str:
    """Geometric means, with the worst and the best case."""
    return _markdown(
        {
            "Table": [f"`{table.name}`" for table in tables],
            "Cases": [_count(table) for table in tables],
            "Peers": [_peers(table) for table in tables],
            "Speed-up": [_spread(table.speedups(False)) for table in tables],
            "Speed-up †": [_spread(table.speedups(True)) for table in tables],
            "Ceiling": [_share(_mean(map(table.run.ceiling_share, table.results))) for table in tables],
        }
    )


def _span(least: float, most: float) -> str:
    return " to ".join(dict.fromkeys(f"{round(value, 1):,}" for value in (least, most)))


def setup(tables: Sequence[Table]) -> str:
    """Where the suites ran. Runs on one kind of machine share a line, with the range of their ceilings."""
    machines: dict[str, list[dict[str, float]]] = {}
    for run in (table.run for table in tables):
        ceilings = machines.setdefault(f"- {run.device}; {run.software}; {run.date}.", [])
        ceilings += [run.ceilings] if run.ceilings else []
    lines = []
    for line, ceilings in machines.items():
        if ceilings:
            spans = {name: sorted(run[name] for run in ceilings) for name in ceilings[0]}
            line += (
                " Ceilings in those runs: {gb_per_s} GB/s streaming, and cuBLAS at 8,192³ with"
                " {bf16_tflop_per_s} TFLOP/s in BF16 and {fp8_tflop_per_s} in FP8."
                " An empty kernel reads {empty_kernel_us} µs."
            ).format(**{name: _span(values[0], values[-1]) for name, values in spans.items()})
        lines.append(line)
    if shown := {peer for table in tables for peer in table.peers(True)}:
        rows = [row for row in recorded_rows() if row["peer"] in shown]
        versions = sorted({f"{row['peer'].split()[0]} `{row['version']}`" for row in rows})
        note = "- † Recorded in a separate run on the same model of card, with pages in order"
        lines.append(f"{note}: {', '.join(versions)}.")
    return "".join(f"{line}\n" for line in lines)


def render(name: str, tables: dict[str, Table]) -> str:
    kind, *chosen = name.split()
    wanted = chosen or ([] if kind in ("setup", "summary") else [kind])
    if missing := [table for table in wanted if table not in tables]:
        return f"No results for {', '.join(missing)}.\n"
    selection = [tables[table] for table in wanted or tables]
    if kind == "verdict":
        return (
            f"{verdict(selection[0].results)}\n\n![The speed-up of each case](../figures/{chosen[0]}.svg)\n"
        )
    return {"setup": setup, "summary": summary}.get(kind, lambda one: detail(one[0]))(selection)


def write_report(results: Path, docs: Path) -> None:
    tables, serving = load_tables(results), load_own_form(results, "serving")

    def contents(name: str) -> str:
        if name in _OWN_TABLES and (own := load_own_form(results, name)):
            return _OWN_TABLES[name](own)
        return render(name, tables)

    for page in [docs / "performance.md", *docs.glob("performance/*.md")]:
        page.write_text(
            _BLOCK.sub(lambda block: f"{block[1]}\n{contents(block[2])}\n{block[3]}", page.read_text())
        )
    draw_figures(tables, serving, docs / "figures")
