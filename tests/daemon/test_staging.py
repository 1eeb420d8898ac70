"""Large tensors go to the device while they arrive, and come from it while the reply leaves."""

import socket
import struct

import numpy as np
import pytest
from harness import FaultyDaemon, encode_inference, eventually, frame

pytestmark = pytest.mark.concurrent

SPLIT = "/v2/models/qkv_split/infer"
HEADS = {"num_q_heads": 9, "num_k_heads": 1, "num_v_heads": 10, "head_q": 64, "head_k": 64, "head_v": 64}
ROWS = np.random.default_rng(0).integers(0, 0x7000, (8195, 20, 64), "<u2").view("<f2")
PARTS = {"q": ROWS[:, :9], "k": ROWS[:, 9:10], "v": ROWS[:, 10:]}  # 9, 1 and 10 MiB
REQUEST = frame("POST", SPLIT, *encode_inference({"mixed_qkv": ROWS.reshape(len(ROWS), -1)}, HEADS))


def assert_split(reply, names="qkv"):
    assert reply.status == 200, reply.body
    found = reply.tensors()
    assert list(found) == list(names) and all(found[n].tobytes() == PARTS[n].tobytes() for n in names)


def used_bytes(daemon):
    return daemon.metrics()["attnd_memory_used_bytes"]


@pytest.fixture(scope="module", params=[1, 2], ids=["one loop", "two loops"])
def daemon(request):
    with FaultyDaemon("--memory-limit", "512M", "--loops", request.param) as running:
        running.idle_bytes = used_bytes(running)
        yield running


def test_a_body_is_on_its_way_to_the_device_before_it_has_arrived(daemon):
    with daemon.connect() as link:
        link.send(REQUEST[:-1])
        eventually(lambda: used_bytes(daemon) >= daemon.idle_bytes + ROWS.nbytes)
        link.send(REQUEST[-1:] + frame("GET", "/v2"))
        eventually(lambda: used_bytes(daemon) == daemon.idle_bytes)  # though the reply is unread
        assert_split(link.receive())
        assert link.receive().json()["name"] == "attnd"


@pytest.mark.parametrize("names", ["vkq", "k", "kv"])
def test_any_choice_of_outputs_from_a_resident_input(daemon, names):
    daemon.put_tensor("rows", ROWS.reshape(len(ROWS), -1))
    assert_split(daemon.infer("qkv_split", {}, HEADS | {"bind.mixed_qkv": "rows"}, list(names)), names)
    daemon.call("DELETE", "/v2/tensors/rows")


def test_inputs_that_lie_unaligned_in_the_body(daemon):
    o = np.ones((2, 8191, 3, 104), "<f2") * np.array([1, 3], "<f2")[:, None, None, None]
    reply = daemon.infer("merge_states", {"lse_parts": np.zeros(o.shape[:3], "<f4"), "o_parts": o})
    assert (reply.tensors()["o"] == 2).all()


@pytest.mark.parametrize("sent", [1 << 20, len(REQUEST) - 1, len(REQUEST)])
@pytest.mark.parametrize("resets", [0, 1])
def test_a_client_may_leave_at_any_stage(daemon, sent, resets):
    with daemon.connect() as link:
        link.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))
        link.send(REQUEST[:sent])
    eventually(lambda: daemon.metrics()["attnd_inflight_bytes"] == 0)
    eventually(lambda: used_bytes(daemon) == daemon.idle_bytes)


def test_a_refused_request_gives_its_memory_back(daemon):
    body, headers = encode_inference({"mixed_qkv": ROWS.reshape(len(ROWS), -1)}, HEADS | {"head_q": 32})
    daemon.request("POST", SPLIT, body, headers).assert_error(400, "mixed_qkv")
    eventually(lambda: used_bytes(daemon) == daemon.idle_bytes)


def test_with_little_memory_nothing_is_staged():
    with FaultyDaemon("--memory-limit", "64M") as daemon, daemon.connect() as link:
        idle_bytes = used_bytes(daemon)
        link.send(REQUEST[:-1])
        eventually(lambda: daemon.metrics()["attnd_inflight_bytes"] >= ROWS.nbytes)
        assert used_bytes(daemon) == idle_bytes
        link.send(REQUEST[-1:])
        assert_split(link.receive())
