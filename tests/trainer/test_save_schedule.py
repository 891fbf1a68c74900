"""When a save is due."""

import threading

import pytest

from qnd.storage import background
from qnd.training.save_schedule import SaveSchedule, rest_after


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.mark.parametrize(
    ("cost", "asked_for", "rest"),
    [(0, None, 5), (0.24, None, 12), (10, None, 240), (0.25, 0, 6), (0.25, 60, 60), (10, 60, 240)],
)
def test_a_costlier_save_comes_less_often(cost, asked_for, rest):
    clock = Clock()
    schedule = SaveSchedule(lambda cost: rest_after(cost, asked_for), clock=clock)
    with schedule.saving(1):
        clock.now += cost

    clock.now += rest - 0.001
    assert not schedule.is_due(2)
    clock.now += 0.002
    assert schedule.is_due(2)


@pytest.mark.parametrize(("elapsed", "affords"), [(2, False), (95, False), (96, True)])
def test_an_optional_save_must_keep_all_saves_under_their_share(elapsed, affords):
    clock = Clock()
    schedule = SaveSchedule(lambda _: 600, clock=clock)
    with schedule.saving(1):
        clock.now = 2
    clock.now = elapsed

    assert schedule.can_afford_another() == affords


@pytest.mark.parametrize(("steps", "is_due"), [(None, False), (10, True)])
def test_only_a_save_by_the_clock_is_put_off_until_the_last_is_committed(steps, is_due, tmp_path):
    schedule = SaveSchedule(lambda _: 0, steps=steps)
    written, reports = threading.Event(), []
    background.later(str(tmp_path), written.wait, is_slow=True)
    try:
        schedule.follow(str(tmp_path), lambda: None, lambda: reports.append("saved"))
        assert (schedule.is_due(10), reports) == (is_due, [])
    finally:
        written.set()

    schedule.wait()
    assert (schedule.is_due(10), reports) == (True, ["saved"])
