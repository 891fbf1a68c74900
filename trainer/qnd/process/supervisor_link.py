"""What a trainer and the supervisor that restarts it in place tell each other, through a folder."""

import functools
import os
import select
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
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
# A named pipe, so that the supervisor can tell whether anyone listens.
_LOST_PEER = "lost-peer"


def prepare(folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    (folder / _LASTING).mkdir(exist_ok=True)
    for path in folder.iterdir():
        if not path.is_dir():
            path.unlink(missing_ok=True)
        elif path.name != _LASTING:
            shutil.rmtree(path, ignore_errors=True)
    os.mkfifo(folder / _LOST_PEER)


def has_stepped(folder: Path) -> bool:
    return (folder / _STEPPED).exists()


def tell_of_lost_peer(folder: Path) -> bool:
    """Returns whether the trainer listens."""
    try:
        pipe = os.open(folder / _LOST_PEER, os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return False
    with suppress(OSError):
        os.write(pipe, b"!")
    os.close(pipe)
    return True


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
        prefix=SCRATCH_PREFIX, dir=_parent_of_folders(), ignore_cleanup_errors=True
    )


def new_folder() -> str:
    """The same, for a process that will fork: no exit handler removes it."""
    return tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=_parent_of_folders())


def _parent_of_folders() -> str | None:
    return scratch() or os.environ.get(variables.SCRATCH)


def lasting_folder() -> Path:
    """For what the next trainer of this task can use again."""
    return Path(folder, _LASTING) if (folder := scratch()) else Path(_own_folder().name)


_own_folder = functools.cache(temporary_folder)


def has_ever_stepped() -> bool:
    """Whether any trainer of this task has."""
    return bool(scratch()) and (lasting_folder() / _STEPPED).exists()


def crashes() -> int | None:
    return as_step(os.environ.get(variables.CRASHES)) or None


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


@contextmanager
def hearing_of_lost_peers(then: Callable[[], None]) -> Iterator[None]:
    """For a block with steps to save. Elsewhere a trainer that has lost a peer is killed."""
    if not (folder := scratch()):
        yield
        return
    # Open for writing too, so that it can be woken.
    pipe = os.open(Path(folder, _LOST_PEER), os.O_RDWR | os.O_NONBLOCK)
    done = threading.Event()

    def listen() -> None:
        watch = select.poll()
        watch.register(pipe, select.POLLIN)
        if watch.poll() and not done.is_set():
            then()

    listener = threading.Thread(target=listen, name="qnd-supervisor-link", daemon=True)
    listener.start()
    try:
        yield
    finally:
        done.set()
        with suppress(OSError):
            os.write(pipe, b".")
        listener.join()
        os.close(pipe)
