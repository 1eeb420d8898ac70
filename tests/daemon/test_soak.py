"""Mixed requests with disconnects must end with every page free and memory flat.

$ATTND_SOAK_REQUESTS sets their number."""

import os
import random
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import BINARY, FaultyDaemon, eventually, frame
from tokens import INFER, create_cache, framed_step, mean_in

REQUESTS = int(os.environ.get("ATTND_SOAK_REQUESTS", 10000))
CLIENTS, PAGES = 8, 40
SEQUENCES = "/v2/caches/c/sequences"


class Client:
    """Owns two sequences, knows what they hold, and now and then hangs up in mid-request."""

    def __init__(self, daemon, index):
        self.daemon, self.index, self.rng = daemon, index, random.Random(index)
        self.ids, self.held = [2 * index, 2 * index + 1], {}
        self.link = daemon.connect()

    def ask(self, request, *statuses):
        self.link.send(request)
        reply = self.link.receive()
        assert reply.status in (200, *statuses), reply.body
        return reply

    def write(self, seq_id):
        tokens = self.held.get(seq_id, [])
        start = self.rng.choice([len(tokens), len(tokens), self.rng.randint(0, len(tokens))])
        new = [self.rng.randint(0, 9) for _ in range(self.rng.randint(1, 6))]
        reply = self.ask(framed_step("c", seq_id, start, new), 507)
        if reply.status == 200:
            tokens = self.held[seq_id] = tokens[:start] + new
            assert abs(mean_in(reply) - sum(tokens) / len(tokens)) < 0.02

    def delete(self, seq_id):
        reply = self.ask(frame("DELETE", f"{SEQUENCES}/{seq_id}"), 404)
        assert (reply.status == 200) == (self.held.pop(seq_id, None) is not None)

    def fork(self, seq_id):
        reply = self.ask(frame("POST", f"{SEQUENCES}/{seq_id}/fork", b'{"to": %d}' % (seq_id ^ 1)), 404, 409)
        assert (reply.status == 200) == (seq_id in self.held and seq_id ^ 1 not in self.held)
        if reply.status == 200:
            self.held[seq_id ^ 1] = self.held[seq_id]

    def truncate(self, seq_id):
        if self.ask(frame("POST", f"{SEQUENCES}/{seq_id}/truncate", b'{"length": 1}'), 404).status == 200:
            self.held[seq_id] = self.held[seq_id][:1]

    def other_request(self, seq_id):
        """One that leaves this client's sequences as they are."""
        stray = 1000 + self.index
        return self.rng.choice(
            [
                lambda: framed_step("c", stray, 0, [1, 2, 3, 4, 5]),
                lambda: framed_step("c", seq_id),
                lambda: framed_step("c", seq_id, 10000, [1]),
                lambda: frame("DELETE", f"{SEQUENCES}/{stray}"),
                lambda: frame("GET", f"{SEQUENCES}/{seq_id}/kv"),
                lambda: frame("PUT", "/v2/tensors/t?datatype=UINT8&shape=5000", bytes(5000)),
                lambda: frame("GET", "/v2/tensors/t/data"),
                lambda: frame("POST", INFER, b'{"inputs": ['),
                lambda: frame("POST", INFER, b'{"inputs": ['.ljust(40000)),
                lambda: frame("POST", f"{SEQUENCES}/{stray}/truncate", b'{"length": 1}'.ljust(10000)),
            ]
        )()

    def ask_other(self, seq_id):
        self.ask(self.other_request(seq_id), 400, 404, 409, 507)

    def hang_up(self, seq_id):
        request = self.other_request(seq_id)
        self.link.send(request[: self.rng.choice([len(request), self.rng.randrange(len(request))])])
        if self.rng.random() < 0.8:
            self.link.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.link.close()
        self.link = self.daemon.connect()

    def run(self, count):
        deeds = [self.write, self.delete, self.fork, self.truncate, self.ask_other, self.hang_up]
        for deed in self.rng.choices(deeds, [10, 1, 2, 1, 4, 2], k=count):
            deed(self.rng.choice(self.ids))


@pytest.mark.concurrent
def test_a_soak_leaves_every_page_free_and_memory_flat():
    with FaultyDaemon() as daemon, ThreadPoolExecutor(CLIENTS) as pool:
        path = create_cache(daemon, "c", num_pages=PAGES)
        clients = [Client(daemon, index) for index in range(CLIENTS)]
        resident = []
        for _ in range(5):
            list(pool.map(lambda client: client.run(REQUESTS // CLIENTS // 5), clients))
            resident.append(daemon.metrics()["process_resident_memory_bytes"])
        for client in clients:
            client.link.close()
        eventually(lambda: daemon.metrics()["attnd_connections"] == 1)
        for seq_id in daemon.call("GET", SEQUENCES)["seq_ids"]:
            daemon.call("DELETE", f"{SEQUENCES}/{seq_id}")
        eventually(lambda: daemon.call("GET", path)["free_pages"] == PAGES)
        eventually(lambda: daemon.metrics()["attnd_inflight_bytes"] == 0)
    print("resident bytes after each fifth:", resident)
    is_sanitized = b"san_init" in BINARY.read_bytes()  # sanitizers hold on to freed memory
    assert is_sanitized or resident[-1] - resident[0] < 1 << 20
