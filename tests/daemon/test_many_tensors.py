"""Ten times the tensors cost ten times as much, and little of that on the loop."""

import json
import os
from pathlib import Path

import pytest
from files import join
from harness import Daemon

EMPTY = {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]}
ON_CPU = ("--device", "cpu", "--poll-us", 0)


def file_of(prefix, count):
    return join({f"{prefix}.{number}": EMPTY for number in range(count)})


def cpu_s(daemon, loop_only=True):
    pid = daemon.process.pid
    threads = [pid] if loop_only else os.listdir(f"/proc/{pid}/task")
    return sum(int(Path(f"/proc/{pid}/task/{t}/schedstat").read_text().split()[0]) for t in threads) / 1e9


@pytest.fixture(scope="module")
def daemon():
    with Daemon(*ON_CPU) as running:
        running.send("POST", "/v2/tensors", file_of("z", 100_000))
        yield running


def share_of_the_loop(daemon, *request):
    loop, whole = cpu_s(daemon), cpu_s(daemon, False)
    reply = daemon.send(*request)
    return (cpu_s(daemon) - loop) / (cpu_s(daemon, False) - whole), reply.json()


def test_names_that_sort_first_do_not_hold_the_loop(daemon):
    share, _ = share_of_the_loop(daemon, "POST", "/v2/tensors", file_of("a", 100_000))
    assert share < 0.4


def test_a_long_list_is_written_off_the_loop(daemon):
    share, reply = share_of_the_loop(daemon, "GET", "/v2/tensors")
    names = [tensor["name"] for tensor in reply["tensors"]]
    assert share < 0.6 and len(names) >= 100_000 and names == sorted(names)


def test_an_index_takes_linear_time(tmp_path):
    def cost_s(count):
        (tmp_path / "one.safetensors").write_bytes(file_of("t", count))
        index = tmp_path / "model.safetensors.index.json"
        index.write_text(json.dumps({"weight_map": {f"t.{n}": "one.safetensors" for n in range(count)}}))
        with Daemon(*ON_CPU, "--weights", index) as daemon:
            assert f"{count} tensors" in daemon.log()
            return cpu_s(daemon)

    assert cost_s(100_000) < 30 * cost_s(10_000)
