"""Decides, in the leader's supervisor, when the tasks start anew and who takes part. It has no I/O.

Within a round whose trainers survive, it leaves their comings and goings to `Views`.
"""

import dataclasses
import itertools
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from qnd.contracts.membership import Standing, View
from qnd.supervisor.reports import Order, Report
from qnd.supervisor.views import Views
from qnd_api import exit_codes
from qnd_api.progress import RoundLine

# Tasks that start together are ready at about the same time, and each new round costs a start.
GATHER_SECONDS = 3.0
# For followers that have outlived a leader to find its successor, whose name a cache may deny.
SURVIVORS_SECONDS = 10.0
# Even if all tasks have called by then: one may be a pod that has been replaced, with an old state.
MIN_SURVIVORS_SECONDS = 2.0
# A job with ps needs no worker, but one that has not asked to go without any waits this long.
LATE_WORKER_SECONDS = 30.0
# Then the trouble may be in the pods themselves, such as a GPU that is in a bad state.
MAX_FRUITLESS_ROUNDS = 3


class Ending(Enum):
    """Why the leader's trainer should save and exit."""

    # All of its peers still answer.
    REGROUP = auto()
    PEER_LOST = auto()


@dataclass(kw_only=True)
class _Round:
    id: str = ""
    # Each task's supervisor.
    members: Mapping[str, str] = field(default_factory=dict)
    # The codes of the trainers that failed, in the order that they were seen.
    exits: dict[str, int] = field(default_factory=dict)
    has_stepped: bool = False
    # A supervisor has gone or is going, which explains every exit. The planner counts that.
    is_disturbed: bool = False
    regroups: bool = False
    has_survivors: bool = False


class Rounds:
    def __init__(
        self, tasks: Sequence[str], *, leader: str, min_workers: int | None, generation: int = 0
    ) -> None:
        """The `generation` is higher than that of any supervisor that has led before."""
        self._leader, self._follows = leader, generation > 0
        self.resize(tasks, min_workers)
        self._views: Views | None = None
        self._view_ids = view_ids(generation)
        # Set while it waits for more of the followers that have outlived a leader.
        self._adopted_at: float | None = None
        # The one under way, or the last.
        self._round = _Round()
        self._enough_since: float | None = None
        self._fruitless = 0
        self.order = Order()
        self.ending: Ending | None = None
        self.has_lost_a_worker = False
        self.line = RoundLine(round=0, tasks=0)

    def resize(self, tasks: Sequence[str], min_workers: int | None) -> None:
        self.tasks = tasks
        self._has_ps = any(task.startswith("ps") for task in tasks)
        self._is_elastic = min_workers is not None
        usual = 0 if self._has_ps else sum(map(_is_worker, tasks))
        self._min_workers = usual if min_workers is None else min_workers
        trainers = [task for task in tasks if not task.startswith("ps")]
        self._wanted = View(
            tasks=trainers,
            needed=max(1, self._min_workers + (not _is_worker(self._leader))),
            is_elastic=self._is_elastic,
        )

    @property
    def is_hopeless(self) -> bool:
        return self._fruitless >= MAX_FRUITLESS_ROUNDS

    def missing(self, reports: Mapping[str, Report]) -> list[str]:
        there = {*self._ready(reports), *self.order.addresses}
        return [task for task in self.tasks if task not in there]

    def note_step(self) -> None:
        self._round.has_stepped, self._fruitless = True, 0

    def advance(self, reports: Mapping[str, Report], now: float) -> None:
        """`reports` are those of the supervisors that are in touch, the leader's own among them."""
        if self.order.over:
            return
        if not self._round.id or self._adopted_at is not None:
            self._adopt(reports, now)
        if self._views and self._gathers(self._views, reports, now):
            return
        if self._views and not self.ending and self._outlives(self._views, reports, now):
            return
        own, states = reports[self._leader], self._observe(reports)
        if not self.order.round:
            self._form(reports, now)
        elif own.round == self.order.round and not own.running:
            over = own.exit_code == exit_codes.SUCCESS
            self.order = self._finished() if over else Order()
            self.ending = self._views = None
        elif self.ending != Ending.PEER_LOST:
            self.ending = self._reason_to_end(states, self._ready(reports)) or self.ending
            self._round.regroups |= self.ending == Ending.REGROUP

    def _finished(self) -> Order:
        """The members end by themselves, and a newcomer has come too late."""
        view = self.order.view
        kept = view.addresses if view and not self._has_ps else self.order.addresses
        return dataclasses.replace(self.order, addresses=kept, over=True)

    def _adopt(self, reports: Mapping[str, Report], now: float) -> None:
        """The round of those followers that have outlived the leader with the latest view."""
        for each in reports.values():
            latest = self._views.view.id if self._views else ""
            if each.has_state and each.round and each.view and each.view.id > latest:
                self._round = _Round(id=each.round, has_stepped=True, has_survivors=True)
                view = each.view
                self._views = Views(view, view.addresses, self._view_ids, is_inherited=True)
                self._adopted_at = now if self._adopted_at is None else self._adopted_at
                self.line = RoundLine(round=1, tasks=0)

    def _gathers(self, views: Views, reports: Mapping[str, Report], now: float) -> bool:
        """Any task may know of a later view, so none is given out. Only the leader starts."""
        if self._adopted_at is None:
            return False
        if address := self._ready(reports).get(self._leader):
            views.addresses[self._leader] = address
        has_all = reports.keys() >= set(self.tasks)
        if now - self._adopted_at < (MIN_SURVIVORS_SECONDS if has_all else SURVIVORS_SECONDS):
            addresses = dict(views.addresses)
            self.order = Order(round=self._round.id, addresses=addresses, view=views.view)
            return True
        # The last leader may have counted the crashes of the others.
        kept = {self._leader, *views.members(reports)}
        views.addresses = {task: each for task, each in views.addresses.items() if task in kept}
        self._adopted_at = None
        return False

    def _outlives(self, views: Views, reports: Mapping[str, Report], now: float) -> bool:
        """Whether the round goes on, whatever has happened to its trainers."""
        current = self._round
        reports = {task: each for task, each in reports.items() if task in self.tasks}
        members = views.members(reports)
        standings = {each.state.standing for each in members.values()}
        ours = {t: x for t, x in reports.items() if x.trainer == views.addresses.get(t, "")}
        # Even by the word of one that has ended, since the others' reports may be on their way.
        current.has_survivors |= any(each.survives for each in ours.values())
        if not current.has_survivors:
            return False
        current.members = {task: each.supervisor for task, each in ours.items()}
        ended = {t: x.exit_code for t, x in ours.items() if x.exit_code is not None}
        errors = [code for code in ended.values() if code and not exit_codes.is_transient(code)]
        if ended.get(self._leader) == exit_codes.SUCCESS or Standing.FIXED in standings:
            current.members = {t: x.supervisor for t, x in members.items()}
            self.order = dataclasses.replace(self.order, addresses=views.view.addresses)
            self._views = None
            return False
        gives_up = any(each.state.standing == Standing.GIVING_UP for each in ours.values())
        if errors or gives_up or views.is_hopeless or not views.may_have_members(reports):
            self._end_round(reports, has_leader=self._leader in members)
        elif Standing.FINISHING not in standings:
            views.advance(reports, self._wanted, now)
            self._follow(views)
        return True

    def _end_round(self, reports: Mapping[str, Report], *, has_leader: bool) -> None:
        self._round.is_disturbed, self._views = False, None
        self._observe(reports)
        if has_leader:
            self.ending = Ending.PEER_LOST
        else:
            self.order = Order()

    def _follow(self, views: Views) -> None:
        line = dataclasses.replace(self.line, tasks=len(views.view.addresses))
        for task, code in views.crashes:
            line = dataclasses.replace(line, crashes=line.crashes + 1, blame=task, exit_code=code)
        views.crashes.clear()
        self.line = line
        self.order = Order(
            round=self._round.id,
            addresses=dict(views.addresses),
            view=views.view,
            crashes=line.crashes,
        )

    def _observe(self, reports: Mapping[str, Report]) -> dict[str, Report | None]:
        """Each member's state in this round."""
        current = self._round
        states: dict[str, Report | None] = dict.fromkeys(current.members)
        for task, supervisor in current.members.items():
            report = reports.get(task)
            if report is None or report.supervisor != supervisor:
                current.is_disturbed = True
                continue
            if report.round != current.id and report.trainer == self.order.addresses.get(task, ""):
                # Its offer was out of date: it has spent that address on the round before.
                current.is_disturbed = True
                continue
            current.is_disturbed |= report.leaving
            if report.round != current.id:  # It has yet to hear of this one.
                report = Report(
                    task=task, supervisor=supervisor, running=True, leaving=report.leaving
                )
            if report.exit_code and not (
                current.regroups and report.exit_code in exit_codes.PEER_LOST
            ):
                current.exits.setdefault(task, report.exit_code)
            states[task] = report
        return states

    def _reason_to_end(
        self, states: Mapping[str, Report | None], ready: Collection[str]
    ) -> Ending | None:
        done = {task for task, s in states.items() if s and s.exit_code == exit_codes.SUCCESS}
        lost = {task for task, s in states.items() if not (s and s.running)} - done
        leaving = {t for t, s in states.items() if s and (s.leaving or t not in self.tasks)} - done
        self.has_lost_a_worker = bool(lost)
        if not all(map(self._can_be_spared, lost)):
            return Ending.PEER_LOST
        if not all(map(self._can_be_spared, leaving)):
            return Ending.REGROUP
        # A job whose work is ending has no use for helpers.
        if done:
            return None
        staying = states.keys() - lost - leaving
        waiting = set(ready) - staying
        has_shrunk = staying != states.keys()
        changes = waiting or (has_shrunk and self._is_elastic)
        # Not before a step, so that newcomers cannot keep a job from ever taking one.
        may_change = self._round.has_stepped or has_shrunk
        if changes and may_change and self._suffice(staying | waiting):
            return Ending.REGROUP
        return None

    def _form(self, reports: Mapping[str, Report], now: float) -> None:
        # No trainer of the last round may be left, and their exits tell whom to blame.
        is_settled = not any(report.running for report in reports.values())
        ready, last = self._ready(reports), self._round
        suspects = () if last.is_disturbed else last.exits
        culprit = min(suspects, key=lambda t: exit_codes.blame_rank(last.exits[t]), default=None)
        code = last.exits[culprit] if culprit else None
        if is_settled and culprit and code and not exit_codes.is_transient(code):
            self.order = Order(failed=last.members[culprit])
            return
        self.order = Order()
        if not (is_settled and self._suffice(ready)):
            self._enough_since = None
            return
        if self._enough_since is None:
            self._enough_since = now
        fruitless = self._fruitless + bool(culprit and not last.has_stepped)
        if now - self._enough_since < max(self._seconds_to_gather(ready), 2**fruitless - 1):
            return
        self._fruitless, self._enough_since = fruitless, None
        if self.is_hopeless:
            return
        crashes = self.line.crashes + bool(culprit)
        self.line = RoundLine(
            round=self.line.round + 1,
            tasks=len(ready),
            crashes=crashes,
            blame=culprit,
            exit_code=code,
        )
        members = {task: reports[task].supervisor for task in ready}
        self._round = _Round(id=uuid.uuid4().hex, members=members)
        trainers = {task: ready[task] for task in self._wanted.tasks if task in ready}
        view = dataclasses.replace(
            self._wanted, number=1, id=next(self._view_ids), addresses=trainers
        )
        self.order = Order(round=self._round.id, addresses=ready, view=view, crashes=crashes)
        self._views = Views(view, ready, self._view_ids)

    def _seconds_to_gather(self, ready: Collection[str]) -> float:
        if len(ready) == len(self.tasks):
            return 0
        if self._is_elastic:
            return 0 if self._round.id else SURVIVORS_SECONDS if self._follows else GATHER_SECONDS
        return LATE_WORKER_SECONDS

    def _can_be_spared(self, task: str) -> bool:
        return self._has_ps and _is_worker(task) and task != self._leader

    def _ready(self, reports: Mapping[str, Report]) -> dict[str, str]:
        return {
            task: report.address
            for task in self.tasks
            if (report := reports.get(task)) and report.address
            if not (report.running or report.leaving)
        }

    def _suffice(self, tasks: Collection[str]) -> bool:
        needed = (task for task in self.tasks if task == self._leader or not _is_worker(task))
        has_needed = all(task in tasks for task in needed)
        return has_needed and sum(map(_is_worker, tasks)) >= self._min_workers


def view_ids(generation: int) -> Iterator[str]:
    """They sort in the order that they are given out, through all rounds and leaders."""
    run = uuid.uuid4().hex[:8]
    return (f"{generation:012}-{count:09}-{run}" for count in itertools.count())


def _is_worker(task: str) -> bool:
    return task.startswith("worker")
