"""SIGTERM and SIGINT: at once while there is nothing to lose, between steps otherwise."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from qnd_api import exit_codes

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Stopped(SystemExit):
    """The task was told to stop. Uncaught, it ends the process with the signal's exit code."""

    def __init__(self, number: int) -> None:
        self.exit_code = exit_codes.SIGNAL_BASE + number
        super().__init__(self.exit_code)
        self.signal_name = signal.Signals(number).name


class StopRequest:
    """A stop signal that is held back until the work can end cleanly."""

    def __init__(self) -> None:
        self._number: int | None = None
        self._time, self.was_raised = 0.0, False

    def __bool__(self) -> bool:
        return self._number is not None

    def note(self, number: int, frame: FrameType | None) -> None:
        if self._number == number == signal.SIGINT:
            raise Stopped(number)  # Whoever presses Ctrl-C twice does not want to wait.
        self._number, self._time = number, time.monotonic()

    def seconds_ago(self) -> float:
        return time.monotonic() - self._time

    def honour(self) -> None:
        if self._number is not None:
            self.was_raised = True
            raise Stopped(self._number)


_requests: list[StopRequest] = []


def is_stop_pending() -> bool:
    return any(_requests)


def stop_now(number: int, frame: FrameType | None) -> None:
    raise Stopped(number)


def _before_fork() -> None:
    # Python drops a signal that reaches a child before it has started.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    """With our handlers, the workers of a script's process pool would outlive its SIGTERM."""
    for number in _STOP_SIGNALS:
        if getattr(signal.getsignal(number), "__module__", None) == __name__:
            signal.signal(number, signal.SIG_DFL)
    _after_fork()


_forking = threading.local()
os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)


def handle(then: Callable[[int], object]) -> None:
    """From now on, in this process and not in those that it forks."""

    def handler(number: int, frame: FrameType | None) -> None:
        then(number)

    for number in _STOP_SIGNALS:
        signal.signal(number, handler)


@contextmanager
def handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    # Python lets only the main thread handle signals.
    numbers = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)


@contextmanager
def at_once() -> Iterator[None]:
    """The stop also holds if a bare `except`, such as Keras has, swallows it and fails later."""
    request = StopRequest()

    def stop(number: int, frame: FrameType | None) -> None:
        request.note(number, frame)
        request.honour()

    try:
        with _noted_in(request, stop):
            yield
    except Exception:
        request.honour()
        raise


@contextmanager
def deferred() -> Iterator[StopRequest]:
    for earlier in _requests:
        if earlier.was_raised:  # No step may follow whatever that has cut short.
            earlier.honour()
    request = StopRequest()
    with _noted_in(request, request.note):
        yield request


@contextmanager
def _noted_in(
    request: StopRequest, handler: Callable[[int, FrameType | None], None]
) -> Iterator[None]:
    _requests.append(request)
    try:
        with handled_by(handler):
            yield
    finally:
        _requests.remove(request)
    request.honour()
