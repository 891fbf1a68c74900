"""How the members of a new view come to one history of their sums. It has no I/O.

A sum can complete in one task and fail in another. But once it has completed anywhere, all have
entered it. So members differ by at most that sum and the views since, and whoever is furthest has
all that the others lack.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qnd.contracts.membership import View


@dataclass(frozen=True, kw_only=True)
class History:
    sums: int = 0
    # The view in which the last sum has completed, and the views that have been formed since.
    summed_in: str = ""
    views: tuple[View, ...] = ()
    # The number of the latest of those.
    number: int = 0
    # If the last sum has left all waiting: where. For a newcomer, where it has the state of.
    ticket: str | None = None
    is_newcomer: bool = False

    @property
    def view_id(self) -> str:
        return self.views[-1].id if self.views else self.summed_in

    def after_sum(self, ticket: str | None) -> "History":
        return History(
            sums=self.sums + 1, summed_in=self.view_id, number=self.number, ticket=ticket
        )

    def after_forming(self, view: View) -> "History":
        return dataclasses.replace(self, views=(*self.views, view), number=view.number)

    @classmethod
    def decode(cls, fields: dict[str, Any]) -> "History":
        return cls(views=tuple(View(**each) for each in fields.pop("views")), **fields)


@dataclass(frozen=True)
class Missed:
    """What a task must still be told, in this order."""

    last_sum: bool = False
    views: Sequence[View] = ()


def furthest(histories: Sequence[History]) -> int | None:
    """Its rank. None if all are newcomers."""
    members = (rank for rank, each in enumerate(histories) if not each.is_newcomer)
    return max(members, key=lambda at: (histories[at].number, histories[at].sums), default=None)


def missed(own: History, best: History) -> Missed | None:
    """None if the task's state does not come from that history, so that it must leave."""
    if own.is_newcomer:
        return Missed() if own.ticket == best.ticket else None
    if own.sums == best.sums - 1 and own.view_id == best.summed_in:
        return Missed(True, best.views)
    known, all_ = ([view.id for view in each.views] for each in (own, best))
    if (own.sums, own.summed_in, known) == (best.sums, best.summed_in, all_[: len(known)]):
        return Missed(False, best.views[len(known) :])
    return None
