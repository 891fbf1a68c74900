"""Saves a checkpoint so that it is whole or absent: writes it aside, and then commits it."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from qnd.contracts.engine import Snapshot
from qnd.process import supervisor_link
from qnd.process.errors import NanError, StorageError
from qnd.storage import background, bucket, checkpoint_cache, files
from qnd.storage.checkpoints import Checkpoints
from qnd_api import stores


def save(into: Checkpoints, step: int, snapshot: Snapshot, *, may_go_on: bool = False) -> None:
    """A commit to a store is left to the `background`. If `may_go_on`, the write is too."""
    if not stores.is_url(into.folder):
        background.later(into.folder, lambda: _to_disk(into, step, snapshot), is_slow=may_go_on)
    elif may_go_on:
        background.later(into.folder, lambda: _for_store(into, step, snapshot)())
    else:
        background.later(into.folder, _for_store(into, step, snapshot))


def _to_disk(into: Checkpoints, step: int, snapshot: Snapshot) -> None:
    name = os.path.basename(into.path(step))
    staged = files.UNFINISHED + name
    try:
        with files.writing(into.path(step)):
            snapshot.write(os.path.join(into.folder, staged))
            _refuse_nan(snapshot, step)
            # Nothing of an earlier checkpoint of this step may pass for a part of this one.
            into.remove(step)
            if snapshot.position:
                into.note_position(step, snapshot.position)
            index = f"{staged}.index"
            parts = [n for n in files.names(into.folder) if n.startswith(f"{staged}.")]
            for part in [*(part for part in parts if part != index), index]:
                files.rename(os.path.join(into.folder, part), part.removeprefix(files.UNFINISHED))
    except BaseException:
        with suppress(StorageError):
            into.sweep()
        raise


def _for_store(into: Checkpoints, step: int, snapshot: Snapshot) -> Callable[[], None]:
    """Writes a copy here, and gives what commits it to the store."""
    copy, checkpoint = supervisor_link.temporary_folder(), into.path(step)
    with files.writing(copy.name):
        snapshot.write(os.path.join(copy.name, os.path.basename(checkpoint)))
    _refuse_nan(snapshot, step)
    position = snapshot.position  # Its values need not stay in memory during the upload.

    def is_own(name: str) -> bool:
        return checkpoint_cache.is_file_of(checkpoint, name)

    def commit() -> None:
        # An earlier checkpoint of this step stays until the commit replaces it.
        into.note_position(step, position)
        written = {path.name: path for path in Path(copy.name).iterdir() if is_own(path.name)}
        checkpoint_cache.keep(bucket.commit(into.folder, written, replaces=is_own), copy)

    return commit


def _refuse_nan(snapshot: Snapshot, step: int) -> None:
    # After the write, since workers may step during it. A NaN stays, so it shows if it got in.
    if poisoned := snapshot.nan_variable():
        raise NanError(poisoned, step)
