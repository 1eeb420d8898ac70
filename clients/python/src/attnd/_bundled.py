"""The daemon and the library that the platform wheel holds. The pure wheel has neither."""

import os
import sys
from pathlib import Path

_FOLDER = Path(__file__).with_name("bin")


def bundled(name: str) -> str | None:
    return str(_FOLDER / name) if (_FOLDER / name).exists() else None


def main() -> None:
    """The platform wheel's `attnd` command."""
    os.execv(_FOLDER / "attnd", ["attnd", *sys.argv[1:]])
