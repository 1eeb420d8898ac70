"""The C interface against 0.1.0's, whose headers and example lie unchanged in the folder of that name."""

import ctypes
import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RELEASE = Path(__file__).parent / "0.1.0"
CURRENT = [ROOT / "kernels" / "include", ROOT / "core" / "include"]
LIBRARY = Path(os.environ.get("ATTND_LIBRARY", ROOT / "build" / "libattnd_kernels.so")).resolve()
STRUCT = re.compile(r"typedef struct \w+ \{([^}]*)\} (\w+);")
INCLUDE = "#include <attnd/attnd.h>\n#include <stdio.h>\n#include <string.h>\n"
ASAN = "-fsanitize=address"


def output_of(*command, stdin=None):
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def declarations(headers):
    includes = [f"-I{folder}" for folder in headers]
    return output_of("cc", "-E", "-P", *includes, "-", stdin="#include <attnd/attnd.h>")


def structs(headers):
    """The names of each struct's fields."""
    found = STRUCT.findall(declarations(headers))
    return {name: re.findall(r"(\w+)(?:\[\w+\])?[,;]", body) for body, name in found}


def nested(headers):
    bodies = "".join(body for body, _ in STRUCT.findall(declarations(headers)))
    return {name for name in structs(headers) if re.search(rf"\b{name}\b", bodies)}


@pytest.fixture
def run(tmp_path):
    def compile_and_run(source, headers, library=LIBRARY, *flags):
        program, includes = tmp_path / "program", [f"-I{folder}" for folder in headers]
        linked = ["-xnone", library, f"-Wl,-rpath,{library.parent}", "-o", program]
        output_of("cc", "-Wall", "-Werror", "-xc", *flags, *includes, "-", *linked, stdin=source)
        return output_of(program)

    return compile_and_run


@pytest.fixture
def evaluate(run):
    def values(expressions, headers):
        prints = "".join(f'printf("%zu ", (size_t)({expression}));' for expression in expressions)
        return [int(word) for word in run(f"{INCLUDE}int main(void) {{{prints}}}", headers).split()]

    return values


@pytest.fixture(scope="module")
def next_headers(tmp_path_factory):
    """Today's headers with the field `later` at the end of every struct that may grow."""
    folder, frozen = tmp_path_factory.mktemp("headers"), nested(CURRENT)
    (folder / "attnd").mkdir()
    for header in (path for include in CURRENT for path in include.glob("attnd/*.h")):
        text = header.read_text()
        for name in structs(CURRENT).keys() - frozen:
            text = text.replace(f"}} {name};", f"int64_t later;\n}} {name};")
        (folder / "attnd" / header.name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def next_library(next_headers, tmp_path_factory):
    """The library built from those under AddressSanitizer. Their include guards shut out today's."""
    build = tmp_path_factory.mktemp("build")
    headers = [next_headers / "attnd" / "runtime.h", *sorted(next_headers.glob("attnd/*.h"))]
    flags = " ".join(f"-include {header}" for header in headers if header.name != "attnd.h")
    options = ["-DATTND_CUDA=OFF", "-DATTND_TESTS=OFF", "-DATTND_SANITIZE=address"]
    output_of(
        "cmake",
        "-S",
        ROOT,
        "-B",
        build,
        *options,
        "-DCMAKE_BUILD_TYPE=None",
        f"-DCMAKE_C_FLAGS=-I{next_headers} {flags}",
    )
    output_of("cmake", "--build", build, "--target", "attnd_kernels")
    return build / "libattnd_kernels.so"


def test_released_fields_and_constants_keep_their_places_and_values(evaluate):
    claims = sorted(set(re.findall(r"\bATTND_\w+", declarations([RELEASE]))))
    claims += [f"sizeof({name})" for name in nested([RELEASE])]
    for name, fields in structs([RELEASE]).items():
        for field in fields:
            member = f"(({name} *)0)->{field}"
            claims += [f"offsetof({name}, {field})", f"sizeof {member}", f"__builtin_classify_type({member})"]
    assert len(claims) > 400
    old, new = (dict(zip(claims, evaluate(claims, h), strict=True)) for h in ([RELEASE], CURRENT))
    assert new == old


def test_new_fields_lie_beyond_the_released_size_and_leave_no_padding(evaluate):
    released = structs([RELEASE])
    for name, fields in structs(CURRENT).items():
        new = [field for field in fields if field not in released.get(name, fields)]
        if new:
            sizes = [f"sizeof(({name} *)0)->{field}" for field in new]
            size, first, *added = evaluate(
                [f"sizeof({name})", f"offsetof({name}, {new[0]})", *sizes], CURRENT
            )
            assert [first] == [size - sum(added)] == evaluate([f"sizeof({name})"], [RELEASE]), name


def released_functions():
    """The result, name and parameters of each."""
    pattern = r'visibility\("default"\)\)\) ([\w *]+?)(attnd_\w+)(\([^;]*\));'
    functions = re.findall(pattern, declarations([RELEASE]))
    assert len(functions) == 32
    return functions


def test_released_symbols_are_exported():
    library = ctypes.CDLL(str(LIBRARY))
    assert [name for _, name, _ in released_functions() if not hasattr(library, name)] == []


@pytest.mark.parametrize("language", [["-std=c99"], ["-xc++", "-std=c++11"]])
def test_released_source_may_take_the_address_of_any_function(run, language):
    pointers = "".join(f"{result}(*to_{name}){rest} = {name};" for result, name, rest in released_functions())
    source = f'{INCLUDE}{pointers}int main(void) {{ return !printf("%d", to_attnd_mla_plan(0, 0)); }}'
    assert run(source, CURRENT, LIBRARY, "-pedantic", *language) == "1"


@pytest.mark.parametrize("headers", [[RELEASE], CURRENT], ids=["binary", "recompiled"])
def test_the_released_example_runs_on_a_library_whose_structs_have_grown(run, next_library, headers):
    assert run((RELEASE / "mla.c").read_text(), headers, next_library, ASAN) == "cpu_mla: 32 and 11\n"


def test_no_released_function_reads_past_a_released_struct(run, next_library):
    calls = []
    for _, name, parameters in released_functions():
        arguments = [
            {"attnd_plan_t": "plan", "attnd_device_t": "device", "void": "0"}.get(kind, f"&({kind}){{0}}")
            for kind in re.findall(r"(\w+) \*", parameters)
        ]
        if any("&(attnd" in argument for argument in arguments):
            calls.append(f"{name}({', '.join(arguments)});")
    assert len(calls) == 18
    source = f"""{INCLUDE}int main(void) {{
        attnd_device_t *device;
        attnd_plan_t *plan;
        attnd_device_open("cpu", 0, &device), attnd_plan_create(device, &plan);
        {"".join(calls)}
        attnd_plan_destroy(plan), attnd_device_close(device);
        puts("done");
    }}"""
    assert run(source, [RELEASE], next_library, ASAN) == "done\n"


@pytest.mark.parametrize("set_in", ["nothing", "options", "problem", "tensors", "launch"])
def test_a_newer_caller_is_refused_only_if_it_sets_a_newer_field(run, next_headers, set_in):
    source = f"""{INCLUDE}int main(void) {{
        attnd_plan_options_t options = {{0}}, nothing;
        attnd_moe_problem_t problem = {{ATTND_BF16, 0, 1, 1, 16, 16}};
        attnd_moe_tensors_t tensors = {{0}};
        attnd_launch_t launch = {{0}};
        {set_in}.later = 1, (void)nothing;
        attnd_device_t *device;
        attnd_plan_t *plan;
        attnd_device_open("cpu", 0, &device), attnd_plan_create(device, &plan);
        attnd_plan_configure(plan, &options);
        bool failed = attnd_moe_plan(plan, &problem) ||
                      attnd_malloc(device, attnd_plan_info(plan)->workspace_bytes, &launch.workspace) ||
                      attnd_moe_run(plan, &tensors, &launch);
        printf("%s", failed ? attnd_last_error() : "ran");
        return attnd_plan_info(plan)->later != 0;
    }}"""
    expected = "ran" if set_in == "nothing" else f"{set_in.rstrip('s')}.* lacks; use a later library"
    assert re.search(expected, run(source, [next_headers]))
