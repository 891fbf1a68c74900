"""Decides, in the leader's supervisor, when the tasks start anew and who takes part. It has no I/O.

Supervisors exchange states, not events: each says how it is, and the leader says how all should be.
"""

import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from qnd_api import exit_codes
from qnd_api.progress import RoundLine

# Tasks that start together are ready at about the same time, and each new round costs a start.
GATHER_SECONDS = 3.0
# A job with ps needs no worker, but one that has not asked to go without any waits this long.
LATE_WORKER_SECONDS = 30.0
# Then the trouble may be in the pods themselves, such as a GPU that is in a bad state.
MAX_FRUITLESS_ROUNDS = 3


@dataclass(frozen=True, kw_only=True)
class Report:
    """One supervisor's state."""

    task: str
    # Tells it from the supervisors that had this task before.
    supervisor: str
    # Where its trainer will listen in the next round. None until it is ready to start one.
    address: str | None = None
    # The last round that it has started a trainer for.
    round: str | None = None
    running: bool = False
    # Set only if the trainer ended of itself.
    exit_code: int | None = None
    leaving: bool = False


@dataclass(frozen=True, kw_only=True)
class Order:
    """How all supervisors should be. A trainer of any other round is killed."""

    round: str | None = None
    addresses: Mapping[str, str] = field(default_factory=dict)
    # Each task's supervisor. One that has taken another's place waits for a round of its own.
    members: Mapping[str, str] = field(default_factory=dict)
    crashes: int = 0
    # The leader's script has succeeded.
    over: bool = False
    # The supervisor whose trainer's error is its own, and no effect of another fault.
    failed: str | None = None

    def includes(self, task: str, supervisor: str) -> bool:
        return self.members.get(task) == supervisor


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


class Rounds:
    def __init__(self, tasks: Sequence[str], *, leader: str, min_workers: int | None) -> None:
        self._tasks, self._leader = tasks, leader
        self._has_ps = any(task.startswith("ps") for task in tasks)
        self._is_elastic = min_workers is not None
        usual = 0 if self._has_ps else sum(map(_is_worker, tasks))
        self._min_workers = usual if min_workers is None else min_workers
        # The one under way, or the last.
        self._round = _Round()
        self._enough_since: float | None = None
        self._fruitless = 0
        self.order = Order()
        self.ending: Ending | None = None
        self.has_lost_a_worker = False
        self.line = RoundLine(round=0, tasks=0)

    @property
    def is_hopeless(self) -> bool:
        return self._fruitless >= MAX_FRUITLESS_ROUNDS

    def missing(self, reports: Mapping[str, Report]) -> list[str]:
        ready = self._ready(reports)
        return [task for task in self._tasks if task not in ready]

    def note_step(self) -> None:
        self._round.has_stepped, self._fruitless = True, 0

    def advance(self, reports: Mapping[str, Report], now: float) -> None:
        """`reports` are those of the supervisors that are in touch, the leader's own among them."""
        if self.order.over:
            return
        own, states = reports[self._leader], self._observe(reports)
        if not self.order.round:
            self._form(reports, now)
        elif own.round == self.order.round and not own.running:
            over = own.exit_code == exit_codes.SUCCESS
            self.order = Order(round=self.order.round, over=True) if over else Order()
            self.ending = None
        elif self.ending != Ending.PEER_LOST:
            self.ending = self._reason_to_end(states, self._ready(reports)) or self.ending
            self._round.regroups |= self.ending == Ending.REGROUP

    def _observe(self, reports: Mapping[str, Report]) -> dict[str, Report | None]:
        """Each member's state in this round."""
        current = self._round
        states: dict[str, Report | None] = dict.fromkeys(current.members)
        for task, supervisor in current.members.items():
            report = reports.get(task)
            if report is None or report.supervisor != supervisor:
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
        leaving = {task for task, s in states.items() if s and s.leaving} - done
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
        self.order = Order(round=self._round.id, addresses=ready, members=members, crashes=crashes)

    def _seconds_to_gather(self, ready: Collection[str]) -> float:
        if len(ready) == len(self._tasks):
            return 0
        if self._is_elastic:
            return 0 if self._round.members else GATHER_SECONDS
        return LATE_WORKER_SECONDS

    def _can_be_spared(self, task: str) -> bool:
        return self._has_ps and _is_worker(task) and task != self._leader

    def _ready(self, reports: Mapping[str, Report]) -> dict[str, str]:
        return {
            task: report.address
            for task in self._tasks
            if (report := reports.get(task)) and report.address
            if not (report.running or report.leaving)
        }

    def _suffice(self, tasks: Collection[str]) -> bool:
        needed = (task for task in self._tasks if task == self._leader or not _is_worker(task))
        has_needed = all(task in tasks for task in needed)
        return has_needed and sum(map(_is_worker, tasks)) >= self._min_workers


def _is_worker(task: str) -> bool:
    return task.startswith("worker")
