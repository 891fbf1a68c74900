"""Locks on files, which the kernel takes back from a process that is killed."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path


def _flock(descriptor: int, kind: str, *, waits: bool) -> bool:
    import fcntl  # Windows lacks it, and has no local jobs.

    try:
        fcntl.flock(descriptor, getattr(fcntl, kind) | fcntl.LOCK_NB * (not waits))
    except BlockingIOError:
        return False
    return True


def take(descriptor: int, *, waits: bool) -> bool:
    return _flock(descriptor, "LOCK_EX", waits=waits)


def release(descriptor: int) -> None:
    """Closing is not enough while a process that the caller has forked lives on."""
    _flock(descriptor, "LOCK_UN", waits=True)


@contextlib.contextmanager
def looking(path: Path) -> Iterator[bool]:
    """Whether it is taken. If not, nobody can take it meanwhile."""
    if sys.platform == "win32" or not path.exists():
        yield False
        return
    with path.open("rb") as file:
        try:
            yield not _flock(file.fileno(), "LOCK_SH", waits=False)
        finally:
            release(file.fileno())
