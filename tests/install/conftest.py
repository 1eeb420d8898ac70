"""Tests of what users install, made from the build that holds $ATTND_BIN."""

import subprocess

import pytest
from harness import BINARY


@pytest.fixture(scope="session")
def packages(tmp_path_factory):
    """The folder of the .deb and the tarball."""
    folder = tmp_path_factory.mktemp("packages")
    subprocess.run(["cpack", "--config", BINARY.parent / "CPackConfig.cmake", "-B", folder], check=True)
    return folder


@pytest.fixture(scope="session")
def prefix(packages, tmp_path_factory):
    """The unpacked tarball."""
    folder = tmp_path_factory.mktemp("prefix")
    subprocess.run(
        ["tar", "-xf", *packages.glob("*.tar.gz"), "-C", folder, "--strip-components=1"], check=True
    )
    return folder
