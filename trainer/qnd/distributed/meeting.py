"""Tells whether all tasks are making the same call, so that they can share it.

A script may make a call in only one task, so nobody may count on the others coming. Each task tells
an arbiter in the leader what it is about to compute, and waits. Either all hear TOGETHER, or each
makes the call by itself, which is always right. So a wrong guess about the others costs only time.
"""

import enum
import select
import socket
import struct
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

_REQUEST = struct.Struct("<3q")
# For tasks that show no sign of coming. Each wait in vain at a site shortens the next one there.
_PATIENCE_SECONDS, _BACKOFF = 5.0, 4
_MAX_REMEMBERED = 10_000
# In place of a site: the task has come to a barrier, and makes no call before all have.
_BARRIER = -1


class Verdict(enum.IntEnum):
    TOGETHER = enum.auto()
    ALONE = enum.auto()
    # All have come to the site, with other numbers.
    DIFFERENT = enum.auto()


class Call(NamedTuple):
    # Digests of what it computes, and of what from.
    site: int
    content: int
    # The barriers that the task has passed.
    barriers: int


class Arbiter:
    def __init__(self, size: int, patience: float = _PATIENCE_SECONDS) -> None:
        self._size, self._patience = size, patience
        self._changed = threading.Condition()
        self._waiting: dict[int, Call] = {}
        self._verdicts: dict[int, Verdict] = {}
        self._barriers = [0] * size
        # By task: the calls that others have made without it, and that it may yet come to.
        self._missed: list[Counter[Call]] = [Counter() for _ in range(size)]
        self._waits_in_vain: Counter[int] = Counter()
        self._calls_caught_up = 0

    def reach_barrier(self, rank: int, number: int) -> None:
        with self._changed:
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
                before = self._calls_caught_up
                patience = self._patience / _BACKOFF ** min(self._waits_in_vain[call.site], 10)
                is_told = self._changed.wait_for(lambda: rank in self._verdicts, patience)
                if not is_told and before == self._calls_caught_up:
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
        if len(calls) == 1:
            self._release(self._waiting[0], Verdict.TOGETHER)
            self._waits_in_vain.pop(calls.pop().site, None)
            for each in self._missed:
                each.clear()
        elif len({each.site for each in calls}) == 1:
            for call in calls:
                self._release(call, Verdict.DIFFERENT)
        else:  # It is nearly always the leader that makes a call of its own.
            self._release(self._waiting[0], Verdict.ALONE)

    def _release(self, call: Call, verdict: Verdict) -> None:
        for rank, missed in enumerate(self._missed):
            if self._waiting.get(rank) == call:
                del self._waiting[rank]
                self._verdicts[rank] = verdict
                continue
            if len(missed) >= _MAX_REMEMBERED:
                missed.clear()
            missed[call] += 1
        self._changed.notify_all()


class Meeting:
    """One task's part. `links` are the leader's to each follower, or a follower's to the leader."""

    def __init__(self, rank: int, size: int, links: Sequence[socket.socket]) -> None:
        self._links, self._barriers = links, 0
        self._arbiter = Arbiter(size) if rank == 0 else None
        for number, link in enumerate(links, 1):
            link.settimeout(None)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._arbiter:
                threading.Thread(
                    target=_serve, args=(self._arbiter, number, link), daemon=True
                ).start()

    def arrive(self, site: int, content: int) -> Verdict:
        call = Call(site, content, self._barriers)
        if self._arbiter:
            return self._arbiter.arrive(0, call)
        # Whoever watches over the job notices a lost leader.
        with suppress(OSError, IndexError):
            self._links[0].sendall(_REQUEST.pack(*call))
            return Verdict(self._links[0].recv(1)[0])
        return Verdict.ALONE

    def outlast_the_leader(self, seconds: float) -> None:
        """In a follower: wait until the leader's process has ended, but no longer than this."""
        if not self._arbiter:
            with suppress(OSError, ValueError):  # The script may have closed it.
                select.select(self._links, [], [], seconds)

    def reach_barrier(self) -> None:
        """Before a point that all tasks must come to, so that none waits for this one meanwhile."""
        self._barriers += 1
        if self._arbiter:
            self._arbiter.reach_barrier(0, self._barriers)
        else:
            with suppress(OSError):
                self._links[0].sendall(_REQUEST.pack(_BARRIER, 0, self._barriers))


def _serve(arbiter: Arbiter, rank: int, link: socket.socket) -> None:
    with suppress(OSError, struct.error):
        while call := Call(*_REQUEST.unpack(link.recv(_REQUEST.size, socket.MSG_WAITALL))):
            if call.site == _BARRIER:
                arbiter.reach_barrier(rank, call.barriers)
            else:
                link.sendall(bytes([arbiter.arrive(rank, call)]))
