import re

from harness import BINARY, ROOT
from running import run_example


def test_quickstart_checks_its_result_and_ends_with_the_serve_line():
    printed = run_example("quickstart.py")
    assert "Checked against float64" in printed and printed.rstrip().endswith("attnd serve")


def test_a_context_split_over_two_daemons():
    assert float(run_example("split_context.py").split()[-1]) < 1e-3


def test_the_example_of_sparse_mla(monkeypatch):
    monkeypatch.setenv("ATTND_BIN", str(BINARY))
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "sparse.md").read_text(), re.DOTALL)[1], names)
    assert (names["o"][0] == names["ckv"][0]).all()  # the first token sees only itself


def test_the_manuals_first_example(monkeypatch):
    monkeypatch.setenv("ATTND_BIN", str(BINARY))
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)[1], names)
    assert (names["token"].o == 1).all()
