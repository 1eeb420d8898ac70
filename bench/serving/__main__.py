"""Load-tests a private daemon over loopback. Needs wrk and the attnd package."""

import argparse
import json
import os
import platform
import re
import shutil
from datetime import date
from pathlib import Path

from .daemon import Daemon, Json
from .workloads import WORKLOADS, Bench


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:23}{workload.__doc__}" for name, workload in WORKLOADS.items())
    parser = argparse.ArgumentParser(
        prog="python3 -m bench.serving",
        description=__doc__,
        epilog=f"workloads:\n{listing}\n\nThe daemon reads its ATTND_* variables. A CPU gets less work.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help="default: all")
    parser.add_argument("--attnd", type=Path, default=Path("build/attnd"), help="default: %(default)s")
    parser.add_argument("--device", default="auto", help="as for attnd serve")
    parser.add_argument("--kernels", default="auto", help="as for attnd serve")
    parser.add_argument("--seconds", type=float, default=1, help="of each main measurement; default: 1")
    parser.add_argument(
        "--json",
        type=Path,
        metavar="FILE",
        help="write the results; the report reads bench/results/serving.json",
    )
    arguments = parser.parse_args()
    for name in set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"{name} is not a workload; use {', '.join(WORKLOADS)}")
    if not arguments.seconds >= 0.1:
        parser.error(f"--seconds is {arguments.seconds}; use 0.1 or more")
    if not shutil.which("wrk"):
        parser.error("wrk is missing; `apt install wrk` installs it")
    if not arguments.attnd.is_file():
        parser.error(f"{arguments.attnd} is missing; build it, or give its path with --attnd")
    return arguments


def show(name: str, result: Json) -> None:
    def line(figures: Json) -> str:
        return "  ".join(f"{key} {value}" for key, value in figures.items() if key != "sweep")

    print(f"{name:23}{line(result)}", flush=True)
    for point in result.get("sweep", [])[:-1]:
        print(f"{'':23}{line(point)}")


def describe_host() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {found[1] if found else platform.machine()}"


def measure(arguments: argparse.Namespace) -> Json:
    binary = arguments.attnd.resolve()
    device_flags = ["--device", arguments.device, "--kernels", arguments.kernels]
    with Daemon(binary, device_flags) as daemon:
        bench = Bench(daemon, binary, device_flags, arguments.seconds)
        print("attnd {version} on {device}, {kernels} kernels".format(**bench.server))
        results = {}
        for name in arguments.workloads or WORKLOADS:
            results[name] = WORKLOADS[name](bench)
            show(name, results[name])
    about = {key: bench.server[key] for key in ("version", "device", "kernels")}
    about |= {"host": describe_host(), "date": str(date.today())}
    return {**about, "seconds": arguments.seconds, "workloads": results}


def main() -> None:
    arguments = parse_arguments()
    results = measure(arguments)
    if arguments.json:
        arguments.json.parent.mkdir(parents=True, exist_ok=True)
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")


main()
