"""The ctypes declarations against the C headers, judged by the C compiler."""

import ctypes
import re
import subprocess
from pathlib import Path

from attnd.kernels import _abi

ROOT = Path(__file__).parents[2]
INCLUDES = [ROOT / "kernels" / "include", ROOT / "core" / "include"]
STRUCTS = _abi.Struct.__subclasses__()


def claims():
    for struct in STRUCTS:
        name = struct.__name__
        yield f"sizeof({name}) == {ctypes.sizeof(struct)}"
        for field, kind in struct._fields_:
            member = f"(({name} *)0)->{field}"
            yield f"offsetof({name}, {field}) == {getattr(struct, field).offset}"
            yield f"sizeof {member} == {ctypes.sizeof(kind)}"
            yield f"_Generic({member}, float: 1, default: 0) == {int(kind is ctypes.c_float)}"
    for name, value in vars(_abi).items():
        if name.isupper() and isinstance(value, int):
            yield f"ATTND_{name.removeprefix('STATUS_')} == {value}"


def test_layouts_and_constants_match_the_headers():
    source = "#include <attnd/attnd.h>\n" + "".join(
        f'_Static_assert({claim}, "{claim}");\n' for claim in claims()
    )
    command = ["cc", "-fsyntax-only", "-xc", *(f"-I{folder}" for folder in INCLUDES), "-"]
    compiled = subprocess.run(command, input=source, capture_output=True, text=True)
    assert compiled.returncode == 0, compiled.stderr


def test_every_public_struct_is_declared():
    headers = "".join(path.read_text() for path in INCLUDES[0].rglob("*.h"))
    assert {struct.__name__ for struct in STRUCTS} == {
        f"{name}_t" for name in re.findall(r"typedef struct (\w+) \{", headers)
    }
