"""A script's constants get other values, and one that would change nothing is refused."""

import ast

import pytest

from qnd_api.constants import Constants, replace
from qnd_api.errors import Error


def run(source, **given):
    for name, text in given.items():
        Constants("train.py", source).check(name, text)
    scope = {}
    exec(compile(replace(ast.parse(source), given), "train.py", "exec"), scope)
    return scope["seen"]


@pytest.mark.parametrize(
    ("old", "text", "value"),
    [
        ("0.1", "1e-3", 0.001),
        ("0.1", "0", 0.0),
        ("10", "1e3", 1000),
        ("10", "08", 8),
        ("10", " 0.5 ", 0.5),
        ("[8]", "[32,32]", [32, 32]),
        ("True", "false", False),
        ("'adam'", "sgd", "sgd"),
        ("'adam'", "'a,b'", "a,b"),
        ("'1.0'", "1.10", "1.10"),
        ("'relu'", "None", None),
        ("'x'", "__import__('os').abort()", "__import__('os').abort()"),
        ("None", "relu", "relu"),
        ("1 / 0", "2", 2),
    ],
)
def test_a_value_is_of_the_kind_that_the_script_has(old, text, value):
    seen = run(f"x = {old}\nseen = x", x=text)

    assert (seen, type(seen)) == (value, type(value))


@pytest.mark.parametrize(
    ("source", "seen"),
    [
        ("x: int = 1\nseen = x", 7),
        ("x, y = 1, 2\nseen = x, y", (7, 2)),
        ("y = x = 1\nseen = x, y", (7, 1)),
        ("x, y = divmod(9, 4)\nseen = x, y", (7, 1)),
        ("x = 1\ny = 2 * x\nx = x + 1\nx += 1\nseen = x, y", (9, 14)),
        ("if False:\n  x = 1\nelse:\n  x = 2\nseen = x", 7),
        ("x = 1\ndef f(y=x):\n  x = 3\n  return x, y\nseen = f()", (3, 7)),
        ("x = 1\ndef f():\n  return [x for _ in 'a']\nseen = f()", [7]),
        ("x = 1\nclass C:\n  x = 2\nseen = x, C.x", (7, 2)),
        ("x = 1\nseen = globals()['x']", 7),
        ("x = (\n1\n)\nimport sys\nseen = x, sys._getframe().f_lineno", (7, 5)),
    ],
)
def test_only_the_top_level_assignment_changes(source, seen):
    assert run(source, x="7") == seen


@pytest.mark.parametrize(
    ("source", "text", "message"),
    [
        (
            "rate = 0.1\nf(x=1)",
            "7",
            "no constant x to set: train.py has the top-level constants rate",
        ),
        ("def f():\n  x = 1\n  return x", "7", "has no top-level constant"),
        ("x = 1\nf(x=1)", "7", "assigns x and never reads it"),
        ("x = 1\ndef f(x):\n  return x", "7", "assigns x and never reads it"),
        ("x = 1\nfor x in (1, 2):\n  f(x)", "7", "also loops over x"),
        ("x = 0.1\nf(x)", "0,1;", "x is 0.1 in the script, and '0,1;' is no Python value"),
        ("x = = 1", "7", "train.py is not valid Python"),
    ],
)
def test_a_value_that_would_not_count_is_refused(source, text, message):
    with pytest.raises(Error, match=message):
        run(source, x=text)


@pytest.mark.parametrize(
    "source",
    [
        "get_ipython().run_cell_magic('time', '', 'x = 1\\nf(x)')",
        "x = 1\nget_ipython().run_line_magic('time', 'f(x)')",
        "x = 1\nfrom __future__ import annotations\nget_ipython().system('echo {x}')",
        "\ufeffx = 1\r\nf(x)\r\n".encode(),
    ],
)
def test_a_notebooks_magics_and_a_files_form_hide_nothing(source):
    assert Constants("train.ipynb", source).check("x", "7") == 1
