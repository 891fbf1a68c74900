"""Who trains together within a round, by the supervisors' reports."""

from dataclasses import replace

import pytest

from qnd.contracts.membership import MemberState, Standing, View
from qnd.supervisor.reports import Report
from qnd.supervisor.rounds import view_ids
from qnd.supervisor.views import DONE_SECONDS, MAX_FAILED_JOINS, SETTLED_SECONDS, Views

TASKS = MASTER, FIRST, SECOND = ["master-0", "worker-0", "worker-1"]


class Round:
    def __init__(self, **options):
        self.wanted, self.now = View(tasks=TASKS, needed=3), 0.0
        view = replace(self.wanted, number=1, id="first", addresses={each: each for each in TASKS})
        self.views = Views(view, view.addresses, view_ids(0), **options)
        self.reports = {}
        for task in TASKS:
            self.run(task, Standing.SURVIVING)

    def run(self, task, standing, **state):
        self.reports[task] = Report(
            task=task,
            supervisor=task,
            trainer=self.views.addresses[task],
            running=True,
            state=MemberState(standing=standing, **state),
        )

    def exit(self, task, code, **fields):
        report = self.reports[task]
        fields |= {"running": False, "exit_code": code, "address": f"{report.trainer}+"}
        self.reports[task] = replace(report, **fields)

    def advance(self, seconds=0):
        self.now += seconds
        self.views.advance(self.reports, self.wanted, self.now)
        return self.views.view.number, list(self.views.view.addresses)


def test_a_view_stays_while_nothing_happens():
    assert Round().advance(1000) == (1, TASKS)


@pytest.mark.parametrize(
    ("code", "leaving", "crashes", "is_restarted"),
    [
        (137, False, [(FIRST, 137)], True),
        (75, False, [(FIRST, 75)], True),
        (None, False, [], True),
        (137, True, [], False),
        (0, False, [], False),
    ],
)
def test_the_others_go_on_without_one_that_has_ended(code, leaving, crashes, is_restarted):
    group = Round()

    group.exit(FIRST, code, leaving=leaving)

    assert group.advance() == group.advance() == (2, [MASTER, SECOND])
    assert (group.views.crashes, FIRST in group.views.addresses) == (crashes, is_restarted)
    group.advance(DONE_SECONDS)
    assert (FIRST in group.views.addresses) == (not leaving)


def test_a_newcomer_is_a_member_only_once_it_has_the_state():
    group = Round()
    group.exit(MASTER, 137)
    assert group.advance() == (2, [FIRST, SECOND])

    group.run(MASTER, Standing.PREPARING)
    assert group.advance() == (2, [FIRST, SECOND])

    group.run(MASTER, Standing.SURVIVING)
    assert group.advance() == (3, TASKS)


def test_a_member_that_was_out_of_touch_does_not_come_back():
    group = Round()
    report = group.reports.pop(SECOND)
    assert group.advance() == (2, [MASTER, FIRST])

    group.reports[SECOND] = report

    assert (group.advance(), list(group.views.addresses)) == ((2, [MASTER, FIRST]), [MASTER, FIRST])


@pytest.mark.parametrize(
    ("accusations", "broken", "is_inherited", "expected"),
    [
        ({FIRST: None}, "first", False, (2, TASKS)),
        ({FIRST: SECOND}, "first", False, (2, [MASTER, FIRST])),
        ({FIRST: MASTER}, "first", False, (2, [FIRST, SECOND])),
        ({FIRST: MASTER, MASTER: FIRST}, "first", False, (2, [MASTER, SECOND])),
        ({FIRST: SECOND}, "an earlier one", False, (1, TASKS)),
        ({FIRST: SECOND}, "first", True, (2, TASKS)),
    ],
)
def test_a_broken_ring_is_formed_anew_without_the_suspect(
    accusations, broken, is_inherited, expected
):
    group = Round(is_inherited=is_inherited)

    for task, suspect in accusations.items():
        group.run(task, Standing.SURVIVING, broken=broken, suspect=suspect)

    assert group.advance() == group.advance() == expected


def test_a_job_trains_on_while_it_grows_and_as_it_shrinks():
    group = Round()

    group.wanted = View(tasks=[*TASKS, "worker-2"], needed=4)
    assert (group.advance(), group.views.view.is_enough) == ((2, TASKS), True)

    group.wanted = View(tasks=TASKS[:2], needed=2)
    assert (group.advance(), group.views.view.is_enough) == ((3, TASKS[:2]), True)

    del group.reports[FIRST]
    assert (group.advance(), group.views.view.is_enough) == ((4, [MASTER]), False)


@pytest.mark.parametrize("lasts", [0, SETTLED_SECONDS])
def test_a_task_that_keeps_giving_up_waits_ever_longer_and_at_last_needs_a_new_round(lasts):
    group, pauses = Round(), []
    for _ in range(MAX_FAILED_JOINS + 1):
        group.advance()
        group.advance(lasts)
        group.exit(FIRST, 75)
        group.advance()
        ended = group.now
        while FIRST not in group.views.addresses:
            group.advance(1)
        pauses.append(group.now - ended)
        group.run(FIRST, Standing.SURVIVING)

    assert (pauses, group.views.is_hopeless) == (
        ([0] * 4, False) if lasts else ([0, 0, 1, 3], True)
    )
