"""No files of the daemon depend on each other in a circle, by include or by symbol."""

import graphlib
import re
import subprocess
from collections import defaultdict

from harness import BINARY, ROOT

FOLDERS = ["core", "json", "kernels", "tensors", "kvcache", "scheduler", "storage", "api", "server", "cli"]


def assert_no_circle(dependencies):
    assert sum(map(len, dependencies.values())) > 100
    graphlib.TopologicalSorter({file: used - {file} for file, used in dependencies.items()}).prepare()


def test_no_circle_of_includes():
    dependencies = defaultdict(set)
    for folder in FOLDERS:
        for path in (ROOT / folder).rglob("*"):
            if path.suffix in (".h", ".cuh"):
                included = re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE)
                dependencies[str(path.relative_to(ROOT))].update(included)
    assert_no_circle(dependencies)


def test_no_circle_of_symbols():
    """Source files, by the functions and data that they take from each other."""
    defined_in, needs = {}, defaultdict(set)
    objects = [path for folder in FOLDERS for path in (BINARY.parent / folder).rglob("*.c.o")]
    objects = [path for path in objects if source_of(path).exists()]
    listing = subprocess.check_output(["nm", "-A", "-P", "-g", *objects], text=True)
    for file, symbol, kind in re.findall(r"^(.+): (\S+) (\w)", listing, re.MULTILINE):
        if kind == "U":
            needs[file].add(symbol)
        else:
            defined_in[symbol] = file
    assert_no_circle({file: {defined_in[s] for s in used if s in defined_in} for file, used in needs.items()})


def source_of(path):
    """A build folder keeps the objects of files that have since been moved."""
    return ROOT / re.sub(r"CMakeFiles/[^/]+/|\.o$", "", str(path.relative_to(BINARY.parent)))
