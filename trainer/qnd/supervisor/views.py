"""Decides, within a round, who trains together while trainers come and go. It has no I/O.

It sees only to progress. Whatever it decides, the trainers never mix two histories.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping

from qnd.contracts.membership import View
from qnd.supervisor.reports import Report
from qnd_api import exit_codes

# A newcomer that gives up so often by itself can only come in with a new round.
MAX_FAILED_JOINS = 3
MAX_BACKOFF_SECONDS = 30.0
# A member that has lasted this long has truly joined.
SETTLED_SECONDS = 5.0
# A follower that has succeeded is started again only if the leader goes on this long without it.
DONE_SECONDS = 10.0


class Views:
    def __init__(
        self,
        view: View,
        addresses: Mapping[str, str],
        ids: Iterator[str],
        *,
        is_inherited: bool = False,
    ) -> None:
        """The view `is_inherited` if an earlier leader has given it out."""
        self.view, self._ids = view, ids
        # That leader may have told only some of it, who then accuse the others of staying away.
        self._trusts_accusations = not is_inherited
        # Of the members and the newcomers.
        self.addresses = dict(addresses)
        # Since they were last taken: the trainers that have died, and their exit codes.
        self.crashes: list[tuple[str, int]] = []
        self._failures: Counter[str] = Counter()
        self._failed_joins: Counter[str] = Counter()
        self._not_before: dict[str, float] = {}
        self._joined_at: dict[str, float] = {}

    @property
    def is_hopeless(self) -> bool:
        return max(self._failed_joins.values(), default=0) >= MAX_FAILED_JOINS

    def members(self, reports: Mapping[str, Report]) -> dict[str, Report]:
        """Those of the view that still run."""
        found = ((task, reports.get(task)) for task in self.view.addresses)
        return {
            task: report
            for task, report in found
            if report and report.running and report.trainer == self.view.addresses[task]
        }

    def may_have_members(self, reports: Mapping[str, Report]) -> bool:
        return any(_is_there(reports.get(task), x) for task, x in self.view.addresses.items())

    def advance(self, reports: Mapping[str, Report], wanted: View, now: float) -> None:
        """`wanted` has the job's tasks, and how many are needed."""
        suspect = self._suspect(reports) if self._trusts_accusations else None
        for task, address in list(self.addresses.items()):
            report = reports.get(task)
            if not _is_there(report, address) or task == suspect or task not in wanted.tasks:
                del self.addresses[task]
                self._joined_at.pop(task, None)
                if report and report.trainer == address and not report.leaving:
                    self._note_exit(task, report.exit_code, now)
        for task in wanted.tasks:
            report = reports.get(task)
            is_due = task not in self.addresses and now >= self._not_before.get(task, 0)
            if is_due and report and report.address and not (report.running or report.leaving):
                self.addresses[task] = report.address
        self._choose(reports, wanted, now)

    def _choose(self, reports: Mapping[str, Report], wanted: View, now: float) -> None:
        view, members = self.view, {}
        for task in wanted.tasks:
            if address := self.addresses.get(task):
                report = reports[task]
                is_ready = report.trainer == address and report.has_state
                if is_ready or view.addresses.get(task) == address:
                    members[task] = address
                    if now - self._joined_at.setdefault(task, now) >= SETTLED_SECONDS:
                        self._failures[task] = self._failed_joins[task] = 0
        # While a job grows, those that it has go on.
        needed = min(wanted.needed, max(view.needed, len(members)))
        new = dataclasses.replace(
            wanted, number=view.number, id=view.id, addresses=members, needed=needed
        )
        if new != view or any(reports[task].state.broken == view.id for task in members):
            self.view = dataclasses.replace(new, number=view.number + 1, id=next(self._ids))
            self._trusts_accusations = True

    def _suspect(self, reports: Mapping[str, Report]) -> str | None:
        """A follower if there is a choice, since two that are cut apart accuse each other."""
        states = (each.state for each in self.members(reports).values())
        named = (each.suspect for each in states if each.broken == self.view.id and each.suspect)
        return min(named, key=self.view.tasks[0].__eq__, default=None)

    def _note_exit(self, task: str, code: int | None, now: float) -> None:
        if code == exit_codes.SUCCESS:
            self._not_before[task] = now + DONE_SECONDS
        elif code:
            self.crashes.append((task, code))
            self._failures[task] += 1
            backoff = 2 ** max(0, self._failures[task] - 2) - 1
            self._not_before[task] = now + min(backoff, MAX_BACKOFF_SECONDS)
        if code in (exit_codes.SUCCESS, exit_codes.TRANSIENT):
            self._failed_joins[task] += 1


def _is_there(report: Report | None, address: str) -> bool:
    """Whether that trainer runs, or its supervisor has yet to report its start."""
    if report is None:
        return False
    return report.running if report.trainer == address else report.address == address
