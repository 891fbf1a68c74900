"""What a trainer and its supervisor tell each other about who trains together."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class View:
    """The trainers that make one ring. A round has a new view after each loss and each arrival."""

    number: int = 0
    # A leader's successor may give out a number again.
    id: str = ""
    # By task, in the order of ranks. Each trainer has a new port, so its address names it.
    addresses: Mapping[str, str] = field(default_factory=dict)
    # All that the job asks for, the leader first.
    tasks: Sequence[str] = ()
    # So many of those must be there, and the leader.
    needed: int = 1
    is_elastic: bool = False

    @property
    def has_leader(self) -> bool:
        return self.tasks[0] in self.addresses

    @property
    def is_enough(self) -> bool:
        return self.has_leader and len(self.addresses) >= self.needed


class Standing(enum.StrEnum):
    """What a trainer needs of its supervisor if a peer is lost."""

    # It has not said yet, and so has nothing to lose.
    STARTING = "starting"
    # It cannot regroup, so all must start again.
    FIXED = "fixed"
    # It is a newcomer, and does not have the state yet.
    PREPARING = "preparing"
    # It has the state, and goes on in a new view.
    SURVIVING = "surviving"
    # It needs no peer any more.
    FINISHING = "finishing"
    # The state cannot be brought to a task that needs it, so all must start again now.
    GIVING_UP = "giving up"


@dataclass(frozen=True, kw_only=True)
class MemberState:
    """From a trainer to its supervisor."""

    standing: Standing = Standing.STARTING
    # Whether it has steps to save if the round ends.
    saves: bool = False
    # The id of the last view whose ring has failed, and the neighbour that did not answer in it.
    broken: str | None = None
    suspect: str | None = None


@dataclass(frozen=True, kw_only=True)
class Notice:
    """From a supervisor to its trainer."""

    task: str
    view: View
    # False for any program but the first that a task's command runs.
    may_survive: bool = True
    # The round has ended, or else only this task has been told to stop.
    is_over: bool = False
    is_leaving: bool = False
    crashes: int = 0


def view_from(fields: Mapping[str, Any] | None) -> View | None:
    return View(**fields) if fields else None
