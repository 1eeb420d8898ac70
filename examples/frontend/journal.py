"""All that a frontend must keep to survive a crash: each conversation's sequence id and tokens."""

import json
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

TAKEOVER = b"\nwriter "


class Journal:
    """Each line is one step's changes, so a crash keeps all of them or none.

    A frontend that takes over appends its own id, and each of its lines starts with that id. A
    predecessor that was only stalled may still append, and the replay passes over those lines.
    """

    def __init__(self, path: Path) -> None:
        self.file = path.open("a+b")
        self.file.seek(0)
        if not TAKEOVER.startswith(self.file.read(len(TAKEOVER))):
            self.file.close()
            raise ValueError(f"{path} holds something other than a journal; name a new file")
        self.writer = secrets.token_hex(4).encode()
        self._write(TAKEOVER + self.writer)

    def _write(self, line: bytes) -> None:
        self.file.write(line + b"\n")
        self.file.flush()

    def replay(self) -> Iterator[dict[str, Any]]:
        self.file.seek(0)
        for section in self.file.read().split(TAKEOVER):
            writer, *lines = section.split(b"\n")
            for line in lines[:-1]:  # the last is empty, or was cut short by a crash
                author, _, changes = line.partition(b" ")
                if author == writer:
                    yield from json.loads(changes)

    def append(self, changes: list[dict[str, Any]]) -> None:
        self._write(self.writer + b" " + json.dumps(changes).encode())
