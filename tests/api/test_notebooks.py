import json

import pytest

from packages import write_notebook
from qnd_api import notebooks
from qnd_api.errors import Error


@pytest.fixture
def read(tmp_path):
    return lambda *cells, **metadata: notebooks.read_cells(
        write_notebook(tmp_path / "a.ipynb", *cells, **metadata)
    )


@pytest.mark.parametrize(
    ("cell", "arguments"),
    [
        ("%pip install one two==2", ["one", "two==2"]),
        ("!pip install -qU one  # why", ["one"]),
        ("pip install one", ["one"]),
        ("! pip3 -q install --upgrade 'one>=1,<2' \"two[x]\"", ["one>=1,<2", "two[x]"]),
        ("!{sys.executable} -m pip install one > /dev/null 2>&1", ["one"]),
        ("!python -m pip install one 2>/dev/null | tail -1", ["one"]),
        ("!uv pip install --system one", ["one"]),
        ("!pip install one \\\n  two", ["one", "two"]),
        ("!mkdir x && pip install one; pip install -r needs.txt", ["one", "-r", "needs.txt"]),
        ("!pip install git+https://a.example/b#egg=c", ["git+https://a.example/b#egg=c"]),
        (
            "try:\n  import one\nexcept ImportError:\n  !pip install one\n!pip install two",
            ["one", "two"],
        ),
        ("%%capture\n!pip install one\nimport one", ["one"]),
        ("\n%%bash\necho a\npip install one \\\n two\n", ["one", "two"]),
        ("log = !pip install one", ["one"]),
        ("# !pip install one\ntext = '''\n!pip install two\n'''", []),
        ("!echo pip install one\n!pip list", []),
        ("%%writefile setup.sh\npip install one", []),
        ("def broken(:", []),
    ],
)
def test_pip_lines_become_requirements(read, cell, arguments):
    assert notebooks.requirements(read(cell)) == (arguments, [])


@pytest.mark.parametrize(
    "line", ["pip install {name}", "pip install $NAME", "pip uninstall -y one"]
)
def test_a_pip_line_that_no_job_can_follow_is_named(read, line):
    arguments, (warning,) = notebooks.requirements(read("x = 1", f"!{line}"))

    assert (arguments, warning.partition(" is left out")[0]) == ([], f"a.ipynb, cell 2: `{line}`")


def test_only_the_install_is_taken_out_of_a_shell_line():
    command = "cd x && pip install 'a;b' c; pip list\npython -m pip uninstall d | cat"

    assert notebooks.without_installs(command) == "cd x && true; pip list\n true| cat"


def test_cells_are_numbered_as_jupyter_runs_them(read):
    skipped = {"source": "a", "metadata": {"tags": ["skip-execution"]}}
    cells = read("b", " \n", skipped, {"cell_type": "raw", "source": "c"}, "d\r\ne")

    assert [(cell.number, cell.text) for cell in cells] == [(1, "b"), (2, "d\ne")]


@pytest.mark.parametrize(
    ("line", "host"),
    [
        ("from google.colab import drive", "Colab"),
        ("from google import colab", "Colab"),
        ("import os, google.colab.files", "Colab"),
        ("from kaggle_secrets import UserSecretsClient", "Kaggle"),
    ],
)
def test_what_needs_its_host_is_refused_before_anything_runs(read, line, host):
    assert read(f"try:\n  {line}\nexcept ImportError:\n  pass", "from google import protobuf")
    with pytest.raises(Error, match=rf"^a.ipynb, cell 2, line 3: \S+ works only in {host}: give"):
        read("x = 1", f"\n%time x\n{line}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_notebook_reads_the_same_however_it_is_encoded(tmp_path, encoding):
    path = write_notebook(tmp_path / "a.ipynb", "café = 1")
    text = json.dumps(json.loads(path.read_text()), ensure_ascii=False, indent=1)
    path.write_text(text, encoding, newline="\r\n")

    assert [cell.text for cell in notebooks.read_cells(path)] == ["café = 1"]


@pytest.mark.parametrize(
    "content",
    [
        *(
            "",
            "[]",
            "{}",
            "<html>",
            '{"nbformat": 4}',
            '{"nbformat": 9, "cells": []}',
            "<<<<<<< HEAD",
        ),
        '{"nbformat": 4, "metadata": {}, "cells": [{"cell_type": "code", "source": 1}]}',
        '{"nbformat": 4, "metadata": {}, "cells": [{"cell_type": "Code", "metadata": {}}]}',
    ],
)
def test_what_is_no_notebook_is_named(tmp_path, content):
    (tmp_path / "a.ipynb").write_text(content)

    with pytest.raises(Error, match=r"a\.ipynb is not a notebook"):
        notebooks.read_cells(tmp_path / "a.ipynb")


def test_a_notebook_in_another_language_is_refused(read):
    with pytest.raises(Error, match="is a notebook in R"):
        read("x <- 1", kernelspec={"language": "R", "name": "ir"})
