"""What a trainer and the supervisor that restarts it in place tell each other, through a folder."""

import functools
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qnd_api import variables
from qnd_api.progress import as_step

# Of the temporary folders that a script's overlay of its own folder leaves out.
SCRATCH_PREFIX = "qnd-scratch-"
_STEPPED, _SCRIPT = "stepped", "script"
# Outlives a restart.
_LASTING = "lasting"
_LOST_WORKER = "lost-worker"
# For the steps of the workers that are left.
_LANDING_SECONDS = 0.5
# A socket, for the channel for membership.
_LINK = "link"

_crashes = [as_step(os.environ.get(variables.CRASHES)) or 0]


def prepare(folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    (folder / _LASTING).mkdir(exist_ok=True)
    for path in folder.iterdir():
        if not path.is_dir():
            path.unlink(missing_ok=True)
        elif path.name != _LASTING:
            shutil.rmtree(path, ignore_errors=True)


def has_stepped(folder: Path) -> bool:
    return (folder / _STEPPED).exists()


@contextmanager
def _link_in(folder: Path | str) -> Iterator[str]:
    """A socket's path may have only 107 bytes."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{descriptor}/{_LINK}"
    finally:
        os.close(descriptor)


def listen(folder: Path) -> socket.socket:
    """Only this user can reach the folder."""
    listener = socket.socket(socket.AF_UNIX)
    with _link_in(folder) as path:
        listener.bind(path)
    listener.listen()
    return listener


def connect() -> socket.socket | None:
    if not (folder := scratch()):
        return None
    sock = socket.socket(socket.AF_UNIX)
    with _link_in(folder) as path:
        sock.connect(path)
    return sock


def tell_of_lost_worker(folder: Path) -> None:
    (folder / _LOST_WORKER).touch()


def patience_with_workers(usual: float) -> float:
    """How long a leader on ps waits for steps under way. Those of a lost worker will never land."""
    return (
        _LANDING_SECONDS if (folder := scratch()) and Path(folder, _LOST_WORKER).exists() else usual
    )


def scratch() -> str | None:
    """Where temporary files do not pile up, though the trainers that make them are killed."""
    return os.environ.get(variables.HOST_FOLDER)


def temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(
        prefix=SCRATCH_PREFIX, dir=parent_of_folders(), ignore_cleanup_errors=True
    )


def new_folder() -> str:
    """The same, for a process that will fork: no exit handler removes it."""
    return tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=parent_of_folders())


def parent_of_folders() -> str | None:
    """One that another process removes, if there is any."""
    return scratch() or os.environ.get(variables.SCRATCH)


def lasting_folder() -> Path:
    """For what the next trainer of this task can use again."""
    return Path(folder, _LASTING) if (folder := scratch()) else Path(_own_folder().name)


_own_folder = functools.cache(temporary_folder)


def has_ever_stepped() -> bool:
    """Whether any trainer of this task has."""
    return bool(scratch()) and (lasting_folder() / _STEPPED).exists()


def crashes() -> int | None:
    return _crashes[0] or None


def note_crashes(count: int) -> None:
    _crashes[0] = count


def note_script(pid: int) -> None:
    """For a trainer that has a child do its work."""
    if folder := scratch():
        Path(folder, _SCRIPT).write_text(str(pid))


def script_of(folder: Path) -> int | None:
    with suppress(FileNotFoundError):
        return as_step((folder / _SCRIPT).read_text())
    return None


def note_step() -> None:
    if folder := scratch():
        Path(folder, _STEPPED).touch()
        Path(folder, _LASTING, _STEPPED).touch()
