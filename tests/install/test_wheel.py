"""The platform wheel, from `make dist`'s script and from a git URL, used outside the checkout."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from harness import BINARY, ROOT
from test_packages import ENVIRONMENT, run

USE_THE_LIBRARY = """
import torch
from attnd import kernels
v = torch.randn(1, 1, 64).half()
assert torch.equal(kernels.prefill(v, v, v).o, v)
print(open("/proc/self/maps").read())
"""


@pytest.fixture(scope="module")
def git_url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run("git", *arguments, cwd=folder)
    return f"git+file://{folder}"


def install(source, folder, **variables):
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    command = [sys.executable, "-m", "pip", "--python", folder / "venv/bin/python", "install", "--no-compile"]
    return subprocess.run([*command, source], env=ENVIRONMENT | variables, capture_output=True, text=True)


def check_installation(folder):
    python, example = folder / "venv/bin/python", shutil.copy(ROOT / "examples/quickstart.py", folder)
    assert "Checked against float64" in run(python, example, cwd=folder, PATH="")
    assert run(folder / "venv/bin/attnd", "--version") == run(BINARY, "--version")
    torch = pytest.importorskip("torch")  # borrowed from the tests' environment, since it is large
    (site,) = folder.glob("venv/lib/*/site-packages")
    borrowed = f"{site}:{os.path.dirname(torch.__path__[0])}"
    assert f"{site}/attnd/bin/libattnd_kernels" in run(
        python, "-c", USE_THE_LIBRARY, cwd=folder, PYTHONPATH=borrowed
    )


def test_the_wheel_needs_nothing_of_the_system_but_its_c_library(tmp_path):
    run(ROOT / "scripts/wheel", os.path.relpath(sys.executable), BINARY.parent, tmp_path)  # as make does
    done = install(*tmp_path.glob("attnd-*-py3-none-manylinux*.whl"), tmp_path)
    assert done.returncode == 0, done.stderr
    linked = re.findall(r"(\S+) => (\S+)", run("ldd", *tmp_path.glob("venv/lib/*/*/attnd/bin/attnd")))
    outside = {name.split(".")[0] for name, path in linked if not path.startswith(str(tmp_path))}
    assert "libc" in outside and outside <= {"libc", "libm", "libdl", "libpthread", "librt"}
    check_installation(tmp_path)


def test_pip_builds_the_same_from_a_git_url(git_url, tmp_path):
    done = install(git_url, tmp_path, CMAKE_ARGS="-DATTND_CUDA=OFF -DCMAKE_BUILD_TYPE=Debug")
    assert done.returncode == 0, done.stderr
    check_installation(tmp_path)


@pytest.mark.parametrize(
    ("variables", "advice"),
    [
        ({"CC": "false"}, "apt install libuv1-dev libcjson-dev"),
        ({"CUDACXX": "/bin/true"}, "CMAKE_ARGS=-DATTND_CUDA=OFF"),
    ],
)
def test_pip_says_what_is_missing(git_url, tmp_path, variables, advice):
    done = install(git_url, tmp_path, **variables)
    assert done.returncode != 0 and advice in " ".join(done.stderr.split())
