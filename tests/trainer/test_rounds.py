"""The leader's supervisor, against supervisors that exist only as their reports."""

import dataclasses
import itertools
import random

import pytest

from qnd.contracts.membership import MemberState, Standing
from qnd.supervisor.reports import Report
from qnd.supervisor.rounds import (
    GATHER_SECONDS,
    LATE_WORKER_SECONDS,
    MIN_SURVIVORS_SECONDS,
    SURVIVORS_SECONDS,
    Ending,
    Rounds,
)

ALL_REDUCE = ["master-0", "worker-0", "worker-1"]
ON_PS = [*ALL_REDUCE, "ps-0"]


class Supervisors:
    def __init__(self, tasks, min_workers=None, absent=()):
        self.rounds = Rounds(tasks, leader="master-0", min_workers=min_workers)
        self.reports, self.now, self._ids = {}, 0.0, itertools.count()
        for task in tasks:
            if task not in absent:
                self.come(task)
        self.turn()

    def come(self, task):
        number = next(self._ids)
        self.reports[task] = Report(task=task, supervisor=str(number), address=f"{task}:{number}")

    def change(self, task, **fields):
        self.reports[task] = dataclasses.replace(self.reports[task], **fields)

    def exit(self, task, code):
        self.change(task, running=False, exit_code=code)
        self.advance()

    def advance(self):
        self.rounds.advance(self.reports, self.now)

    def obey(self, task):
        order, report = self.rounds.order, self.reports[task]
        address = order.addresses.get(task)
        if report.running and (report.round, report.trainer) != (order.round, address):
            self.change(task, running=False)
        elif report.running:
            self.change(task, view=order.view)
        elif address == report.address:
            self.change(task, round=order.round, running=True, exit_code=None, view=order.view)
            self.change(task, trainer=address, address=f"{task}:{next(self._ids)}")
            self.change(task, state=MemberState())

    def declare(self, standing, *tasks):
        for task in tasks or self.reports:
            self.change(task, state=MemberState(standing=standing))
        self.turn()

    def replace_leader(self, *absent):
        """Returns the reports of the followers that have not found the successor."""
        generation = next(self._ids)
        self.rounds = Rounds(ALL_REDUCE, leader="master-0", min_workers=0, generation=generation)
        self.come("master-0")
        return {task: self.reports.pop(task) for task in absent}

    @property
    def trainers(self):
        return {task: self.reports[task].trainer for task in self.running}

    def turn(self, seconds=0):
        for wait in (0, 0, seconds, 0):
            self.now += wait
            self.advance()
            for task in self.reports:
                self.obey(task)

    @property
    def running(self):
        return {task for task, report in self.reports.items() if report.running}


def training(tasks=ALL_REDUCE, **options):
    supervisors = Supervisors(tasks, **options)
    supervisors.rounds.note_step()
    return supervisors


@pytest.mark.parametrize(
    ("tasks", "min_workers", "absent", "starts_after"),
    [
        (ALL_REDUCE, None, [], 0),
        (ALL_REDUCE, None, ["worker-1"], None),
        (ALL_REDUCE, 1, ["worker-0"], GATHER_SECONDS),
        (ALL_REDUCE, 1, ["worker-0", "worker-1"], None),
        (ON_PS, None, ["worker-0", "worker-1"], LATE_WORKER_SECONDS),
        (ON_PS, 2, ["worker-1"], None),
        (ON_PS, 0, ["ps-0"], None),
    ],
)
def test_a_round_starts_with_enough_tasks(tasks, min_workers, absent, starts_after):
    supervisors = Supervisors(tasks, min_workers, absent)
    assert bool(supervisors.running) == (starts_after == 0)

    supervisors.turn(1000 if starts_after is None else starts_after)

    assert supervisors.running == (set() if starts_after is None else set(tasks) - set(absent))


@pytest.mark.parametrize(
    ("exits", "blame", "is_final"),
    [
        ({"worker-1": 137, "master-0": 75}, "worker-1", False),
        ({"worker-0": 75, "worker-1": 134, "master-0": 137}, "master-0", False),
        ({"worker-0": 1, "worker-1": 137, "master-0": 1}, "worker-1", False),
        ({"master-0": 75}, "master-0", False),
        ({"worker-0": 134, "worker-1": 1, "master-0": 75}, "worker-1", True),
        ({"worker-1": 1, "master-0": 2}, "worker-1", True),
    ],
)
def test_one_incident_is_blamed_once_on_its_cause(exits, blame, is_final):
    supervisors = training()

    for task, code in exits.items():
        supervisors.exit(task, code)
    supervisors.turn()

    rounds = supervisors.rounds
    if is_final:
        assert (rounds.order.failed, supervisors.running) == (
            supervisors.reports[blame].supervisor,
            set(),
        )
    else:
        assert (rounds.line.blame, rounds.line.exit_code) == (blame, exits[blame])
        assert (rounds.line.crashes, supervisors.running) == (1, set(ALL_REDUCE))


@pytest.mark.parametrize(
    ("tasks", "min_workers", "lost", "ending", "left"),
    [
        (ALL_REDUCE, None, "worker-0", Ending.PEER_LOST, set()),
        (ALL_REDUCE, 1, "worker-0", Ending.PEER_LOST, {"master-0", "worker-1"}),
        (ON_PS, 0, "ps-0", Ending.PEER_LOST, set()),
        (ON_PS, 1, "worker-0", Ending.REGROUP, {"master-0", "worker-1", "ps-0"}),
        (ON_PS, None, "worker-0", None, {"master-0", "worker-1", "ps-0"}),
    ],
)
def test_a_lost_host_is_no_crash_and_its_successor_is_taken_in(
    tasks, min_workers, lost, ending, left
):
    supervisors = training(tasks, min_workers=min_workers)

    del supervisors.reports[lost]
    supervisors.turn()
    assert supervisors.rounds.ending == ending
    if ending:
        supervisors.exit("master-0", 1)
    supervisors.turn()
    assert supervisors.running == left

    supervisors.come(lost)
    assert supervisors.reports[lost].address not in supervisors.rounds.order.addresses.values()
    supervisors.turn()
    if left:
        assert supervisors.rounds.ending == (None if ending else Ending.REGROUP)
        supervisors.rounds.note_step()
        supervisors.advance()
        assert supervisors.rounds.ending == Ending.REGROUP
        supervisors.exit("worker-1", 75)
        supervisors.exit("master-0", None)
        supervisors.turn()
    assert (supervisors.running, supervisors.rounds.line.crashes) == (set(tasks), 0)


def test_rounds_that_bring_no_step_come_ever_later_and_are_given_up():
    supervisors = Supervisors(ALL_REDUCE)
    for pause in (1, 3, 7):
        assert not supervisors.rounds.is_hopeless
        supervisors.exit("master-0", 139)
        supervisors.turn(pause - 0.5)
        assert not supervisors.running
        supervisors.turn(0.5)

    assert (supervisors.rounds.is_hopeless, supervisors.running) == (True, set())


def test_only_the_leaders_success_ends_the_job():
    supervisors = training(ON_PS)
    supervisors.exit("worker-0", 0)
    assert (supervisors.rounds.order.over, supervisors.rounds.ending) == (False, None)

    supervisors.exit("master-0", 0)
    supervisors.turn()

    assert (supervisors.rounds.order.over, supervisors.running) == (True, {"worker-1", "ps-0"})


def surviving(**options):
    supervisors = training(**options)
    supervisors.declare(Standing.SURVIVING)
    return supervisors


@pytest.mark.parametrize("lost", ALL_REDUCE)
def test_survivors_stay_and_a_crash_among_them_is_counted_once(lost):
    supervisors = surviving()
    before = supervisors.trainers

    supervisors.exit(lost, 137)
    supervisors.turn()
    supervisors.declare(Standing.SURVIVING, lost)

    line, order = supervisors.rounds.line, supervisors.rounds.order
    assert {task for task in ALL_REDUCE if supervisors.trainers[task] != before[task]} == {lost}
    assert (line.round, line.crashes, line.blame) == (1, 1, lost)
    assert order.view.addresses == supervisors.trainers


@pytest.mark.parametrize("standing", [Standing.GIVING_UP, Standing.FIXED])
def test_all_start_again_if_a_member_cannot_go_on(standing):
    supervisors = surviving()

    supervisors.declare(standing, "worker-0")
    supervisors.exit("worker-1", 137)

    assert supervisors.rounds.ending == Ending.PEER_LOST


def test_an_error_among_survivors_fails_the_job():
    supervisors = surviving()

    supervisors.exit("worker-1", 1)
    supervisors.exit("master-0", 75)
    supervisors.turn()

    assert supervisors.rounds.order.failed == supervisors.reports["worker-1"].supervisor


def test_the_leaders_success_ends_the_job_without_a_newcomer():
    supervisors = surviving()
    supervisors.exit("worker-1", 137)
    supervisors.turn()

    supervisors.exit("master-0", 0)
    supervisors.turn()

    assert (supervisors.rounds.order.over, supervisors.running) == (True, {"worker-0"})


@pytest.mark.parametrize(
    ("absent", "seconds"), [([], MIN_SURVIVORS_SECONDS), (["worker-1"], SURVIVORS_SECONDS)]
)
def test_a_successor_prepares_while_it_waits_for_the_survivors(absent, seconds):
    supervisors = surviving()
    before = supervisors.rounds.order
    supervisors.replace_leader(*absent)

    supervisors.turn(seconds - 0.5)
    assert supervisors.rounds.order.view == before.view
    trainers = supervisors.trainers
    assert trainers.keys() == set(ALL_REDUCE) - set(absent)

    supervisors.turn(0.5)
    order = supervisors.rounds.order
    assert (order.round, supervisors.trainers) == (before.round, trainers)
    assert order.view.addresses == {t: before.addresses[t] for t in trainers if t != "master-0"}


def test_a_successor_goes_on_from_the_latest_view_whoever_calls_first():
    supervisors = surviving(min_workers=0)
    dropped = supervisors.reports.pop("worker-1")
    supervisors.turn()
    late = supervisors.replace_leader("worker-0")
    supervisors.reports["worker-1"] = dropped
    supervisors.turn(1)

    supervisors.reports |= late
    supervisors.turn(SURVIVORS_SECONDS)

    assert supervisors.rounds.order.view.addresses == {"worker-0": late["worker-0"].trainer}


def test_a_pod_that_was_replaced_cannot_hand_a_successor_its_old_state():
    supervisors = surviving()
    old = supervisors.reports["worker-0"]
    supervisors.come("worker-0")
    supervisors.come("worker-1")
    supervisors.turn()
    supervisors.declare(Standing.SURVIVING, "worker-0")
    supervisors.come("worker-1")
    new = supervisors.replace_leader("worker-0")
    supervisors.reports["worker-0"] = old
    supervisors.turn(0.5)

    supervisors.reports |= new
    supervisors.turn(SURVIVORS_SECONDS)

    assert supervisors.rounds.order.view.addresses == {"worker-0": new["worker-0"].trainer}


def test_a_successor_starts_a_new_round_if_the_survivors_die_meanwhile():
    supervisors = surviving()
    supervisors.replace_leader("worker-1")
    supervisors.turn()

    supervisors.exit("worker-0", 137)
    supervisors.turn(SURVIVORS_SECONDS)
    supervisors.turn()

    assert supervisors.rounds.order.view.addresses == supervisors.trainers
    assert supervisors.running == {"master-0", "worker-0"}


def test_a_round_does_not_wait_for_an_address_that_the_round_before_has_spent():
    supervisors = Supervisors(ALL_REDUCE)
    started = supervisors.reports["worker-1"]
    supervisors.reports["worker-1"] = Report(
        task="worker-1", supervisor=started.supervisor, address=started.trainer
    )
    supervisors.rounds.note_step()
    supervisors.exit("master-0", 137)
    supervisors.obey("worker-0")
    supervisors.advance()
    supervisors.obey("master-0")
    assert supervisors.rounds.order.addresses["worker-1"] == started.trainer

    supervisors.reports["worker-1"] = started
    supervisors.advance()

    assert supervisors.rounds.ending == Ending.PEER_LOST


@pytest.mark.parametrize("seed", range(4))
def test_after_any_faults_all_train_together_and_no_two_rounds_meet(seed):
    rng = random.Random(seed)
    for _ in range(50):
        tasks = rng.choice([ALL_REDUCE, ON_PS])
        supervisors, kills = training(tasks, min_workers=rng.choice([None, 0, 1])), 0
        for number in range(200):
            task, is_calm = rng.choice(tasks), number >= 80
            report = supervisors.reports.get(task)
            move = "go on" if is_calm else rng.choice(["kill", "lose", *["go on"] * 10])
            if move == "kill" and report and report.running:
                kills += 1
                supervisors.exit(task, 137)
            elif move == "lose" and task != "master-0":
                supervisors.reports.pop(task, None)
            elif not report:
                supervisors.come(task)
            elif task == "master-0" and report.running and supervisors.rounds.ending:
                supervisors.exit(task, None)
            else:
                supervisors.obey(task)
            supervisors.now += 1
            supervisors.rounds.note_step()
            supervisors.advance()
            assert len({supervisors.reports[each].round for each in supervisors.running}) <= 1
        assert (supervisors.running, supervisors.rounds.ending) == (set(tasks), None)
        assert supervisors.rounds.line.crashes <= kills
