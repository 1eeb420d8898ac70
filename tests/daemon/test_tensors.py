"""The routes of single resident tensors."""

import numpy as np
import pytest
from harness import eventually, frame, refused


def data_of(daemon, name):
    return daemon.send("GET", f"/v2/tensors/{name}/data").body


@pytest.mark.parametrize(
    ("datatype", "shape", "size"),
    [("BF16", [2, 3], 12), ("FP64", [], 8), ("INT32", [4, 0], 0), ("FP4", [6], 3), ("BOOL", [1] * 8, 1)],
)
def test_a_tensor_is_kept_as_it_was_sent(daemon, datatype, shape, size):
    data, about = bytes(range(size)), {"name": "model.w-1", "datatype": datatype, "shape": shape}
    path = "/v2/tensors/model.w-1"
    assert (
        daemon.call("PUT", f"{path}?datatype={datatype}&shape={'%2C'.join(map(str, shape))}", data) == about
    )
    assert daemon.call("GET", path) == about and about in daemon.call("GET", "/v2/tensors")["tensors"]
    assert data_of(daemon, "model.w-1") == data
    daemon.call("DELETE", path)
    for method in ("GET", "DELETE"):
        with refused(404, "model.w-1"):
            daemon.call(method, path)


def test_random_data_follows_its_seed_and_scale(daemon):
    def fill(query):
        daemon.call("PUT", f"/v2/tensors/r?datatype=FP32&shape=100,1000&fill=normal&{query}")
        return np.frombuffer(data_of(daemon, "r"), "<f4")

    first = fill("seed=1")
    assert abs(first.mean()) < 0.02 and abs(first.std() - 1) < 0.02
    assert (fill("seed=1&scale=0.25") == first / 4).all() and (fill("seed=2") != first).mean() > 0.99


@pytest.mark.parametrize(
    ("query", "body", "word"),
    [
        ("shape=2", b"ab", "datatype"),
        ("datatype=float&shape=2", b"ab", "float"),
        ("datatype=UINT8", b"ab", "shape"),
        ("datatype=UINT8&shape=2,", b"ab", "shape"),
        ("datatype=UINT8&shape=-2", b"ab", "-2"),
        ("datatype=UINT8&shape=1,1,1,1,1,1,1,1,2", b"ab", "up to 8"),
        ("datatype=UINT8&shape=4294967296,4294967296", b"", "shape"),
        ("datatype=FP4&shape=3", b"ab", "whole number of bytes"),
        ("datatype=UINT8&shape=3", b"ab", "needs 3"),
        ("datatype=UINT8&shape=1", b"ab", "needs 1"),
        ("datatype=UINT8&shape=2&dtype=x", b"ab", "dtype"),
        ("datatype=UINT8&shape=2&seed=1", b"ab", "fill=normal"),
        ("datatype=FP16&shape=1&fill=normal", b"ab", "send none"),
        ("datatype=FP16&shape=1&fill=zeros", b"", "zeros"),
        ("datatype=FP16&shape=1&fill=normal&scale=-1", b"", "scale"),
        ("datatype=INT32&shape=1&fill=normal", b"", "INT32"),
    ],
)
@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_refused_upload_leaves_the_old_tensor(daemon, query, body, word, is_chunked):
    daemon.put_tensor("old", np.arange(3, dtype="u1"))
    headers = {}
    if is_chunked:
        headers = {"Content-Length": None, "Transfer-Encoding": "chunked"}
        body = (b"2\r\n%s\r\n" % body if body else b"") + b"0\r\n\r\n"
    daemon.request("PUT", f"/v2/tensors/old?{query}", body, headers).assert_error(400, word)
    assert data_of(daemon, "old") == b"\0\1\2"


def test_an_abandoned_upload_leaves_the_old_tensor_and_no_memory(daemon):
    def used():
        return daemon.metrics()["attnd_memory_used_bytes"]

    daemon.put_tensor("old", np.arange(3, dtype="u1"))
    before = used()
    with daemon.connect() as link:
        link.send(frame("PUT", f"/v2/tensors/old?datatype=UINT8&shape={10 << 20}", bytes(10 << 20))[:-1])
        eventually(lambda: used() > before + (9 << 20))
        assert data_of(daemon, "old") == b"\0\1\2"
    eventually(lambda: used() <= before)
    assert data_of(daemon, "old") == b"\0\1\2"


def test_a_download_goes_on_after_its_tensor_is_replaced(daemon):
    data = np.random.default_rng(0).integers(0, 256, 24 << 20, "u1")
    daemon.put_tensor("moving", data)
    with daemon.connect() as link:
        link.send(frame("GET", "/v2/tensors/moving/data"))
        link.stream.peek()
        daemon.put_tensor("moving", np.zeros_like(data))
        assert link.receive().body == data.tobytes()
