"""HTTP as clients and proxies speak it, and as nobody should."""

import contextlib
import email.utils
import json
import signal
import socket
import time
import uuid

import numpy as np
import pytest
from harness import Daemon, FaultyDaemon, Link, eventually, frame
from tokens import INFER, create_cache, framed_step, mean_in, step

HEAD = b"POST /v2/repository/index HTTP/1.1\r\nHost: localhost\r\n"


@pytest.fixture(scope="module", autouse=True)
def cache(daemon):
    create_cache(daemon, "c", num_pages=256)


def chunked(body, size):
    pieces = [body[at : at + size] for at in range(0, len(body), size)]
    return (
        b"".join(b"%x;ext=1\r\n%s\r\n" % (len(piece), piece) for piece in pieces) + b"0\r\nX-Sum: 1\r\n\r\n"
    )


def frame_chunked(method, path, body, size, headers=None):
    fields = {"Content-Length": None, "Transfer-Encoding": "chunked"} | (headers or {})
    return frame(method, path, chunked(body, size), fields)


def test_a_connection_serves_request_after_request(daemon):
    with daemon.connect() as link:
        for token in range(1, 20):
            assert mean_in(link.ask("POST", INFER, *step("c", 1, 0, [token]))) == token
            assert link.ask("GET", "/missing").status == 404


def test_pipelined_requests_take_effect_and_are_answered_in_order(daemon):
    tokens = range(1, 200)
    with daemon.connect() as link:
        link.send(b"".join(framed_step("c", 2, 0, [token]) + frame("GET", "/v2") for token in tokens))
        for token in tokens:
            assert mean_in(link.receive()) == token
            assert link.receive().json()["name"] == "attnd"


def test_a_request_may_be_split_at_any_byte(daemon):
    request = frame_chunked("POST", "/v2/repository/index", b'{"ready": true}', 4, {"X-Empty": ""})
    with daemon.connect() as link:
        link.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for at in range(1, len(request)):
            link.send(request[:at])
            time.sleep(0.001)
            link.send(request[at:])
            assert link.receive().status == 200


@pytest.mark.parametrize("size", [13, 4096, 1 << 20])
def test_chunked_bodies_of_any_size(daemon, size):
    body, headers = step("c", 3, 0, [2, 4] * 100, heads=2)
    with daemon.connect() as link:
        link.send(frame_chunked("POST", INFER, body, size, headers) * 2)
        assert mean_in(link.receive()) == mean_in(link.receive()) == 3


@pytest.mark.parametrize("length", [0, 5, 4 << 20, (9 << 20) + 1])
@pytest.mark.parametrize("is_chunked", [False, True])
def test_streamed_bodies_and_replies_keep_every_byte(daemon, length, is_chunked):
    data, path = np.random.default_rng(length).bytes(length), f"/v2/tensors/t?datatype=UINT8&shape={length}"
    upload = frame_chunked("PUT", path, data, 70001) if is_chunked else frame("PUT", path, data)
    with daemon.connect() as link:
        link.send(upload + frame("GET", "/v2/tensors/t/data") + frame("GET", "/v2"))
        assert link.receive().json()["shape"] == [length]
        assert link.receive().body == data
        assert link.receive().status == 200


def test_expect_continue_waits_for_the_route_to_agree(daemon):
    body, headers = step("c", 4, 0, [7])
    headers |= {"Expect": "100-Continue", "Content-Length": len(body)}
    with daemon.connect() as link:
        link.send(frame("POST", INFER, b"", headers))
        assert link.stream.readline() + link.stream.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
        link.send(body)
        assert mean_in(link.receive()) == 7
        link.send(frame("POST", "/missing", b"", headers))
        assert link.stream.peek().startswith(b"HTTP/1.1 404")
        assert link.receive().headers["Connection"] == "close"


def test_the_small_body_of_a_refused_request_is_skipped(daemon):
    with daemon.connect() as link:
        assert link.ask("POST", "/missing", frame("DELETE", "/v2/caches/c") * 5000).status == 404
        assert link.ask("GET", "/v2/caches/c").status == 200


def test_a_client_that_sends_a_large_body_first_still_reads_the_refusal(daemon):
    with daemon.connect() as link:
        link.ask("PUT", "/v2/tensors/t?datatype=FP16&shape=3", bytes(30 << 20)).assert_error(400, "needs 6")
        assert link.is_closed_by_daemon()


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        pytest.param(frame("PUT", "/v2/tensors/half?datatype=UINT8&shape=2", b"ab"), 200, id="upload"),
        pytest.param(framed_step("c", 77, 0, [1], heads=128, binary_data_output=False), 200, id="inference"),
        pytest.param(frame("GET", "/v2/trace?seconds=0.15"), 200, id="trace"),
        pytest.param(frame("POST", INFER, b"{".ljust(100000)), 400, id="refused"),
    ],
)
@pytest.mark.parametrize("count", [1, 3])
def test_a_client_may_close_its_side_after_sending(daemon, request_bytes, status, count):
    with daemon.connect() as link:
        link.send(request_bytes * count)
        link.socket.shutdown(socket.SHUT_WR)
        assert [link.receive().status for _ in range(count)] == [status] * count
        assert link.is_closed_by_daemon()


@pytest.mark.parametrize("is_unix", [False, True])
def test_waiting_work_outlasts_half_a_close_but_not_a_whole_one(is_unix):
    name = f"/tmp/attnd-test-{uuid.uuid4().hex}"
    with FaultyDaemon("--workers", 1, "--listen", f"unix:{name}") as daemon:
        create_cache(daemon, "c")
        address = name if is_unix else ("127.0.0.1", daemon.port)
        with daemon.hold(framed_step("c", 0, 0, [1])), Link(address) as patient:
            patient.send(framed_step("c", 1, 0, [5]))
            patient.socket.shutdown(socket.SHUT_WR)
            for half_closes_first in (False, True):
                with Link(address) as leaver:
                    leaver.send(framed_step("c", 2, 0, [7]))
                    if half_closes_first:
                        leaver.socket.shutdown(socket.SHUT_WR)
                    eventually(lambda: daemon.metrics()["attnd_waiting_jobs"] == 2)
                eventually(lambda: daemon.metrics()["attnd_waiting_jobs"] == 1)
            daemon.command("release")
            assert mean_in(patient.receive()) == 5
        assert daemon.call("GET", "/v2/caches/c/sequences")["seq_ids"] == [0, 1]


@pytest.mark.parametrize(
    ("version", "header", "answer"),
    [
        ("1.1", "Connection: close", "close"),
        ("1.0", "X: y", "close"),
        ("1.0", "Connection: keep-alive", "keep-alive"),
    ],
)
def test_connections_close_as_the_client_asks(daemon, version, header, answer):
    request = f"GET /v2 HTTP/{version}\r\nHost: localhost\r\n{header}\r\n\r\n".encode()
    with daemon.connect() as link:
        link.send(request * 2)
        assert link.receive().headers["Connection"] == answer
        assert link.is_closed_by_daemon() == (answer == "close")


def test_a_route_without_a_body_takes_only_an_empty_one(daemon):
    daemon.put_tensor("doomed", np.zeros(1, "u1"))
    path, in_chunks = "/v2/tensors/doomed", {"Content-Length": None, "Transfer-Encoding": "chunked"}
    daemon.request("DELETE", path, b"{}").assert_error(400, "takes none")
    for body in (b"x", b"{}"):
        daemon.request("DELETE", path, chunked(body, 9), in_chunks).assert_error(400, "takes none")
    with daemon.connect() as link:
        assert link.ask("DELETE", path, chunked(b"", 9), in_chunks).status == 200
        assert link.ask("GET", path).status == 404


@pytest.mark.parametrize("head", [b"GET /v2 HTTP/1.1\nHost: localhost\n\n", HEAD + b"X: a\nY: b\r\n\r\n"])
def test_lines_typed_without_carriage_returns_are_told_so(daemon, head):
    with daemon.connect() as link:
        link.send(head)
        link.receive().assert_error(400, "CR LF")


def test_head_gives_the_headers_of_get(daemon):
    daemon.put_tensor("headed", np.zeros(100, "u1"))
    with daemon.connect() as link:
        for path in ("/v2", "/v2/tensors/headed/data", "/missing"):
            assert int(link.ask("HEAD", path).headers["Content-Length"]) == len(link.ask("GET", path).body)


def test_an_offer_of_http2_is_ignored(daemon):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    body, headers = step("c", 5, 0, [9])
    with daemon.connect() as link:
        assert link.ask("GET", "/v2", headers=offer).status == 200
        assert mean_in(link.ask("POST", INFER, body, headers | offer)) == 9


@pytest.mark.parametrize(
    "target",
    [
        "/v2/models/%6dla",
        "/v2/models/mla?any=thing",
        "/v2/models/mla/versions/1",
        "http://localhost:80/v2/models/mla",
    ],
)
def test_spellings_of_one_path(daemon, target):
    assert daemon.call("GET", target)["name"] == "mla"


@pytest.mark.parametrize(
    ("target", "status", "word"),
    [
        ("/v2/models/mla/versions/2", 404, "version"),
        ("/v2/models/mla%2Fconfig", 404, "mla/config"),
        ("/v2/caches/", 404, "/v2/caches/"),
        ("/v2/caches/c%00", 400, "%00"),
        ("/v2/caches/c%4", 400, "%4"),
        ("/v2/caches/%ff%0a%22", 400, "cache"),
        ("/v2/caches/..", 400, "cache"),
        ("/" + "a/" * 3000, 404, "route"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_paths_are_named(daemon, target, status, word):
    daemon.request("GET", target).assert_error(status, word)


def test_a_wrong_method_is_told_the_right_ones(daemon):
    reply = daemon.request("POST", "/v2/caches/c")
    reply.assert_error(405, "POST", code="method_not_allowed")
    assert reply.headers["Allow"] == "PUT, GET, HEAD, DELETE"


MALFORMED = {
    "folded length": HEAD + b"X: a\r\n Content-Length: 2\r\n\r\n{}",
    "folded value": HEAD + b"Content-Length:\r\n 2\r\n\r\n{}",
    "folded with a tab": HEAD + b"X: a\r\n\tb\r\n\r\n",
    "bare CR": HEAD + b"X:\rxTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    "bare LF": HEAD + b"X: a\nY: b\r\n\r\n",
    "head ends in CR": HEAD + b"\rX",
    "space in a name": HEAD + b"Content-Length : 2\r\n\r\n{}",
    "two lengths": HEAD + b"Content-Length: 2\r\nContent-Length: 2\r\n\r\n{}",
    "length and chunks": HEAD + b"Content-Length: 5\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    "signed length": HEAD + b"Content-Length: +2\r\n\r\n{}",
    "length past 64 bits": HEAD + b"Content-Length: 18446744073709551618\r\n\r\n{}",
    "another transfer coding": HEAD + b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
    "compressed": HEAD + b"Content-Encoding: gzip\r\nContent-Length: 2\r\n\r\n{}",
    "junk after a chunk": HEAD + b"Transfer-Encoding: chunked\r\n\r\n2\r\n{}xx0\r\n\r\n",
    "space inside a chunk size": HEAD + b"Transfer-Encoding: chunked\r\n\r\n0 2\r\n{}\r\n0\r\n\r\n",
    "bare LF in an extension": HEAD + b"Transfer-Encoding: chunked\r\n\r\n2;a\n{}\r\n0\r\n\r\n",
    "extension without a size": HEAD + b"Transfer-Encoding: chunked\r\n\r\n;a\r\n{}\r\n0\r\n\r\n",
    "bad chunk size": HEAD + b"Transfer-Encoding: chunked\r\n\r\n-2\r\n{}\r\n0\r\n\r\n",
    "two hosts": HEAD + b"Host: localhost\r\n\r\n",
    "bad JSON length": HEAD + b"Inference-Header-Content-Length: 1e3\r\n\r\n",
    "no host": b"GET /v2 HTTP/1.1\r\n\r\n",
    "HTTP/0.9": b"GET /v2\r\n\r\n",
    "HTTP/2": b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
    "TLS": b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc\x03\x03",
}


@pytest.mark.parametrize("name", MALFORMED)
@pytest.mark.parametrize("is_dribbled", [False, True])
def test_malformed_framing_is_refused_and_ends_the_connection(daemon, name, is_dribbled):
    request = MALFORMED[name]
    with daemon.connect() as link:
        link.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for piece in request.splitlines(keepends=True) if is_dribbled else [request]:
            link.send(piece)
            time.sleep(0.002)
        link.send(frame("GET", "/v2"))
        link.receive().assert_error(400, code="invalid_argument")
        assert link.is_closed_by_daemon()


@pytest.mark.parametrize(
    ("body", "word"),
    [
        (b'{"ready": true} x', "byte"),
        (b'{"ready": 01}', "byte"),
        (b'{"ready": "\xff"}', "UTF-8"),
        (b'{"ready": true, "ready": false}', "twice"),
        (
            json.dumps({str(key): 0 for key in range(5000)}).encode()[:-1] + b', "77": 0}',
            '"77" appears twice',
        ),
        (b'{"ready\\u0000x": true}', "u0000"),
        (b'{"Ready": true}', "Ready"),
        (b'{"ready": NaN}', "NaN"),
        (b'{"ready":' + b"[" * 40 + b"]" * 40 + b"}", "32"),
        (b"[]", "object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_management_routes_take_strict_json(daemon, body, word):
    daemon.request("POST", "/v2/repository/index", body).assert_error(400, word)


def test_management_routes_take_json_however_it_is_dressed(daemon):
    for body in (b"", b'\xef\xbb\xbf {"ready":\r\n"true"}\n', b"{" + b" " * 100000 + b"}"):
        assert {"name": "mla", "version": "1", "state": "READY", "reason": ""} in daemon.call(
            "POST", "/v2/repository/index", body
        )


def test_a_unix_socket_is_served_replaced_when_abandoned_and_removed(tmp_path):
    path = tmp_path / "attnd.sock"
    with Daemon("--listen", f"unix:{path}") as killed:
        killed.process.kill()
        killed.process.wait()
    with Daemon("--listen", f"unix:{path}"), Link(str(path)) as link:
        with Daemon("--listen", f"unix:{path}", wait=False) as second:
            assert second.process.wait() == 1 and "in use" in second.log()
        assert link.ask("GET", "/v2", headers={"Host": "anything"}).status == 200
        Link(str(path)).close()
    assert not path.exists()


@pytest.mark.concurrent
def test_a_busy_daemon_keeps_replies_whole_and_apart(daemon):
    """Under load another thread sends the replies. Some fill the socket, and some lose their client."""
    sizes = [10, 3000, 100000, 5 << 20]
    data = [np.random.default_rng(size).bytes(size) for size in sizes]
    for n, size in enumerate(sizes):
        daemon.send("PUT", f"/v2/tensors/busy{n}?datatype=UINT8&shape={size}", data[n])
    with contextlib.ExitStack() as stack:
        links = [stack.enter_context(daemon.connect()) for _ in range(100)]
        orders = [[(n + turn) % (4 if n < 4 else 3) for turn in range(12)] for n in range(100)]
        daemon.process.send_signal(signal.SIGSTOP)
        for link, order in zip(links, orders, strict=True):
            link.send(
                b"".join(frame("GET", f"/v2/tensors/busy{n}/data") + frame("GET", "/v2") for n in order)
            )
        daemon.process.send_signal(signal.SIGCONT)
        for link in links[80:]:
            link.close()
        for link, order in zip(links[:80], orders, strict=False):
            for n in order:
                assert link.receive().body == data[n] and link.receive().json()["name"] == "attnd"


@pytest.mark.parametrize("extension", [b" ;a", b"\t; a = b ;c", b';a="x; y"'])
def test_white_space_in_chunk_extensions(daemon, extension):
    request = frame_chunked("POST", "/v2/repository/index", b'{"ready": true}', 4).replace(
        b";ext=1", extension
    )
    request = request.replace(b"\r\n0\r\n", b"\r\n0" + extension + b"\r\n")
    with daemon.connect() as link:
        link.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for at in range(request.index(b"\r\n\r\n"), len(request)):
            link.send(request[:at])
            time.sleep(0.001)
            link.send(request[at:])
            assert link.receive().status == 200


@pytest.mark.parametrize("path", ["/v2", "/missing"])
def test_replies_are_dated(daemon, path):
    date = daemon.request("GET", path).headers["Date"]
    sent = email.utils.parsedate_to_datetime(date)
    assert date == email.utils.format_datetime(sent, usegmt=True) and abs(sent.timestamp() - time.time()) < 5
