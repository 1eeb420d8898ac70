"""Tests of the Python package against $ATTND_BIN, started with the flags in $ATTND_ARGS."""

import re
import signal
import socket
import socketserver
import threading

import attnd
import pytest
from harness import ARGS, BINARY


@pytest.fixture(scope="module")
def client():
    with attnd.launch(*ARGS, "--allow-shm", binary=BINARY) as running:
        yield running


def read_message(file):
    head = b"".join(iter(lambda: file.readline().strip(b"\r\n") + b"\r\n", b"\r\n")) + b"\r\n"
    length = re.search(rb"\ncontent-length: (\d+)", head, re.I)
    return (head, file.read(int(length[1]))) if length else None


@pytest.fixture
def relay(client):
    """Stands before the daemon. `script` says what happens to the next requests; then they pass."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            with socket.socket(socket.AF_UNIX) as daemon:
                daemon.connect(client.address.removeprefix("unix:"))
                while request := read_message(self.rfile):
                    server.seen.append(request[0])
                    action = server.script.pop(0) if server.script else "pass"
                    if action == "busy":
                        self.wfile.write(
                            b"HTTP/1.1 503 Busy\r\nRetry-After: 0\r\nContent-Length: 2\r\n\r\nno"
                        )
                        continue
                    daemon.sendall(b"".join(request))
                    head, body = read_message(daemon.makefile("rb"))
                    if action == "lose":
                        return
                    if action == "chunk":
                        head = re.sub(rb"(?i)\ncontent-length: \d+", b"\nTransfer-Encoding: chunked", head)
                        body = b"3\r\n%s\r\n%x;x=y\r\n%s\r\n0\r\n\r\n" % (body[:3], len(body) - 3, body[3:])
                    if action == "interrupt":
                        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                    elif action != "stall":
                        self.wfile.write(head + body)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.script, server.seen, server.daemon_threads = [], [], True
        server.address = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
