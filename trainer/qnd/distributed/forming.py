"""Joins the members of a view in a ring, and brings them to one history."""

import dataclasses
import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from qnd.contracts.membership import View
from qnd.distributed import history, messages
from qnd.distributed.history import History, Missed
from qnd.distributed.port import Connection, Port, call
from qnd.distributed.ring import Ring
from qnd.process import network
from qnd.process.network import Address

# A neighbour that does not answer for this long is reported, and then dropped.
PATIENCE_SECONDS = 20.0
_POLL_SECONDS = 0.02


class UnreachableError(OSError):
    def __init__(self, task: str) -> None:
        super().__init__(task)
        self.task = task


class LeftBehindError(Exception):
    """This task's state does not come from the others' history."""


def purpose(view: View, kind: str) -> str:
    """Of a connection that serves one view."""
    return f"{view.number} {view.id} {kind}"


def neighbours(view: View, task: str) -> tuple[str, str]:
    tasks = list(view.addresses)
    rank = tasks.index(task)
    return tasks[rank - 1], tasks[(rank + 1) % len(tasks)]


def link_up(port: Port, view: View, task: str, is_cancelled: Callable[[], bool]) -> Ring:
    """The first view has no time limit, since its members may still wait for their machines."""
    if len(view.addresses) == 1:
        return Ring(0, 1)
    port.forget(lambda each: (number := each.split()[0]).isdigit() and int(number) < view.number)
    (earlier, later), name = neighbours(view, task), purpose(view, "ring")
    before: Connection | None = None
    after: Connection | None = None

    def is_linked() -> bool:
        nonlocal before, after
        with suppress(OSError):
            after = after or call(Address.parse(view.addresses[later]), name)
        before = before or port.take(name, _POLL_SECONDS)
        if is_cancelled() or any(each and each.has_ended() for each in (before, after)):
            raise ConnectionResetError
        return bool(before and after)

    deadline = time.monotonic() + (PATIENCE_SECONDS if view.number > 1 else float("inf"))
    try:
        for neighbour, is_there in (
            (later, lambda: is_linked() or after),
            (earlier, is_linked),
        ):
            where, left = view.addresses[neighbour], deadline - time.monotonic()
            what = f"{neighbour} at {where}"
            if not network.wait_for(what, is_there, timeout=left, poll=_POLL_SECONDS):
                raise UnreachableError(neighbour)
    except OSError:
        for each in filter(None, (before, after)):
            each.close()
        raise
    assert before
    assert after
    return Ring(list(view.addresses).index(task), len(view.addresses), before, after)


def reconcile(ring: Ring, own: History, last_sum: Any) -> tuple[History, Any, Missed]:
    """The furthest history, its last sum, and what this task has missed of it."""
    said = messages.all_gather(ring, json.dumps(dataclasses.asdict(own)).encode())
    every = [History.decode(json.loads(each)) for each in said]
    if (source := history.furthest(every)) is None:
        raise LeftBehindError
    lacks = [history.missed(each, every[source]) for each in every]
    if (own_lack := lacks[ring.rank]) is None:
        raise LeftBehindError
    if None in lacks:  # Another leaves, and the next view is without it.
        raise ConnectionResetError
    if any(each.sums != every[source].sums for each in every):
        given = [bytes(last_sum)] if ring.rank == source else None
        (last_sum,) = messages.broadcast(ring, given)
    return every[source], last_sum, own_lack
