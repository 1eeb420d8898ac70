"""Keys, and keeping web pages out."""

import os

import pytest
from harness import Daemon, failed_start

KEY = "s3cret-Key_0123456789"


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    file = tmp_path_factory.mktemp("key") / "key"
    file.write_text(KEY)
    with Daemon("--api-key-file", file, "--log-level", "debug") as running:
        yield running


@pytest.mark.parametrize(
    "header",
    [
        None,
        "",
        "Bearer",
        KEY,
        f"Basic {KEY}",
        f"Bearer {KEY[:-1]}",
        f"Bearer {KEY}s",
        f"Bearer {KEY.lower()}",
    ],
)
def test_anything_but_the_key_is_refused(locked, header):
    reply = locked.request("GET", "/v2/caches", headers={"Authorization": header})
    reply.assert_error(401, code="unauthenticated")
    assert reply.headers["WWW-Authenticate"] == "Bearer"
    assert KEY[:8].encode() not in reply.body and KEY[:8] not in locked.log()


@pytest.mark.parametrize("header", [f"Bearer {KEY}", f"bEARER   {KEY} \t"])
def test_the_key_opens_every_host(locked, header):
    locked.send("GET", "/v2/caches", headers={"Authorization": header, "Host": "gpu-7.example"})
    assert KEY not in locked.log()


def test_only_the_health_routes_need_no_key(locked):
    paths = locked.send("GET", "/openapi.json", headers={"Authorization": f"Bearer {KEY}"}).json()["paths"]
    requests = [(method.upper(), path) for path in paths for method in paths[path]] + [("GET", "/missing")]
    answered = {path for method, path in requests if locked.request(method, path).status != 401}
    assert answered == {"/v2/health/live", "/v2/health/ready"}


def test_a_key_in_a_trailer_does_not_count(locked):
    body = f"0\r\nAuthorization: Bearer {KEY}\r\n\r\n".encode()
    headers = {"Content-Length": None, "Transfer-Encoding": "chunked"}
    assert locked.request("POST", "/v2/repository/index", body, headers).status == 401


@pytest.mark.parametrize("dress", ["{}\n", "{}\r\n", "\ufeff{}\r\n\r\n", "{} \t\n  \n", "\n {}"])
def test_white_space_and_byte_order_marks_are_not_part_of_the_key(tmp_path, dress):
    (tmp_path / "key").write_bytes(dress.format(KEY).encode())
    with Daemon("--api-key-file", tmp_path / "key") as daemon:
        daemon.send("GET", "/v2", headers={"Authorization": f"Bearer {KEY}"})


@pytest.mark.parametrize(
    "contents", [None, "", "\n", f"{KEY}\n{KEY}", f"{KEY} x", KEY * 100, f"{KEY}\0"], ids=repr
)
def test_an_unusable_key_stops_the_start(tmp_path, contents):
    if contents is not None:
        (tmp_path / "key").write_text(contents)
    with Daemon("--api-key-file", tmp_path / "key", wait=False) as daemon:
        assert daemon.process.wait() == 2
        assert "--api-key-file" in daemon.log() and KEY not in daemon.log()


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0"])
def test_listening_beyond_loopback_needs_a_decision(address):
    with Daemon("--listen", address, wait=False) as daemon:
        assert daemon.process.wait(20) == 2
        assert "--api-key-file" in daemon.log() and "--no-auth" in daemon.log()


def test_a_request_from_a_page_is_refused_even_with_the_key(daemon, locked):
    for origin in ("http://page.example", "http://localhost", "null", ""):
        for target in (daemon, locked):
            headers = {"Origin": origin, "Authorization": f"Bearer {KEY}"}
            target.request("GET", "/v2", headers=headers).assert_error(403, "Origin", code="forbidden")


@pytest.mark.parametrize("host", ["localhost", "LocalHost:8000", "127.0.0.1:1", "[::1]:8000", "[::1]"])
def test_local_hosts_are_accepted(daemon, host):
    daemon.send("GET", "/v2", headers={"Host": host})


@pytest.mark.parametrize(
    "host", ["page.example", "localhost.page.example", "127.0.0.1.example", "", "a" * 300]
)
def test_other_hosts_are_refused_without_a_key(daemon, host):
    daemon.request("GET", "/v2", headers={"Host": host}).assert_error(403, "--allow-host")
    assert daemon.request("GET", f"http://{host or 'x'}/v2").status == 403


def test_more_hosts_can_be_allowed():
    with Daemon(env={"ATTND_ALLOW_HOST": "one.example,two.example"}) as daemon:
        hosts = ["one.example", "TWO.example:80", "three.example"]
        assert [daemon.request("GET", "/v2", headers={"Host": host}).status for host in hosts] == [
            200,
            200,
            403,
        ]


def test_shared_memory_is_off_until_allowed(daemon):
    assert "system_shared_memory" not in daemon.call("GET", "/v2")["extensions"]
    for kind in ("system", "cuda"):
        daemon.request("GET", f"/v2/{kind}sharedmemory/status").assert_error(403, "--allow-shm")
        daemon.request("POST", f"/v2/{kind}sharedmemory/region/r/register", {}).assert_error(
            403, "--allow-shm"
        )


@pytest.mark.parametrize(("mode", "wanted"), [(None, 0o660), ("0666", 0o666), ("600", 0o600)])
def test_a_socket_takes_a_group_and_a_mode(tmp_path, mode, wanted):
    path, group = tmp_path / "socket", max(os.getgroups() or [os.getgid()]) if os.geteuid() else 12345
    flags = ["--socket-group", group, *(["--socket-mode", mode] if mode else [])]
    with Daemon("--listen", f"unix:{path}", *flags):
        assert (path.stat().st_gid, path.stat().st_mode & 0o777) == (group, wanted)


@pytest.mark.parametrize(
    "flag", ["--socket-mode=rw", "--socket-mode=688", "--socket-mode=1777", "--socket-group=no-such-group"]
)
def test_a_bad_group_or_mode_is_named(flag):
    assert '{} is "{}"'.format(*flag.split("=")) in failed_start(flag, code=2)
