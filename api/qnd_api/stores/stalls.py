"""Tells a write that is slow from one that has stalled.

The library can bound the silence in an answer, but only the whole time of a request's body, and
says nothing of its progress. So the kernel is asked whether the bytes that wait there are moving.
"""

import os
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

# Where the kernel does not tell, a write gets the time that it takes at so many bytes a second.
SLOWEST_RATE = 4000
_TABLES = ("/proc/self/net/tcp", "/proc/self/net/tcp6")
_LOOKS_PER_STALL = 25


def can_be_seen() -> bool:
    return os.path.exists(_TABLES[0])


def unsent_bytes(ports: Collection[int]) -> dict[str, int]:
    """Of each connection of this process to one of these ports that has any."""
    own, unsent = set(), {}
    for descriptor in os.listdir("/proc/self/fd") if can_be_seen() else ():
        with suppress(OSError):
            own.add(os.readlink(f"/proc/self/fd/{descriptor}"))
    for table in filter(os.path.exists, _TABLES):
        for row in map(str.split, Path(table).read_text().splitlines()[1:]):
            socket, queued = f"socket:[{row[9]}]", int(row[4].partition(":")[0], 16)
            if queued and socket in own and int(row[2].partition(":")[2], 16) in ports:
                unsent[socket] = queued
    return unsent


def attend(
    request: Callable[[], T],
    *,
    seconds: float,
    progress: Callable[[], object],
    on_progress: Callable[[], None],
) -> T:
    """What `request` returns. It is left behind once `progress` has not changed for `seconds`."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(request())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="qnd-request", daemon=True).start()
    last, changed_at = None, time.monotonic()
    while not wait([outcome], min(seconds / _LOOKS_PER_STALL, 2)).done:
        if (now := progress()) != last:
            last, changed_at = now, time.monotonic()
            on_progress()
        elif time.monotonic() - changed_at >= seconds:
            raise TimeoutError("timed out")
    return outcome.result()
