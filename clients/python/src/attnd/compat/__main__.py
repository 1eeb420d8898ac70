"""Runs a script, or a module, with attnd's stand-ins installed."""

import argparse
import runpy
import sys
from pathlib import Path

from . import install


def main() -> None:
    parser = argparse.ArgumentParser("python -m attnd.compat", description=__doc__)
    parser.add_argument(
        "--replace", action="store_true", help="also stand in for packages that are installed"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module's name")
    parser.add_argument("program", nargs=argparse.PARSER, help="the script, and its own arguments")
    options = parser.parse_args()
    sys.argv = options.program
    if not options.is_module:
        if not Path(sys.argv[0]).exists():
            parser.error(f"there is no file {sys.argv[0]}")
        sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    install(replace=options.replace)
    if options.is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


main()
