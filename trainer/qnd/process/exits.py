"""How a command ends: one message, an exit code, and the result file, on every way out."""

import atexit
import ctypes
import dataclasses
import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from qnd.process import frameworks, logs, notebook, signals
from qnd.process.errors import PeerLostError, QndError
from qnd.process.usage import meter
from qnd_api import run_marks, variables
from qnd_api.result import Result

# Each restart imports TensorFlow again, and a sixth of that is collections that free nothing.
_IMPORTING_GC_THRESHOLD = 500_000
_USUAL_GC_THRESHOLD = gc.get_threshold()[0]

_result = Result()


def record(**fields: Any) -> None:
    """Update what the task will report as its result."""
    global _result
    _result = dataclasses.replace(_result, **fields)


def has_resumed() -> bool:
    return bool(_result.resumed_from)


def fail(error: QndError) -> NoReturn:
    line = f"qnd: error: {error}"
    follows = os.environ.get(variables.IS_LEADER) == "0"
    if isinstance(error, PeerLostError) and follows and run_marks.is_marked(run_marks.STOPPING):
        line = "qnd: stopped with the leader"
    if notebook.is_notebook() and threading.current_thread() is threading.main_thread():
        notebook.fail_cell(error, line)
    logs.fatal(line)
    _write_result(str(error))
    raise SystemExit(error.exit_code) from None


def abort(cause: QndError | signals.Stopped) -> NoReturn:
    """End from any thread, and with no exception that something could catch or hold up."""
    try:
        fail(cause) if isinstance(cause, QndError) else _tell_of_stop(cause)
    finally:
        os._exit(cause.exit_code)


def _tell_of_stop(stop: signals.Stopped) -> None:
    _write_result(None)
    logs.say(f"stopped by {stop.signal_name}")


def skip_native_destructors() -> None:
    """Have the process end as soon as Python has, with the same exit code.

    A server cannot be stopped. While the libraries under it are torn down, it would answer its
    peers with errors that look like the model's own, where they should find the task gone.
    """
    with suppress(AttributeError):  # Not glibc.
        libc = ctypes.CDLL(None)
        # The last handler to be registered runs first, and is given the exit code.
        libc.on_exit(libc["_exit"], None)


@contextmanager
def reported() -> Iterator[None]:
    """Run a command's body. The user's own exceptions keep their tracebacks."""
    try:
        with signals.at_once():
            frameworks.check()
            yield
    except QndError as error:
        fail(error)
    except signals.Stopped as stop:
        _tell_of_stop(stop)
        raise
    except SystemExit as exit_:
        # Without a message, an error that `fail` wrote on the way here must stay.
        _write_result(exit_.code if isinstance(exit_.code, str) else _result.error)
        raise
    except BaseException as error:
        _write_result(_describe(error))
        raise
    _write_result(None)


def cover_start_up() -> None:
    """Cover the part of the user's script that runs outside a command."""
    if os.getpid() == 1 and threading.current_thread() is threading.main_thread():
        # The kernel drops a signal for which a container's first process has no handler.
        signal.signal(signal.SIGTERM, signals.stop_now)
    print_traceback = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, QndError) and not hasattr(sys, "ps1"):  # Not at a prompt.
            fail(error)
        print_traceback(kind, error, trace)
        _write_result(_describe(error))

    sys.excepthook = hook
    if os.environ.get(variables.RESULT_FILE):
        gc.set_threshold(_IMPORTING_GC_THRESHOLD)
        atexit.register(_write_last_result)


def end_start_up() -> None:
    if gc.get_threshold()[0] == _IMPORTING_GC_THRESHOLD:
        gc.freeze()
        gc.set_threshold(_USUAL_GC_THRESHOLD)


def _write_last_result() -> None:
    """For a program that uses an Estimator and no command."""
    # An empty result would hide the log's last line, which may tell why the program gave up.
    if _result != Result():
        _write_result(_result.error)


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _write_result(error: str | None) -> None:
    metrics = {logs.printable(name): value for name, value in _result.metrics.items()}
    record(error=error and logs.printable(error), metrics=metrics, usage=meter.result())
    if path := os.environ.get(variables.RESULT_FILE):
        try:
            Path(path).write_text(_result.encode())
        except OSError as cause:
            logs.warn(f"cannot write the result to {path}: {cause.strerror}")
