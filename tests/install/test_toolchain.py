"""Which compiler a build takes, and what it says on a system that lacks something."""

import os
import shutil
import subprocess

import pytest
from harness import ROOT

CLEAN = {name: value for name, value in os.environ.items() if name not in ("CUDACXX", "CUDA_HOME")}


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


def nvcc(folder, version):
    return program(folder / "bin/nvcc", f"echo 'Cuda compilation tools, release {version}, V{version}.1'")


def run(*command, **variables):
    variables = {name: str(value) for name, value in variables.items()}
    return subprocess.run(
        command, env=CLEAN | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def test_cudacxx_wins_over_cuda_home_over_path_over_usr_local(tmp_path):
    script = tmp_path / "choose.cmake"
    script.write_text(f'include({ROOT}/cmake/nvcc.cmake)\nmessage("${{NVCC}}")\n')
    a, b, c = (nvcc(tmp_path / name, "12.9") for name in "abc")
    variables = {}
    for name, value, chosen in [("PATH", c.parent, c), ("CUDA_HOME", b.parents[1], b), ("CUDACXX", a, a)]:
        variables[name] = value
        assert run(shutil.which("cmake"), "-P", script, **variables).stdout.strip() == str(chosen)


def test_a_rejected_nvcc_is_named_and_not_remembered(tmp_path):
    configure = ["cmake", "-S", ROOT, "-B", tmp_path / "build", "-DATTND_TESTS=OFF"]
    old, older = nvcc(tmp_path / "old", "12.3"), nvcc(tmp_path / "older", "11.8")
    done = run(*configure, f"-DCMAKE_CUDA_COMPILER={old}")
    assert done.returncode == 0 and f"for the CPU alone, because {old} is CUDA 12.3" in done.stdout
    done = run(*configure, "-DATTND_CUDA=REQUIRED", CUDACXX=older)
    assert done.returncode == 1 and f"{older} is CUDA 11.8" in " ".join(done.stdout.split())


@pytest.mark.skipif("ATTND_OLD_NVCC" not in os.environ, reason="ATTND_OLD_NVCC names no nvcc 12.4 to 12.8")
def test_an_old_cuda_builds_the_portable_kernels_and_says_so(tmp_path):
    done = run("cmake", "-S", ROOT, "-B", tmp_path, "-DATTND_TESTS=OFF", CUDACXX=os.environ["ATTND_OLD_NVCC"])
    assert done.returncode == 0 and "Hopper gets the slower portable kernels" in done.stdout, done.stdout
    done = run("cmake", "--build", tmp_path, "--parallel", "2", "--target", "attnd")
    assert done.returncode == 0, done.stdout
    assert "built with portable (sm 90), cpu" in run(tmp_path / "attnd", "info", "--device=cpu").stdout


@pytest.fixture
def bare_system(tmp_path):
    """A folder for PATH, with the shell's tools and a compiler that finds no header."""
    program(tmp_path / "bin/cc", "exit 1")
    program(tmp_path / "bin/id", "echo 0")
    (tmp_path / "bin/grep").symlink_to(shutil.which("grep"))
    return tmp_path / "bin"


def test_a_system_without_llhttp_stops_before_installing_unless_given_the_source(bare_system, tmp_path):
    program(bare_system / "dpkg-query", "exit 1")
    program(bare_system / "apt-cache", "case $2 in *llhttp*) ;; *) echo '  Candidate: 1.0' ;; esac")
    program(bare_system / "apt-get", 'echo "apt-get $1"')
    (bare_system / "env").symlink_to(shutil.which("env"))
    done = run(ROOT / "scripts/packages", "build", PATH=bare_system)
    assert (
        done.returncode == 1 and "LLHTTP_SOURCE_DIR=" in done.stdout and "apt-get install" not in done.stdout
    )
    (tmp_path / "llhttp.c").touch()
    done = run(ROOT / "scripts/packages", "build", PATH=bare_system, LLHTTP_SOURCE_DIR=tmp_path)
    assert done.returncode == 0 and "apt-get install" in done.stdout


def test_a_system_without_apt_is_told_what_it_lacks(bare_system):
    done = run(ROOT / "scripts/packages", "build", PATH=bare_system)
    assert done.returncode == 1 and "lacks: make cmake python3 libuv cJSON ISA-L" in done.stdout
