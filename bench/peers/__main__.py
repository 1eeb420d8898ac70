"""Times attnd beside its peers on the same tensors, then rewrites the performance pages in docs/.

Needs PyTorch, the attnd package and libattnd_kernels; the report needs only matplotlib.
"""

import argparse
import itertools
import re
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "bench" / "results"


def parse() -> tuple[argparse.ArgumentParser, argparse.Namespace]:
    parser = argparse.ArgumentParser(prog="python -m bench.peers", description=__doc__)
    parser.add_argument(
        "suites",
        nargs="*",
        help="mla, sparse, decode, steps, sweep, fmha, moe, delta, gemm, prefill, portable, split or cpu;"
        " default: all that can run",
    )
    parser.add_argument("--quick", action="store_true", help="run only the first case of each table")
    parser.add_argument(
        "--match", type=re.compile, help="run only the cases whose printed name has this pattern"
    )
    parser.add_argument(
        "--results", type=Path, help="write the results to this folder, and leave the docs alone"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the sweep's random steps (0)")
    parser.add_argument("--steps", type=int, default=80, help="the number of steps in the sweep (80)")
    parser.add_argument("--report-only", action="store_true", help="only rewrite the docs from bench/results")
    return parser, parser.parse_args()


def measure(parser: argparse.ArgumentParser, options: argparse.Namespace) -> bool:
    from .runner import has_gpu, run_suites
    from .suites import SUITES, sweep

    for name in set(options.suites) - set(SUITES):
        parser.error(f"there is no suite {name!r}; use {', '.join(SUITES)}")
    runnable = list(SUITES) if has_gpu() else ["cpu"]
    for name in set(options.suites) - set(runnable):
        parser.error(f"{name} needs a GPU, and PyTorch finds none; only cpu runs here")
    chosen = {}
    for name in options.suites or runnable:
        listed = sweep(options.seed, options.steps) if name == "sweep" else SUITES[name]()
        cases = [case for case in listed if not options.match or options.match.search(str(case))]
        if options.quick:
            cases = [next(table) for _, table in itertools.groupby(cases, lambda case: case.table)]
        if cases:
            chosen[name] = cases
    if not chosen:
        parser.error("these options select no case")
    return run_suites(chosen, options.results or RESULTS)


def main() -> int:
    parser, options = parse()
    with tempfile.TemporaryDirectory() as scratch:
        # Only a whole, standard suite replaces the results that the docs show.
        if (
            options.quick
            or options.match
            or any(getattr(options, name) != parser.get_default(name) for name in ("seed", "steps"))
        ):
            options.results = options.results or Path(scratch)
        right = options.report_only or measure(parser, options)
    if options.report_only or not options.results:
        from .report import write_report

        write_report(RESULTS, ROOT / "docs")
    return 0 if right else 1


sys.exit(main())
