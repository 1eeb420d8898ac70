"""deploy/Dockerfile, built and run by buildah, which needs root but no container engine.

Nothing is pulled: Debian's images are made by debootstrap, and NVIDIA's from this machine's toolkit.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import attnd
import numpy as np
import pytest
from harness import ROOT, eventually

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="buildah's chroot needs root")

DOCKERFILE = ROOT / "deploy" / "Dockerfile"
NVCC = shutil.which("nvcc")
KEY = "a-long-enough-secret"
ROWS = np.ones((3, 512), np.float16), np.ones((3, 64), np.float16)


def toolkit():
    """Asks nvcc for its folder, because the nvcc on PATH can be a script that runs the real one."""
    steps = subprocess.check_output(
        [NVCC, "--dryrun", "-x", "cu", "-c", os.devnull], stderr=subprocess.STDOUT
    )
    return Path(re.search(r"^#\$ TOP=(.*)", steps.decode(), re.M)[1]).resolve()


class Image:
    def __init__(self, folder):
        self.command = ["buildah", "--storage-driver=vfs", f"--root={folder}/root", f"--runroot={folder}/run"]
        self._make_bases(folder)
        arguments = ["--build-arg", "CUDA_ARCHS=80" if NVCC else "CUDA=OFF", "-f", DOCKERFILE, "-t", "attnd"]
        self.buildah("build", "--isolation=chroot", "--pull-never", "--format=docker", *arguments, ROOT)
        self.config = json.loads(self.buildah("inspect", "--type=image", "attnd"))["Docker"]["config"]
        self.container = self.buildah("from", "--pull-never", "attnd")

    def buildah(self, *arguments):
        done = subprocess.run([*self.command, *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
        return done.stdout.strip()

    def _commit(self, source, target, *names):
        container = self.buildah("from", "scratch")
        self.buildah("copy", container, source, target)
        self.buildah("config", "--env", f"PATH=/usr/local/bin:/usr/sbin:{os.defpath}:/sbin", container)
        self.buildah("tag", self.buildah("commit", "--quiet", "--rm", container), *names)

    def _make_bases(self, folder):
        cuda, *debians = re.findall(r"^FROM (\S+)", DOCKERFILE.read_text(), re.M)
        subprocess.run(["debootstrap", "--variant=minbase", "bookworm", folder / "debian"], check=True)
        self._commit(folder / "debian", "/", *debians)
        (folder / "cuda").mkdir()
        if NVCC:
            shutil.copytree(
                toolkit(),
                folder / "cuda",
                symlinks=True,
                ignore=lambda _, names: [
                    n for n in names if re.match(r"nsight|lib(cu(?!da|libos)|n[^v]|nv[^v])", n)
                ],
                dirs_exist_ok=True,
            )
        self._commit(folder / "cuda", re.search(r"--from=cuda (\S+)", DOCKERFILE.read_text())[1], cuda)

    def run(self, words=None, volumes=(), **settings):
        """The command line that runs the image's own command, or `words`, as its user."""
        options = [f"--env={name}={value}" for name, value in settings.items()]
        options += [f"--volume={volume}" for volume in volumes]
        words = words or self.config["Entrypoint"] + self.config["Cmd"]
        return [*self.command, "run", "--isolation=chroot", *options, self.container, "--", *words]


@pytest.fixture(scope="module")
def image():
    """In memory, because buildah copies each layer whole, and that takes minutes on a slow disk."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8g,mode=755", "tmpfs", folder], check=True)
        try:
            yield Image(Path(folder))
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


def daemon_pid(address):
    """buildah passes no signal on, so the daemon is found as the peer of its socket."""
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(address)
        return int.from_bytes(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)[:4], "little")


def test_it_serves_without_privileges_and_keeps_its_state(image, tmp_path):
    (tmp_path / "key").write_text(KEY + "\n")
    os.chown(tmp_path, *map(int, image.config["User"].split(":")))
    volumes, path = [f"{tmp_path}:/var/lib/attnd"], f"{tmp_path}/socket"
    settings = {
        "ATTND_DEVICE": "cpu",
        "ATTND_LISTEN": "unix:/var/lib/attnd/socket",
        "ATTND_API_KEY_FILE": "/var/lib/attnd/key",
        "ATTND_STATE_DIR": "/var/lib/attnd/state",
    }
    health = image.run(image.config["Healthcheck"]["Test"][1:], volumes, **settings)
    for length in (3, 6):
        assert subprocess.run(health).returncode == 1
        with (
            subprocess.Popen(image.run(None, volumes, **settings)) as daemon,
            contextlib.ExitStack() as stack,
        ):
            client = stack.enter_context(attnd.Client(f"unix:{path}", api_key=KEY))
            eventually(lambda client=client: client.is_ready() or daemon.poll() is not None, 60)
            pid = daemon_pid(path)
            stack.callback(os.kill, pid, signal.SIGTERM)
            assert Path(f"/proc/{pid}").stat().st_uid == 65532
            assert subprocess.run(health).returncode == 0
            cache = client.create_cache("mla", 4, name="kept", dtype="FP16")
            sequence = cache.resume(1) if length > 3 else cache.sequence(1)
            assert cache.append(sequence, *ROWS).kv_lens[0] == length
        assert daemon.returncode == 0


def refusal(image, *volumes):
    command = image.run(None, volumes, ATTND_LISTEN="127.0.0.1:0")
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    return done.stderr


def test_it_does_not_fall_back_on_the_cpu(image):
    assert "cannot use --device cuda" in refusal(image)


@pytest.mark.skipif(not NVCC, reason="the image was built without CUDA")
def test_it_finds_a_driver_where_gke_mounts_it_and_says_that_it_is_too_old(image, tmp_path):
    source = "int cuDriverGetVersion(int *version) { *version = 11080; return 0; }"
    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"], input=source, text=True, check=True
    )
    tmp_path.chmod(0o755)
    assert "no NVIDIA driver" in refusal(image)
    message = refusal(image, f"{tmp_path}:/usr/local/nvidia/lib64")
    assert re.search(r"driver supports CUDA 11\.8, and attnd was built with CUDA 1[2-9]\.\d", message)
