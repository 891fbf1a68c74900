"""Seeded schedules of faults against the pure core of membership. The model holds the checks."""

from collections import Counter

import pytest

from membership_model import run_schedule

SCHEDULES = 500
# What the schedules are there for. Each batch must come to all of it.
RARE = {
    "a sum that is handed over",
    "a view that forms in only some",
    "a view that is handed over",
    "a newcomer that is left behind",
    "a lost leader",
    "an old pod that returns",
}


@pytest.mark.parametrize("batch", range(5))
def test_survivors_keep_one_history_and_all_train_together_again(batch):
    covered = Counter()

    for seed in range(batch * SCHEDULES, (batch + 1) * SCHEDULES):
        try:
            run_schedule(seed, covered)
        except AssertionError as error:
            error.add_note(f"in run_schedule({seed})")
            raise

    assert set(+covered) == RARE
