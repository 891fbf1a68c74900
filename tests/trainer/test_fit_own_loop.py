"""A loop that the script has written itself goes on after a stop, or else starts again, right."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from fitting import start_fit, succeed
from training import Tasks

SCRIPT = Path(__file__).parent / "programs/own_loop.py"
STEPS = 12


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    with Tasks(tmp_path_factory.mktemp("plain")) as tasks:
        plain = tasks.start("plain", script=SCRIPT)
        assert plain.wait() == 0, plain.log
    return json.loads((plain.folder / "found.json").read_text())


@pytest.fixture
def run(tasks, tmp_path):
    def run(name, workers=0, **env):
        options = {"output": tmp_path / "output", "name": name, "workers": workers, "env": env}
        return start_fit(tasks, SCRIPT, **options)

    return run


def assert_right(tmp_path, expected):
    found = json.loads((tmp_path / "output/files/found.json").read_text())
    np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-5, equal_nan=False)


def steps_computed(log):
    return len(re.findall("^computed$", log, re.MULTILINE))


def test_it_goes_on_from_each_stop_on_any_number_of_tasks(run, tmp_path, expected):
    first = run("first-", STOP="5")["master-0"]
    assert first.wait() == 143, first.log
    second = run("second-", workers=1, STOP="8")
    assert second["master-0"].wait() == 143, second["master-0"].log

    last = succeed(run("last-"))

    assert_right(tmp_path, expected)
    logs = [first.log, second["master-0"].log, last.log]
    assert list(map(steps_computed, logs)) == [5, 3, STEPS - 8]
    assert "splitting the script's own calls" in logs[1]
    assert "different data or weights" not in logs[1]
    assert (last.result.resumed_from, last.result.step) == (8, STEPS + 2)
    assert len(list((tmp_path / "output/fit/blobs").iterdir())) == 1
    assert "ResourceApplyAdam" not in last.log


def test_one_that_began_on_several_tasks_keeps_adams_kernel_on_one(run, tmp_path, expected):
    first = run("first-", workers=1, STOP="5")["master-0"]
    assert first.wait() == 143, first.log

    last = succeed(run("last-"))

    assert_right(tmp_path, expected)
    assert steps_computed(last.log) == STEPS - 5
    assert "ResourceApplyAdam" in last.log


@pytest.mark.thorough
def test_all_tasks_pass_over_a_save_that_began_with_other_numbers(run, tmp_path, expected):
    assert run("first-", STOP="5", OTHER_DATA="0")["master-0"].wait() == 143

    last = succeed(run("last-", workers=1))

    assert_right(tmp_path, expected)
    assert ("differs from its save" in last.log, "different data" in last.log) == (True, False)


@pytest.mark.parametrize("change", ["OTHER_DATA", "PEEK"])
@pytest.mark.thorough(after=1)
def test_it_starts_again_if_the_replay_differs(run, tmp_path, expected, change):
    first = run("first-", STOP="5", **{"OTHER_DATA": "2"} if change == "OTHER_DATA" else {})
    assert first["master-0"].wait() == 143

    second = run("second-", **{"PEEK": "1"} if change == "PEEK" else {})["master-0"]
    assert (second.wait(), "starts again from the script's top" in second.log) == (75, True)
    last = succeed(run("last-"))

    assert_right(tmp_path, expected)
    assert steps_computed(last.log) == STEPS
