"""Builds the platform wheel. Its metadata is that of the pure package in clients/python.

CMAKE_ARGS is passed to CMake. ATTND_BUILD names a configured build folder to use instead.
"""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import tomli
from setuptools import Distribution, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

SOURCE = "clients/python/src"
SCRATCH = "build-wheel"
# The Debian packages whose code the daemon links, for their licence notices.
LINKED = ["libuv1", "libcjson1", "libisal2", "libsodium23", "libssl-dev", "libllhttp-dev", "node-llhttp"]


def run(*command: str | Path) -> None:
    if subprocess.run(command).returncode:
        raise SystemExit(f"attnd cannot be built: {command[0]} failed, for the reason above")


def configure() -> Path:
    if given := os.environ.get("ATTND_BUILD"):
        return Path(given)
    run("scripts/packages", "check")
    folder, archs = Path(SCRATCH, "cmake"), subprocess.check_output("scripts/gpu-archs", text=True).strip()
    options = ["-DATTND_TESTS=OFF", "-DATTND_CUDA=REQUIRED", f"-DATTND_CUDA_ARCHS={archs}"]
    run("cmake", "-B", folder, *options, *shlex.split(os.environ.get("CMAKE_ARGS", "")))
    return folder


class BuildWithBinaries(build_py):
    def run(self) -> None:
        built, package = configure(), Path(self.build_lib, "attnd")
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
        run("cmake", "--build", built, "--parallel", jobs, "--target", "attnd", "attnd_kernels")
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        (package / "bin").mkdir()
        for name in "attnd", "libattnd_kernels.so.0":
            run("strip", "-o", package / "bin" / name, built / name)
        for name in LINKED:
            if (notice := Path("/usr/share/doc", name, "copyright")).exists():
                shutil.copy(notice, package / "bin" / f"{name}.copyright")


class WithBinaries(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


project = tomli.loads(Path("clients/python/pyproject.toml").read_text())["project"]
scripts = project.get("scripts", {}) | {"attnd": "attnd._bundled:main"}
entry_points = project.get("entry-points", {}) | {"console_scripts": scripts}
setup(
    name=project["name"],
    version=project["version"],
    description=project["description"],
    license_expression=project["license"],
    python_requires=project["requires-python"],
    install_requires=project["dependencies"],
    extras_require=project["optional-dependencies"],
    entry_points={
        group: [f"{name} = {target}" for name, target in points.items()]
        for group, points in entry_points.items()
    },
    package_dir={"": SOURCE},
    packages=find_packages(SOURCE),
    package_data={"attnd": ["py.typed"]},
    distclass=WithBinaries,
    cmdclass={"build_py": BuildWithBinaries, "bdist_wheel": WheelForAnyPython},
    options={"build": {"build_base": SCRATCH}},
)
