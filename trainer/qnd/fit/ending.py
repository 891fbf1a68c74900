"""Ends the script's process on a stop, a lost peer or any other failure of qnd's.

None of these is raised in the script, which might catch it and go on with a half-trained model. A
SIGTERM ends plain `python` in the same way, with no `finally` and no exit handler.
"""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from qnd.process import exits, signals
from qnd.process.errors import QndError

# In the task's scratch folder: the signal that the parent has had, and the sign of such an end.
_STOP, _CUT_SHORT = "stop", "cut-short"

_folders: list[Path] = []
_last_acts = ExitStack()


def begin(scratch: Path) -> None:
    """In the script's process."""
    _folders.append(scratch)


def before(act: Callable[[], object]) -> None:
    """Have it done first. The last to be given runs first."""
    _last_acts.callback(act)


def tell_of_stop(scratch: Path, number: int) -> None:
    with suppress(OSError):
        (scratch / f"{_STOP}-{number}").touch()


def honour_stop() -> None:
    """The script may have taken the signal with a handler of its own."""
    if number := _stop_signal():
        end(signals.Stopped(number))


def was_cut_short(scratch: Path) -> bool:
    return (scratch / _CUT_SHORT).exists()


@contextmanager
def on_failure() -> Iterator[None]:
    """For qnd's code where the script has called it."""
    try:
        yield
    except (QndError, signals.Stopped) as error:
        end(error)


def end(cause: QndError | signals.Stopped) -> NoReturn:
    with suppress(ValueError):  # Not in the main thread.
        signals.handle(lambda *_: None)
    with suppress(OSError):
        (_folders[0] / _CUT_SHORT).touch()
    # A peer that was stopped with this task may have gone first.
    if (number := _stop_signal()) and (isinstance(cause, signals.Stopped) or cause.is_transient):
        cause = signals.Stopped(number)
    try:
        _last_acts.close()
    except QndError as error:  # A stop that could not save must not pass for one that has.
        cause = error if isinstance(cause, signals.Stopped) else cause
    finally:
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):  # The signal may have come in the middle of a write.
                stream.flush()
        exits.abort(cause)


def _stop_signal() -> int | None:
    numbers = (signal.SIGINT, signal.SIGTERM)
    return next((n for n in numbers if (_folders[0] / f"{_STOP}-{n}").exists()), None)
