"""Sweeps of a script that takes no flags, and searches, with no TensorFlow."""

import json
import math

import pytest

import qnd_client
from command import qnd
from qnd_api.errors import Error

SCRIPT = """
import math, os, qnd
RATE = 0.1
UNITS = [8]
loss = abs(math.log10(RATE) + 2) if RATE else math.nan
qnd.report(loss=loss, accuracy=1 - RATE, units=sum(UNITS), seed=int(os.environ["QND_SEED"]))
"""
PLAIN = "epochs = 3\nunused = 1\nkeras.optimizers.Adam(learning_rate=0.1)\nprint(epochs)"
BOTH = "import argparse\nrate = 1\nargparse.ArgumentParser().add_argument('--rate', default=rate)"


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def given(project, source, name="train.py", **options):
    (project / name).write_text(source)
    made = qnd_client.dry_run(name, fit=True, **options)
    return [each["spec"].get("set") for each in made if each["kind"] == "TFQndJob"]


def notebook(*sources):
    cells = [{"cell_type": "code", "source": x, "metadata": {}, "outputs": []} for x in sources]
    return json.dumps({"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": cells})


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        (PLAIN, {"sweep": "epochs=1,2"}, [["epochs=1"], ["epochs=2"]]),
        (PLAIN, {"sweep": {"epochs": [[1, 2]]}}, [["epochs=[1, 2]"]]),
        (PLAIN, {"sweep": "--x=1", "set": {"epochs": (1, 2)}}, [["epochs=(1, 2)", "--x=1"]]),
        (PLAIN, {"sweep": ["env:A=1", "arg:a.b=x=y"]}, [["env:A=1", "arg:a.b=x=y"]]),
        (BOTH, {"sweep": "rate=2"}, [["--rate=2"]]),
        ("import qnd\nseed = qnd.FLAGS.seed\nprint(seed)", {"sweep": "seed=2"}, [["--seed=2"]]),
        (BOTH, {"set": "rate=2"}, [["rate=2"]]),
    ],
)
def test_a_name_goes_where_the_script_has_it(project, source, options, expected):
    assert given(project, source, **options) == expected


def test_a_notebooks_constant_is_found(project):
    cells = notebook("!echo hi", "%%time\nepochs = 3", "print(epochs)")

    assert given(project, cells, "train.ipynb", sweep="epochs=1") == [["epochs=1"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sweep": "learning_rate=0.0,0.01"}, "would never read learning_rate.*constants epochs"),
        ({"sweep": "unused=1,2"}, "assigns unused and never reads it"),
        ({"set": "epoch=1"}, "no constant epoch to set"),
        ({"set": "epochs"}, "expected NAME=VALUE"),
        ({"set": "env:a b=1"}, "expected NAME, --FLAG"),
        ({"sweep": "epochs=1,two"}, "'two' is no Python value"),
        ({"sweep": "epochs=1", "set": "epochs=2"}, "epochs is given twice"),
        ({"sweep": "epochs=1..9"}, "say how often with --trials"),
        ({"sweep": "epochs=1..9", "trials": 2}, "with --goal"),
        ({"sweep": "epochs=1,2", "goal": "loss"}, "expected min:METRIC"),
        ({"sweep": "epochs=1..9", "trials": 101, "goal": "min:loss"}, "at most 100"),
        ({"prune": True}, "--prune is for a sweep"),
    ],
)
def test_a_mistake_starts_nothing(project, options, message):
    with pytest.raises(Error, match=message):
        given(project, PLAIN, **options)


def test_constants_are_swept_with_one_seed_and_a_nan_ranks_last(project):
    options = {"sweep": {"RATE": [0, 0.01, 0.5]}, "set": {"UNITS": [32, 32]}}
    sweep = qnd_client.run("train.py", restart_in_place=False, max_parallel=3, **options)

    sweep.wait()

    rows = sweep.compare("accuracy")
    assert [row.flags["RATE"] for row in rows] == ["0.01", "0.5", "0"]
    assert math.isnan(rows[2].metrics["loss"])
    assert {(row.metrics["units"], row.metrics["seed"]) for row in rows} == {
        (64, rows[0].metrics["seed"])
    }
    assert sweep.best("accuracy").name == "train-0-01"
    assert (project / "train.py").read_text() == SCRIPT


@pytest.mark.thorough
def test_a_search_grows_and_is_plotted(project):
    search = "--sweep=RATE=log:1e-4..1.0", "--goal=min:loss", "--no-restart-in-place"
    first = qnd("run", "train.py", *search, "--trials=2")
    before = {row.name: row.flags for row in qnd_client.get_sweep("train").compare()}

    second = qnd("run", "train.py", *search, "--trials=3")

    assert (first.returncode, second.returncode) == (0, 0), second.stdout + second.stderr
    rows = qnd_client.get_sweep("train").compare()
    assert len(before) == 2
    assert before.items() < {row.name: row.flags for row in rows}.items()
    losses = [abs(math.log10(float(row.flags["RATE"])) + 2) for row in rows]
    assert [row.metrics["loss"] for row in rows] == pytest.approx(sorted(losses))
    table, _, plot = qnd("compare", "train").stdout.partition("loss by RATE")
    assert table.splitlines()[1].startswith(rows[0].name)
    assert [plot.rpartition("* the best")[0].count(mark) for mark in "*o"] == [1, 2]
