"""A private daemon for a script or a test."""

from __future__ import annotations

import os
import shutil
import subprocess
import tempfile
import time
import weakref
from pathlib import Path

from ._bundled import bundled
from ._client import Client
from .errors import AttndError

# Settings of another daemon, which a private one must not share.
_NOT_INHERITED = ("ATTND_LISTEN", "ATTND_STATE_DIR", "ATTND_API_KEY_FILE")

# Becomes the daemon, and leaves a subshell waiting on the pipe from this program. However the program
# ends, the pipe closes; the subshell then stops its own process group, which holds only the daemon.
_STOP_WITH_PARENT = """
exec 3<&0 </dev/null
(trap '' TERM; read -r _ <&3; kill 0; rm -rf "$0") &
exec "$@" 3<&-
"""


def _stop(process: subprocess.Popen[bytes], folder: Path, parent: int) -> None:
    if os.getpid() != parent:
        return
    process.terminate()
    try:
        process.wait(60)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    shutil.rmtree(folder, ignore_errors=True)
    if process.stdin:
        process.stdin.close()


class Daemon(Client):
    """The client of a daemon that ends with `close`, a `with` block or the program, even a killed one."""

    def __init__(self, process: subprocess.Popen[bytes], folder: Path, api_key: str | None) -> None:
        super().__init__(f"unix:{folder}/socket", api_key=api_key)
        self.process = process
        self._folder = folder
        self._stop = weakref.finalize(self, _stop, process, folder, os.getpid())

    def log(self) -> str:
        """What the daemon has printed so far."""
        return (self._folder / "log").read_text(errors="replace")

    def close(self) -> None:
        super().close()
        self._stop()


def launch(
    *flags: str | os.PathLike[str],
    binary: str | os.PathLike[str] | None = None,
    api_key: str | None = None,
    timeout: float = 600,
) -> Daemon:
    """Starts `attnd serve` with these flags on a socket of its own, and waits until it is ready.
    It allows shared memory and mapping, unless the flags add a listener.

    binary: Default: $ATTND_BIN, the wheel's own, or the attnd on PATH.
    api_key: What the client sends, if the flags set one.
    timeout: Seconds to wait, which may include loading weights.
    """
    wanted = os.fspath(binary or os.environ.get("ATTND_BIN") or bundled("attnd") or "attnd")
    program = shutil.which(wanted)
    if program is None:
        raise FileNotFoundError(
            f"cannot find the program {wanted}; install attnd, or set ATTND_BIN to its path"
        )
    folder = Path(tempfile.mkdtemp(prefix="attnd-"))
    if len(os.fsencode(folder)) > 100:  # too long for a socket's address
        folder.rmdir()
        folder = Path(tempfile.mkdtemp(prefix="attnd-", dir="/tmp"))
    command = [program, "serve", "--listen", f"unix:{folder}/socket", *flags]
    environment = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    if not any(os.fspath(flag).startswith("--listen") for flag in flags):  # only this user can reach it
        environment.setdefault("ATTND_ALLOW_SHM", "true")
    with open(folder / "log", "wb") as log:
        process = subprocess.Popen(
            ["/bin/sh", "-c", _STOP_WITH_PARENT, folder, *command],
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=environment,
        )

    daemon = Daemon(process, folder, api_key)
    deadline = time.monotonic() + timeout
    try:
        while not daemon.is_ready():
            if process.poll() is not None:
                raise AttndError(f"attnd did not start: {daemon.log().strip()}")
            if time.monotonic() > deadline:
                raise AttndError(f"attnd did not start: not ready after {timeout} s")
            time.sleep(0.005)
    except BaseException:
        daemon.close()
        raise
    return daemon
