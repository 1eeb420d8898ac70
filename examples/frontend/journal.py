"""All that a frontend must keep to survive a crash: each conversation's sequence id and tokens."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class Journal:
    """Each line is one step's changes, so a crash keeps all of them or none."""

    def __init__(self, path: Path) -> None:
        self.file = path.open("a+b")

    def replay(self) -> Iterator[dict[str, Any]]:
        self.file.seek(0)
        whole_lines = self.file.read().rpartition(b"\n")
        self.file.truncate(len(whole_lines[0]) + len(whole_lines[1]))
        for line in whole_lines[0].splitlines():
            yield from json.loads(line)

    def append(self, changes: list[dict[str, Any]]) -> None:
        self.file.write(json.dumps(changes).encode() + b"\n")
        self.file.flush()
