"""Ends a task whose work has stopped advancing, since a hang would hold its GPUs for ever."""

import faulthandler
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from qnd.process import exits, logs
from qnd.process.errors import StalledError
from qnd_api import run_marks

_last_beat = (0.0, "")
_excuses: list[Callable[[], bool]] = [lambda: run_marks.is_marked(run_marks.DEBUGGED)]


def beat(doing: str, extra_seconds: float = 0) -> None:
    """Show that the work goes on. `doing` is what would have stalled if no other beat follows."""
    global _last_beat
    _last_beat = time.monotonic() + extra_seconds, doing


def extend() -> None:
    """Show that the same work goes on."""
    since, doing = _last_beat
    beat(doing, max(since - time.monotonic(), 0))


def postpone(seconds: float) -> None:
    """These were spent waiting for peers."""
    global _last_beat
    since, doing = _last_beat
    _last_beat = max(since, min(since + seconds, time.monotonic())), doing


def excuse(is_waiting: Callable[[], bool]) -> None:
    """While it holds, the work waits for peers, which have watchdogs of their own."""
    _excuses.append(is_waiting)


def give_up(why: str) -> NoReturn:
    """From any thread."""
    faulthandler.dump_traceback(logs.error_descriptor(), all_threads=True)
    exits.abort(StalledError(why))


@contextmanager
def watching(timeout: float, doing: str, setting: str = "--stall_timeout_secs") -> Iterator[None]:
    """A timeout of 0 watches nothing."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(_last_beat[0] + timeout - time.monotonic()):
            if any(is_waiting() for is_waiting in _excuses):
                extend()
            since, stalled = _last_beat
            if time.monotonic() - since >= timeout:
                give_up(
                    f"{stalled} stalled for {timeout:g} s: see the stacks in the log, "
                    f"or raise {setting}"
                )

    beat(doing)
    if timeout:
        threading.Thread(target=watch, name="qnd-watchdog", daemon=True).start()
    try:
        yield
    finally:
        done.set()
