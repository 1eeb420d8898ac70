"""The examples of docs/library.md run as written."""

import re
import subprocess
from pathlib import Path

from attnd import kernels

ROOT = Path(__file__).parents[2]


def examples(language):
    return "".join(
        re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / "library.md").read_text(), re.DOTALL)
    )


def test_the_python_examples():
    names = {}
    exec(examples("python"), names)
    assert names["o"].isfinite().all()


def test_the_c_example(tmp_path):
    library, program = Path(kernels.library_path()).resolve(), tmp_path / "prefill"
    includes = [f"-I{ROOT / folder / 'include'}" for folder in ("kernels", "core")]
    command = [
        "cc",
        "-Wall",
        "-Werror",
        *includes,
        "-xc",
        "-",
        "-xnone",
        library,
        f"-Wl,-rpath,{library.parent}",
    ]
    subprocess.run([*command, "-o", program], input=examples("c"), text=True, check=True)
    assert subprocess.run([program], capture_output=True, text=True, check=True).stdout.endswith(
        "gave 0x3f80\n"
    )
