"""Checkpoints become resident whole or not at all, from disk and over HTTP."""

import contextlib
import json
import os
import pty
import subprocess
from pathlib import Path

import formulas
import numpy as np
import pytest
import safetensors.numpy
from files import join, pack, send_chunked, split
from harness import ARGS, BINARY, Daemon, eventually, failed_start, frame, refused
from samples import Typed, assert_close, normal, outputs_of, rng

# A type's name in files, its name in attnd, and its bits.
EVERY_TYPE = [
    *[(name, name, bits) for name, bits in (("BOOL", 8), ("BF16", 16))],
    *[(f"{kind[0]}{bits}", f"{kind}{bits}", bits) for kind in ("UINT", "INT") for bits in (8, 16, 32, 64)],
    *[(f"F{bits}", f"FP{bits}", bits) for bits in (4, 16, 32, 64)],
    *[(f"F8_{form}", f"FP8_{form}", 8) for form in ("E4M3", "E5M2", "E8M0", "E4M3FNUZ", "E5M2FNUZ")],
    *[(f"F6_{form}", f"FP6_{form}", 6) for form in ("E2M3", "E3M2")],
    ("C64", "COMPLEX64", 64),
]


def resident(daemon):
    """Every tensor's shape and bytes, by name."""
    return {
        tensor["name"]: (
            tuple(tensor["shape"]),
            daemon.send("GET", f"/v2/tensors/{tensor['name']}/data").body,
        )
        for tensor in daemon.call("GET", "/v2/tensors")["tensors"]
    }


def contents(arrays):
    plain = {name: array.bits if isinstance(array, Typed) else array for name, array in arrays.items()}
    return {name: (array.shape, array.tobytes()) for name, array in plain.items()}


def assorted():
    return {
        "model.embed-tokens.weight": rng.normal(size=(1100, 2000)).astype("<f4"),
        "scalar": np.array(2.5, "<f8"),
        "empty": np.zeros((0, 7), "<f2"),
        "mask": rng.random(13) < 0.5,
        "position_ids": np.arange(5),
    }


def write_shards(folder, *shards):
    names = [f"model-{at + 1:05}-of-{len(shards):05}.safetensors" for at in range(len(shards))]
    folder.mkdir(exist_ok=True)
    for name, shard in zip(names, shards, strict=True):
        (folder / name).write_bytes(pack(shard))
    weight_map = {tensor: name for name, shard in zip(names, shards, strict=True) for tensor in shard}
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": weight_map}, indent=2))
    return index


# ---- Files that are right ----


def test_a_file_from_the_safetensors_package_loads_either_way(tmp_path):
    arrays, path = assorted(), tmp_path / "model.safetensors"
    safetensors.numpy.save_file(arrays, path, {"format": "pt", "note": 'é"\n'})
    with Daemon("--weights", path) as daemon:
        assert resident(daemon) == contents(arrays)
    with Daemon() as daemon:
        listed = daemon.call("POST", "/v2/tensors", path.read_bytes())["tensors"]
        assert {"name": "scalar", "datatype": "FP64", "shape": []} in listed and len(listed) == len(arrays)
        assert resident(daemon) == contents(arrays)
        arrays = assorted()
        assert send_chunked(daemon, "POST", "/v2/tensors", safetensors.numpy.save(arrays)).status == 200
        assert resident(daemon) == contents(arrays)


def test_every_type_is_stored_whatever_its_alignment_and_order():
    header, data, wanted = {}, b"", {}
    for theirs, ours, bits in EVERY_TYPE:
        wanted[ours] = ((3, 4), rng.bytes(12 * bits // 8))
        end = len(data) + len(wanted[ours][1])
        header = {ours: {"data_offsets": [len(data), end], "shape": [3, 4], "dtype": theirs}} | header
        data += wanted[ours][1]
    with Daemon() as daemon:
        listed = daemon.call("POST", "/v2/tensors", join(header, data))["tensors"]
        assert all(tensor["name"] == tensor["datatype"] for tensor in listed) and resident(daemon) == wanted
        assert daemon.call("POST", "/v2/tensors", join({})) == {"tensors": []}


def test_an_index_a_folder_and_several_paths(tmp_path):
    first, second, extra = {"a": normal(3, 5), "c": normal(1)}, {"b": normal(7)}, {"d": normal(2, 2)}
    index = write_shards(tmp_path / "sharded", first, second)
    (tmp_path / "sharded" / "consolidated.safetensors").write_bytes(pack(first | second))
    (tmp_path / "plain").mkdir()
    for name, file in {
        "x.safetensors": pack(extra),
        "._x.safetensors": b"\0\5\x16\7",
        "config.json": b"{}",
    }.items():
        (tmp_path / "plain" / name).write_bytes(file)
    for path in (index, index.parent):
        with Daemon("--weights", path, "--weights", f"{tmp_path}/plain/") as daemon:
            assert resident(daemon) == contents(first | second | extra)


def test_the_links_of_a_hugging_face_cache_are_followed(tmp_path):
    tensors, snapshot = {"a": normal(3, 5), "b": normal(7)}, tmp_path / "snapshots" / "0123abc"
    snapshot.parent.mkdir()
    write_shards(snapshot, *({name: tensor} for name, tensor in tensors.items()))
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(sorted(snapshot.iterdir())):
        file.rename(tmp_path / "blobs" / f"hash{number}")
        file.symlink_to(f"../../blobs/hash{number}")
    with Daemon("--weights", snapshot) as daemon:
        assert resident(daemon) == contents(tensors)
    assert "snapshots" in failed_start("--weights", tmp_path).partition(f"{tmp_path} ")[2]
    (tmp_path / "blobs" / "hash1").unlink()
    assert "blobs" in failed_start("--weights", snapshot)


def test_progress_shows_on_a_terminal_alone(tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.numpy.save_file(assorted(), path)
    ours, theirs = pty.openpty()
    command = [BINARY, "serve", "--listen", "127.0.0.1:0", *ARGS, "--weights", path]
    with subprocess.Popen(command, stderr=theirs) as process, open(ours, "rb", 0) as terminal:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while b"ready in" not in shown:
                shown += terminal.read(4096)
        process.terminate()
        process.wait()
    assert b"loading weights: 100% of 8 MiB" in shown
    with Daemon("--weights", path) as daemon:
        assert "%" not in daemon.log()


def resident_mib(daemon):
    pages = Path(f"/proc/{daemon.process.pid}/statm").read_text().split()[1]
    return int(pages) * os.sysconf("SC_PAGESIZE") >> 20


def test_host_memory_stays_small_however_large_the_weights(daemon, tmp_path):
    daemon.needs_gpu()  # without one, the weights themselves are in host memory
    path, piece, count = tmp_path / "model.safetensors", bytes(8 << 20), 256
    size = count * len(piece)
    header = join({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}})
    with path.open("wb") as file:
        file.write(header)
        file.truncate(len(header) + size)
    idle, samples = resident_mib(daemon), []
    with Daemon("--weights", path, wait=False) as loading:
        eventually(lambda: samples.append(resident_mib(loading)) or "ready in" in loading.log())
        loading.wait_until_listening()
        with loading.connect() as link:
            link.send(frame("POST", "/v2/tensors", header, {"Content-Length": len(header) + size}))
            for _ in range(count):
                link.send(piece)
                samples.append(resident_mib(loading))
            assert link.receive().status == 200
    print(f"idle {idle} MiB, peak {max(samples)} MiB")
    assert max(samples) - idle < 512


# ---- Files that are not ----

GOOD = pack({"first": Typed("UINT8", np.ones(8, "u1")), "second": Typed("FP16", np.ones((2, 3), "<f2"))})


def with_second(**fields):
    header, data = split(GOOD)
    header["second"] = {key: value for key, value in (header["second"] | fields).items() if value is not None}
    return join(header, data)


def respelt(old, new):
    return join(json.dumps(split(GOOD)[0]).encode().replace(old, new), split(GOOD)[1])


LIES = [
    (GOOD[:5], "5"),
    (GOOD[:40], "short"),
    (GOOD[:-1], "second short"),
    (GOOD + b"\0", "after last"),
    (b"\xff" * 8 + GOOD[8:], "length"),
    (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
    (b"PK\x03\x04\0\0\x08\x08" + bytes(64), "PyTorch"),
    (join(b"[1, 2]"), "object"),
    (respelt(b"second", b"sec\xffnd"), "UTF-8"),
    (respelt(b"second", b"first"), "first twice"),
    (respelt(b"second", b"a/b"), "a/b"),
    (respelt(b"second", b"x" * 201), "200"),
    (respelt(b'"F16"', b'"F16", "dtype": "U8"'), "second dtype twice"),
    (respelt(b'{"first"', b'{"__metadata__": {"step": 1}, "first"'), "__metadata__.step"),
    (respelt(b'{"first"', b'{"__metadata__": {"a": "", "a": ""}, "first"'), "__metadata__ twice"),
    (with_second(dtype="F17"), "second F17"),
    (with_second(dtype=None), "second dtype"),
    (with_second(dtype="F4", shape=[25]), "second whole"),
    (with_second(shape=[2, 4]), "second 16 12"),
    (with_second(shape=[-2, -3]), "second shape"),
    (with_second(shape=[1.5, 4]), "second shape"),
    (with_second(shape=[1] * 8 + [6]), "second shape"),
    (with_second(shape=[2**62 + 3, 4, 2]), "second large"),
    (with_second(data_offsets=[4, 16]), "second overlaps first"),
    (with_second(data_offsets=[10, 22]), "second gap"),
    (with_second(data_offsets=[20, 8]), "second data_offsets"),
    (with_second(data_offsets=[8, 2**64 + 20]), "second data_offsets"),
]


@pytest.mark.parametrize(("file", "words"), LIES, ids=lambda value: value if isinstance(value, str) else "")
def test_a_lying_upload_is_explained_and_changes_nothing(daemon, file, words):
    daemon.put_tensor("first", np.zeros(2, "u1"))
    with refused(400, *words.split()):
        daemon.send("POST", "/v2/tensors", file)
    send_chunked(daemon, "POST", "/v2/tensors", file, 7).assert_error(400, *words.split())
    assert resident(daemon) == {"first": ((2,), b"\0\0")}


@pytest.mark.parametrize(("file", "words"), [LIES[at] for at in (1, 2, 5, 10, 23)], ids=range(5))
def test_a_lying_file_stops_the_start(tmp_path, file, words):
    (tmp_path / "lie.safetensors").write_bytes(file)
    log = failed_start("--weights", tmp_path)
    assert all(word in log for word in [f"{tmp_path}/lie.safetensors", *words.split()])


@pytest.mark.parametrize(
    ("weight_map", "words"),
    [
        ({"first": "../outside.safetensors"}, "first outside its folder"),
        ({"first": "a/../../outside.safetensors"}, "first outside its folder"),
        ({"first": "{outside}"}, "first outside its folder"),
        ({"first": "missing.safetensors"}, "missing.safetensors"),
        ({"third": "good.safetensors"}, "third good.safetensors"),
        ({"first": 1}, "weight_map.first"),
        ({}, "weight_map"),
        (None, "weight_map"),
    ],
    ids=str,
)
def test_a_bad_index_stops_the_start(tmp_path, weight_map, words):
    (tmp_path / "model" / "a").mkdir(parents=True)
    for path in ("outside.safetensors", "model/good.safetensors"):
        (tmp_path / path).write_bytes(GOOD)
    index = tmp_path / "model" / "model.safetensors.index.json"
    index.write_text(
        json.dumps({"weight_map": weight_map}).replace("{outside}", f"{tmp_path}/outside.safetensors")
    )
    log = failed_start("--weights", index)
    assert all(word in log for word in words.split())


def test_a_name_in_two_files_stops_the_start(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.safetensors").write_bytes(GOOD)
    log = failed_start("--weights", tmp_path)
    assert all(word in log for word in ("first", "a.safetensors", "b.safetensors"))


def test_weights_that_do_not_fit_are_refused_before_their_data(tmp_path):
    size = 3 << 30
    header = join({"huge": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}})
    with Daemon("--memory-limit", "1G") as daemon, daemon.connect() as link:
        link.send(frame("POST", "/v2/tensors", header, {"Content-Length": len(header) + size}))
        link.receive().assert_error(507, str(size), "free", code="out_of_memory")
    with (tmp_path / "huge.safetensors").open("wb") as file:
        file.write(header)
        file.truncate(len(header) + size)
    assert str(size) in failed_start("--memory-limit", "1G", "--weights", tmp_path)


def test_an_abandoned_upload_leaves_nothing():
    file = pack({"a": normal(4), "b": Typed("UINT8", np.ones(20 << 20, "u1"))})
    with Daemon() as daemon:
        used = daemon.metrics()["attnd_memory_used_bytes"]
        with daemon.connect() as link:
            link.send(frame("POST", "/v2/tensors", file)[:-1])
            eventually(lambda: daemon.metrics()["attnd_memory_used_bytes"] > used)
            assert resident(daemon) == {}
        eventually(lambda: daemon.metrics()["attnd_memory_used_bytes"] == used)
        assert resident(daemon) == {}


# ---- Experts ----

QWEN = ("gate_proj", "up_proj", "down_proj")
MIXTRAL = ("w1", "w3", "w2")


def experts_of(prefix, projections, count=12):
    """A layer's tensors as a hub checkpoint names them, and the two stacks."""
    w_gate_up, w_down = normal(count, 32, 48, scale=0.15), normal(count, 48, 16)
    tensors = {}
    for expert in rng.permutation(count):
        parts = (w_gate_up.at((expert, slice(16))), w_gate_up.at((expert, slice(16, 32))), w_down.at(expert))
        tensors |= {
            f"{prefix}.{expert}.{name}.weight": part for name, part in zip(projections, parts, strict=True)
        }
    return tensors, {f"{prefix}.w_gate_up": w_gate_up, f"{prefix}.w_down": w_down}


def test_experts_are_stacked_as_they_load_and_serve_moe(tmp_path):
    qwen, stacks = experts_of("layers.0.mlp.experts", QWEN)
    mixtral, more_stacks = experts_of("layers.1.block_sparse_moe.experts", MIXTRAL)
    others = {
        "layers.0.mlp.gate.weight": normal(12, 48),
        "layers.0.mlp.shared_experts.up_proj.weight": normal(2, 2),
    }
    everything = list((qwen | mixtral | others).items())
    write_shards(tmp_path, dict(everything[::2]), dict(everything[1::2]))
    with Daemon("--weights", tmp_path, "--stack-experts", "all") as daemon:
        assert resident(daemon) == contents(stacks | more_stacks | others)
        x, ids, weights = normal(9, 48), rng.integers(0, 12, (9, 2)), normal(9, 2, datatype="FP32")
        bound = {f"bind.{name.rpartition('.')[2]}": name for name in stacks}
        y = outputs_of(daemon.infer("moe", {"x": x, "topk_ids": ids, "topk_weights": weights}, bound))["y"]
        assert_close(
            y, formulas.moe(x.values, ids, weights.values, *(stack.values for stack in stacks.values()))
        )
    with Daemon("--weights", tmp_path, "--stack-experts", "8-10") as daemon:
        some = {name: stack.at(slice(8, 11)) for name, stack in (stacks | more_stacks).items()}
        assert resident(daemon) == contents(some | others)


def test_the_scales_of_experts_are_stacked_beside_them(tmp_path):
    blocks, scalars = normal(2, 2, 3, 4, datatype="FP32"), normal(2, datatype="FP32")
    tensors = {
        f"experts.{e}.{QWEN[p]}.weight_scale_inv": blocks.at((e, p)) for e in range(2) for p in range(2)
    }
    tensors |= {f"experts.{e}.down_proj.weight_scale": Typed("FP32", scalars.bits[e]) for e in range(2)}
    write_shards(tmp_path, tensors)
    with Daemon("--weights", tmp_path, "--stack-experts", "all") as daemon:
        wanted = {
            "experts.w_gate_up.weight_scale_inv": blocks.bits.reshape(2, 6, 4),
            "experts.w_down.weight_scale": scalars,
        }
        assert resident(daemon) == contents(wanted)


def test_experts_that_cannot_be_stacked_stop_the_start(tmp_path):
    tensors, _ = experts_of("experts", QWEN, 4)

    def log_of(changed, which="all", code=1):
        write_shards(tmp_path, changed)
        return failed_start("--weights", tmp_path, "--stack-experts", which, code=code)

    assert "w_gate_up for expert 3" in log_of({name: tensors[name] for name in tensors if "3.up" not in name})
    assert "expert 4" in log_of(tensors, "2-4")
    assert "experts.2.down_proj.weight" in log_of(tensors | {"experts.2.down_proj.weight": normal(16, 48)})
    assert "--stack-experts" in log_of({"dense": normal(2)})
    assert "3-1" in log_of(tensors, "3-1", code=2)


def test_resident_tensors_are_stacked_on_request():
    tensors, stacks = experts_of("experts", QWEN)
    gate_up = {
        "parts": [f"experts.{{}}.{name}.weight" for name in QWEN[:2]],
        "count": 12,
        "delete_parts": True,
    }
    down = {"parts": ["experts.{}.down_proj.weight"], "first": 10, "count": 2}
    with Daemon() as daemon:
        daemon.send("POST", "/v2/tensors", pack(tensors))
        for status, word, change in (
            (404, "experts.12.gate_proj.weight", {"count": 13}),
            (400, "experts.0.down_proj.weight", {"parts": gate_up["parts"] + down["parts"]}),
            (400, "{}", {"parts": ["experts.0.up_proj.weight"]}),
            (400, "parts", {"parts": []}),
            (400, "count", {"count": 0}),
        ):
            with refused(status, word):
                daemon.call("POST", "/v2/tensors/gate_up/stack", gate_up | change)
        assert resident(daemon) == contents(tensors)
        assert daemon.call("POST", "/v2/tensors/gate_up/stack", gate_up)["shape"] == [12, 32, 48]
        daemon.call("POST", "/v2/tensors/down/stack", down)
        made = {"gate_up": stacks["experts.w_gate_up"], "down": stacks["experts.w_down"].at(slice(10, 12))}
        assert resident(daemon) == contents(
            made | {name: tensors[name] for name in tensors if "down" in name}
        )


def test_a_folder_with_a_model_twice_is_pointed_out(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(pack({"model.norm.weight": normal(4)}))
    with Daemon("--weights", tmp_path) as daemon:
        assert "twice" not in daemon.log().replace(str(tmp_path), "")
    (tmp_path / "consolidated.safetensors").write_bytes(pack({"norm.weight": normal(4)}))
    with Daemon("--weights", tmp_path) as daemon:
        assert "twice, in model.safetensors and consolidated.safetensors; loading both" in daemon.log()
    write_shards(tmp_path, {"model.norm.weight": normal(4)})
    with Daemon("--weights", tmp_path) as daemon:
        assert "only the files of model.safetensors.index.json" in daemon.log() and len(resident(daemon)) == 1
