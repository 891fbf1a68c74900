"""Under `--fit`, each of `fit_cases` ends with the weights and the History of plain `python`."""

import functools
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from subprocess import TimeoutExpired

import numpy as np
import pytest

import fit_cases
from fit_cases.registry import all_cases
from fitting import start_fit
from training import Tasks

SCRIPT = Path(fit_cases.__file__).parents[1] / "run_fit_cases.py"
CASES = all_cases()
PLAIN = 0
# In place of each case's own numbers of tasks.
COUNTS = [int(each) for each in os.environ.get("QND_TASKS", "").split()]


@dataclass(frozen=True)
class Outcome:
    log: str
    # None if the case failed.
    results: list[dict] | None


def run_job(folder, names, count):
    """Whether all tasks succeeded, their logs with the leader's first, and the script's files."""
    with Tasks(folder) as tasks:
        if count == PLAIN:
            job, files = [tasks.start("plain", *names, script=SCRIPT)], folder / "plain"
        else:
            started = start_fit(tasks, SCRIPT, *names, output=folder / "output", workers=count - 1)
            job, files = list(started.values()), folder / "output/files"
        try:
            # A busy machine takes longer over them all than a test waits for any one thing.
            for name in names:
                job[0].wait_for(f"trying {name}\n")
            succeeded = [task.wait() for task in job] == [0] * len(job)
        except (AssertionError, TimeoutExpired):
            succeeded = False
    return succeeded, [task.log for task in job], files


def run_cases(names, count, folder):
    """In one job. A case that ends it fails alone: those that lack a result get another job."""
    outcomes = {}
    while left := [name for name in names if name not in outcomes]:
        (own := folder / f"from-{len(outcomes)}").mkdir()
        succeeded, logs, files = run_job(own, left, count)
        start, *parts = re.split(r"^trying (\w+)\n", logs[0], flags=re.MULTILINE)
        said = dict(zip(parts[::2], parts[1::2], strict=True))
        for name, log in said.items():
            if (path := files / f"{name}.json").exists():
                outcomes[name] = Outcome(start + log, json.loads(path.read_text()))
        # A job that blames no case, or succeeds and leaves no files, would only do so again.
        failed = [each for each in left if each not in outcomes]
        if said and not succeeded:
            failed = list(said)[-1:]
        outcomes |= dict.fromkeys(failed, Outcome("\n".join(logs), None))
    return outcomes


@pytest.fixture(scope="module")
def outcome(request, tmp_path_factory):
    """Of one case. The first test to ask runs all the cases that pytest has selected."""
    selected = [
        item.callspec.params
        for item in request.session.items
        if item.path == request.path and "outcome" in item.fixturenames
    ]

    @functools.cache
    def outcomes(count):
        names = dict.fromkeys(each["name"] for each in selected if count in (PLAIN, each["count"]))
        return run_cases(list(names), count, tmp_path_factory.mktemp(f"fit-cases-{count}-"))

    def outcome(name, count):
        found = outcomes(count)[name]
        assert found.results, found.log
        return found

    return outcome


def on(name, count):
    """CI has time for each case on two tasks."""
    is_a_repeat = count != max(COUNTS or [2]) or CASES[name].is_thorough
    return pytest.param(name, count, marks=[pytest.mark.thorough] * is_a_repeat)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        on(name, count)
        for name, case in CASES.items()
        for count in COUNTS or sorted({2, *case.tasks})
    ],
)
@pytest.mark.timeout(1500, func_only=True)  # The first to run takes as long as all.
def test_fit_gives_what_it_gives_under_plain_python(outcome, name, count):
    found, expected = outcome(name, count), outcome(name, PLAIN)

    tolerance = CASES[name].tolerance
    for number, (ours, theirs) in enumerate(zip(found.results, expected.results, strict=True)):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            np.testing.assert_allclose(
                np.float64(ours[key]),
                np.float64(theirs[key]),
                rtol=tolerance,
                atol=tolerance,
                equal_nan=False,
                strict=True,
                err_msg=f"{key} of fit {number}",
            )
    assert not re.findall("qnd: warning:.*", found.log), found.log
    said = re.findall("qnd: .*(?:whole|sends its batches|without XLA).*", found.log)
    wanted = CASES[name].whole if count > 1 else []
    assert len(said) == len(wanted), found.log
    assert all(part in line for part, line in zip(wanted, said, strict=True)), found.log
    is_split = count > 1 and not any("runs whole" in line for line in said)
    assert ("exchanges 0\n" not in found.log) == is_split, found.log
    has_own_rows = count > 1 and CASES[name].has_own_rows
    assert ("steps on own rows 0\n" not in found.log) == has_own_rows, found.log
