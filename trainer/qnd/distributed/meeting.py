"""Tells whether all tasks are making the same call, so that they can share it.

A script may make a call in only one task, so nobody may count on the others coming. Each task tells
an arbiter what it is about to compute, and waits. Either all hear TOGETHER, or each makes the call
by itself, which is always right. So a wrong guess about the others costs only time.

The arbiters form a tree, so that the first task's work does not grow with the number of tasks.
"""

import enum
import struct
import threading
from collections import Counter
from contextlib import suppress
from typing import NamedTuple, Protocol

from qnd.distributed import forming
from qnd.distributed.group import Group
from qnd.distributed.port import Connection, in_background

_REQUEST = struct.Struct("<3q")
# For tasks that show no sign of coming. Each wait in vain at a site shortens the next one there.
_PATIENCE_SECONDS, _BACKOFF = 5.0, 4
_MAX_REMEMBERED = 10_000
# In place of a site: the task has come to a barrier, and makes no call before all have.
_BARRIER = -1
# In place of a content: the tasks below an arbiter have several.
_MIXED = -1
CHILDREN = 4


class Verdict(enum.IntEnum):
    TOGETHER = enum.auto()
    ALONE = enum.auto()
    # All have come to the site, with other numbers.
    DIFFERENT = enum.auto()
    # As for TOGETHER, but the group must stand by first.
    PAUSE = enum.auto()


class Call(NamedTuple):
    # Digests of what it computes, and of what from.
    site: int
    content: int
    # The barriers that the task has passed.
    barriers: int


class Parent(Protocol):
    """The arbiter above, to which another stands for all of its own members."""

    def arrive(self, call: Call) -> Verdict: ...

    def reach_barrier(self, number: int) -> None: ...


class Arbiter:
    """Its members are its own task, with rank 0, and its children."""

    def __init__(
        self, size: int, patience: float = _PATIENCE_SECONDS, *, parent: Parent | None = None
    ) -> None:
        self._size, self._patience, self._parent = size, patience, parent
        # While it asks the parent, who may say TOGETHER, no member may leave.
        self._is_asking = False
        self._changed = threading.Condition()
        self._waiting: dict[int, Call] = {}
        self._verdicts: dict[int, Verdict] = {}
        self._barriers = [0] * size
        # By task: the calls that others have made without it, and that it may yet come to.
        self._missed: list[Counter[Call]] = [Counter() for _ in range(size)]
        self._waits_in_vain: Counter[int] = Counter()
        self._calls_caught_up = 0
        self.is_closed = False
        # The first task's word on its present call.
        self.pauses = False

    def close(self) -> None:
        """Whoever waits, or comes later, gets a ConnectionError."""
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()

    def reach_barrier(self, rank: int, number: int) -> None:
        with self._changed:
            if self._parent and number > max(self._barriers):
                self._parent.reach_barrier(number)
            self._barriers[rank] = number
            self._decide()

    def arrive(self, rank: int, call: Call) -> Verdict:
        with self._changed:
            if self._missed[rank][call]:
                self._missed[rank][call] -= 1
                self._calls_caught_up += 1
                self._waits_in_vain.clear()
                return Verdict.ALONE
            self._waiting[rank] = call
            self._decide()
            while rank not in self._verdicts:
                if self.is_closed:
                    raise ConnectionResetError
                before = self._calls_caught_up
                patience = self._patience / _BACKOFF ** min(self._waits_in_vain[call.site], 10)
                is_told = self._changed.wait_for(
                    lambda: rank in self._verdicts or self.is_closed,
                    None if self._is_asking else patience,
                )
                if not (is_told or self._is_asking) and before == self._calls_caught_up:
                    self._waits_in_vain[call.site] += 1
                    self._release(call, Verdict.ALONE)
            return self._verdicts.pop(rank)

    def _decide(self) -> None:
        for call in set(self._waiting.values()):
            if max(self._barriers) > call.barriers:
                self._release(call, Verdict.ALONE)
        if len(self._waiting) < self._size:
            return
        calls = set(self._waiting.values())
        if len({each.site for each in calls}) > 1:
            # It is nearly always the leader that makes a call of its own.
            self._release(self._waiting[0], Verdict.ALONE)
            return
        joint = self._waiting[0]._replace(content=_MIXED) if len(calls) > 1 else self._waiting[0]
        verdict = self._verdict_on(joint)
        for call in calls:
            self._release(call, verdict)
        if verdict in (Verdict.TOGETHER, Verdict.PAUSE):
            self._waits_in_vain.pop(joint.site, None)
            for each in self._missed:
                each.clear()

    def _verdict_on(self, call: Call) -> Verdict:
        if not self._parent:
            agreed = Verdict.PAUSE if self.pauses else Verdict.TOGETHER
            return Verdict.DIFFERENT if call.content == _MIXED else agreed
        self._is_asking = True
        self._changed.release()
        try:
            return self._parent.arrive(call)
        except OSError:
            self.close()
            raise
        finally:
            self._changed.acquire()
            self._is_asking = False

    def _release(self, call: Call, verdict: Verdict) -> None:
        for rank, missed in enumerate(self._missed):
            if self._waiting.get(rank) == call:
                del self._waiting[rank]
                self._verdicts[rank] = verdict
                continue
            if len(missed) >= _MAX_REMEMBERED:
                missed.clear()
            missed[call] += call.content != _MIXED
        self._changed.notify_all()


class _RemoteParent:
    def __init__(self, link: Connection) -> None:
        self._link = link

    def arrive(self, call: Call) -> Verdict:
        self._link.send(_REQUEST.pack(*call))
        return Verdict(self._link.receive()[0])

    def reach_barrier(self, number: int) -> None:
        self._link.send(_REQUEST.pack(_BARRIER, 0, number))


class Meeting:
    """One task's part. Each view has arbiters and connections of its own."""

    def __init__(self, group: Group) -> None:
        self._group, self._view, self._barriers = group, "", 0
        self._arbiter: Arbiter | None = None
        # The one to the parent is the first.
        self._links: list[Connection] = []
        group.on_break(self._close)

    def arrive(self, site: int, content: int, *, pauses: bool = False) -> Verdict:
        """Only the first task's `pauses` counts. It raises as a sum does."""
        group = self._group
        group.check()
        with suppress(OSError), group.waiting():
            arbiter = self._open()
            arbiter.pauses = pauses
            return arbiter.arrive(0, Call(site, content, self._barriers))
        return group.await_change()

    def reach_barrier(self) -> None:
        """Before a sum that all tasks must come to, so that none waits for this one meanwhile."""
        with suppress(OSError):  # That sum will show it.
            arbiter = self._open()
            self._barriers += 1
            arbiter.reach_barrier(0, self._barriers)

    def outlast_the_leader(self, seconds: float) -> None:
        """In a follower: wait until its parent, and so the leader, has ended, but only so long."""
        group = self._group
        with suppress(OSError):  # The script may have closed its connections.
            if group.rank and group.view.has_leader:
                self._open()
                self._links[0].has_news(seconds)

    def _open(self) -> Arbiter:
        group = self._group
        if self._view != group.view.id or not self._arbiter:
            self._close()
            for each in self._links:
                each.close()
            self._view, self._barriers, self._links, self._arbiter = group.view.id, 0, [], None
            if group.rank:
                parent = list(group.view.addresses)[(group.rank - 1) // CHILDREN]
                self._links.append(group.call(parent, f"{group.rank}"))
            children = range(group.size)[CHILDREN * group.rank + 1 :][:CHILDREN]
            above = _RemoteParent(self._links[0]) if group.rank else None
            self._arbiter = Arbiter(1 + len(children), parent=above)
            for rank, child in enumerate(children, 1):
                purpose = forming.purpose(group.view, f"{child}")
                in_background(self._serve, self._arbiter, rank, purpose)
        if not group.is_linked:
            raise ConnectionResetError
        return self._arbiter

    def _close(self) -> None:
        if arbiter := self._arbiter:
            arbiter.close()
        for each in self._links:
            each.abort()

    def _serve(self, arbiter: Arbiter, rank: int, purpose: str) -> None:
        links, link = self._links, None
        while not (link or arbiter.is_closed):
            link = self._group.port.take(purpose, 1)
        with suppress(OSError):
            if link:
                links.append(link)
            while link and not arbiter.is_closed:
                call = Call(*_REQUEST.unpack(link.receive()))
                if call.site == _BARRIER:
                    arbiter.reach_barrier(rank, call.barriers)
                else:
                    link.send(bytes([arbiter.arrive(rank, call)]))
        # All hear of it so, whichever has failed.
        arbiter.close()
        for each in links:
            each.abort()
