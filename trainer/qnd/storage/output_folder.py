"""The leader's claim on the output folder, and its word to the evaluator that training is over."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from qnd.process import logs, network
from qnd.process.errors import UserError
from qnd.storage import background, fence, files
from qnd.storage.records import RecordFile
from qnd_api import stores, variables

_FINISHED = RecordFile(".qnd-finished", format=None)


@contextmanager
def claimed(folder: str) -> Iterator[None]:
    """Be the only leader that writes here, and find out now if nothing can be written."""
    with (fence.leading if stores.is_url(folder) else _tried)(folder):
        files.remove(_FINISHED.path(folder))
        try:
            yield
        except BaseException:
            with suppress(Exception):  # It must not hide why the task ends.
                background.wait()
            raise
        background.wait()


@contextmanager
def _tried(folder: str) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            with files.probing(folder):
                if local := files.on_disk(folder):  # TensorFlow's file systems have no locks.
                    stack.enter_context(_locked(local))
        except files.ERRORS as error:
            raise UserError(
                f"cannot write to the output folder {folder} ({files.cause_of(error)}): "
                "check its owner, its free space and that it is not mounted read-only, "
                "or choose another"
            ) from None
        yield


@contextmanager
def _locked(folder: str) -> Iterator[None]:
    """A force-deleted pod can outlive its name."""
    with open(os.path.join(folder, fence.LEASE), "a") as file:

        def is_free() -> bool:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            except OSError as error:
                logs.warn(
                    f"{folder} cannot be locked ({error.strerror}), "
                    "so nothing would keep a second job from writing there"
                )
            return True

        network.wait_for(f"another master to stop writing to {folder}", is_free, notice=0)
        try:
            yield
        finally:
            # Closing is not enough while a process that the script has forked lives on.
            with suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)


def mark_finished(folder: str, until: int | None) -> None:
    _FINISHED.write(folder, _signature(until))


def is_finished(folder: str, until: int | None) -> bool:
    return bool(_FINISHED.read(folder) == _signature(until))


def _signature(until: int | None) -> dict[str, Any]:
    # An evaluator that starts before its leader must not believe the marker of an earlier run.
    return {"attempt": os.environ.get(variables.ATTEMPT_ID), "until": until}
