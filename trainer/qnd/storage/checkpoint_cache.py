"""Local copies of the checkpoints in a store, since TensorFlow reads only from a disk."""

import os
import re
import threading
from pathlib import Path
from tempfile import TemporaryDirectory

from qnd.process import supervisor_link
from qnd.storage import bucket, files
from qnd.storage.remote import client
from qnd_api.checkpoint_names import SUFFIX
from qnd_api.stores.client import Object
from qnd_api.stores.commits import Files

# One that is being read, and a newer one that has been committed meanwhile.
_KEPT = 2

# By what they are copies of, since a checkpoint's name can be used again. The newest comes last.
_copies: dict[frozenset[Object], TemporaryDirectory[str]] = {}
_lock = threading.Lock()


def is_file_of(checkpoint: str, name: str) -> bool:
    return bool(re.fullmatch(re.escape(os.path.basename(checkpoint)) + SUFFIX, name))


def fetch(checkpoint: str, *, afresh: bool) -> str:
    """Its prefix on this disk. Raises GoneError if a part cannot be found."""
    folder, prefix = os.path.split(checkpoint)
    own = {n: parts for n, parts in bucket.files_in(folder).items() if is_file_of(checkpoint, n)}
    with _lock:
        copy = None if afresh else _copies.pop(_identity(own), None)
    if copy is None:
        copy = supervisor_link.temporary_folder()
        try:
            with files.writing(copy.name):
                for name, parts in own.items():
                    client().download(parts, Path(copy.name, name))
        except BaseException:
            copy.cleanup()
            raise
    keep(own, copy)
    return os.path.join(copy.name, prefix)


def keep(stored: Files, copy: TemporaryDirectory[str]) -> None:
    with _lock:
        if earlier := _copies.pop(_identity(stored), None):
            earlier.cleanup()
        _copies[_identity(stored)] = copy
        for identity in list(_copies)[:-_KEPT]:
            _copies.pop(identity).cleanup()


def _identity(stored: Files) -> frozenset[Object]:
    return frozenset(part for parts in stored.values() for part in parts)
