"""When the tasks stop splitting a function."""

from types import SimpleNamespace

import pytest

from qnd.fit import feeder
from qnd.fit.calls.trial import SplitTrial


@pytest.mark.parametrize(
    ("split", "wait", "whole", "is_tried", "splits"),
    [
        (0.3, 0.02, 0.6, False, True),
        (0.3, 0.1, 0.4, True, True),
        (0.3, 0.2, 0.2, True, False),
        (0.002, 0.0001, 0.001, True, False),
        (0.002, 0.0001, 0.003, True, True),
    ],
)
def test_the_quicker_way_wins_and_the_whole_is_tried_only_if_it_may(
    split, wait, whole, is_tried, splits
):
    trial, calls = SplitTrial(is_wanted=True), []
    while not trial.is_over:
        is_first = calls[-1:] != [trial.splits]
        calls.append(trial.splits)
        seconds = 30 if is_first else split if trial.splits else whole
        # The quicker task waits for the slower one too.
        trial.add([seconds, seconds * 0.9], [wait, wait + seconds / 2])

    assert (False in calls, trial.splits, trial.has_lost) == (is_tried, splits, not splits)
    assert len(calls) < 100


def test_one_that_is_not_wanted_splits_from_the_start():
    trial = SplitTrial(is_wanted=False)

    assert (trial.is_over, trial.splits, trial.has_lost) == (True, True, False)


@pytest.mark.parametrize(
    ("count", "seconds", "settled"), [(1, 2**-10, 102), (4, 2**-8, 102), (32, 2**-5, 32), (1, 1, 0)]
)
def test_tasks_that_step_apart_meet_ever_less_often(monkeypatch, count, seconds, settled):
    now = 0
    monkeypatch.setattr(feeder, "time", SimpleNamespace(monotonic=lambda: now))
    group = SimpleNamespace(tasks=SimpleNamespace(arrival=""))
    runner = SimpleNamespace(count=count, step=SimpleNamespace(is_whole=True))
    reader = SimpleNamespace(is_own_share=False)
    own = feeder.Feeder(None, group, reader, runner, is_training=True, always_splits=False)

    intervals = []
    for _ in range(9):
        now += (own._interval + 1) * seconds
        own._interval = own._next_interval()
        intervals.append(own._interval)

    assert intervals == [min(2**n - 1, settled) for n in range(1, 10)]
