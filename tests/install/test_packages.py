"""The .deb, the tarball and the Python package, used outside the checkout."""

import os
import shutil
import subprocess
import sys

import pytest
from harness import ROOT

ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.startswith("ATTND_") and k != "PYTHONPATH"}


def run(*command, cwd=None, **variables):
    return subprocess.check_output(command, cwd=cwd, env=ENVIRONMENT | variables, text=True)


def wheel(folder):
    source = shutil.copytree(ROOT / "clients/python", folder / "source")
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, source)
    return next(folder.glob("attnd-*-py3-none-any.whl"))


def git_url(folder):
    shutil.copytree(ROOT / "clients", folder / "repository/clients")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "All"]):
        run("git", *arguments, cwd=folder / "repository")
    return f"git+file://{folder}/repository#subdirectory=clients/python"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_installed_client_runs_mla_on_the_daemon_of_the_deb(source, packages, tmp_path):
    (deb,) = packages.glob("*.deb")
    depends = run("dpkg-deb", "--field", deb, "Depends")
    assert all(name in depends for name in ("libuv1", "libcjson1", "libisal2")) and "cuda" not in depends
    run("dpkg-deb", "--extract", deb, tmp_path / "root")

    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", source(tmp_path))
    installed = sorted(path.name.split("-")[0] for path in tmp_path.glob("venv/lib/*/*/*.dist-info"))
    assert installed == ["attnd", "numpy"] and list(tmp_path.glob("venv/lib/*/*/attnd/py.typed"))

    example = shutil.copy(ROOT / "examples/quickstart.py", tmp_path)
    assert "Checked against float64" in run(python, example, cwd=tmp_path, PATH=f"{tmp_path}/root/usr/bin")


def test_a_cmake_project_builds_against_the_library(prefix, tmp_path):
    source = shutil.copytree(ROOT / "examples/c", tmp_path / "source")
    run("cmake", "-S", source, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "build")
    assert run(tmp_path / "build/mla").endswith(": 32 and 11\n") and (tmp_path / "build/lease").exists()


@pytest.mark.parametrize("language", ["-std=c99", "-xc++"])
def test_pkg_config_gives_the_flags(prefix, tmp_path, language):
    (description,) = prefix.rglob("attnd.pc")
    flags = run("pkg-config", "--cflags", "--libs", description).split()
    (tmp_path / "main.c").write_text(
        "#include <attnd/attnd.h>\n#include <stdio.h>\nint main(void) { return puts(attnd_version()) < 0; }\n"
    )
    run("cc", language, "-Wall", "-Wextra", "-Wpedantic", "-Werror", "main.c", *flags, cwd=tmp_path)
    version = run(tmp_path / "a.out", LD_LIBRARY_PATH=str(description.parents[1]))
    assert version == run("pkg-config", "--modversion", description)
    assert f'version = "{version.strip()}"' in (ROOT / "clients/python/pyproject.toml").read_text()


def test_the_library_exports_only_its_own_names(prefix):
    (library,) = prefix.rglob("libattnd_kernels.so")
    names = run("nm", "--dynamic", "--defined-only", "--just-symbols", library).split()
    assert "attnd_mla_run" in names and all(name.startswith("attnd_") for name in names)
