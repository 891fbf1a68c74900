"""The contents of files in a folder, each stored once under its digest and its size."""

import functools
import hashlib
import os
from collections.abc import Collection, Iterable, Iterator
from typing import IO

from qnd.process import watchdog
from qnd.process.errors import StorageError
from qnd.storage import files
from qnd_api.stores.client import PIECE_BYTES


class Blobs:
    def __init__(self, folder: str) -> None:
        self.folder = folder

    @functools.cached_property
    def names(self) -> set[str]:
        return set(files.names(self.folder))

    def look_again(self) -> None:
        vars(self).pop("names", None)

    def store(self, file: IO[bytes]) -> str:
        if (blob := _name_of(pieces_of(file))) in self.names:
            return blob
        file.seek(0)
        path = os.path.join(self.folder, "blob")
        with files.created(
            path, waits=False, final=lambda: os.path.join(self.folder, blob)
        ) as copy:
            # Named anew, since a thread of the script may have written more meanwhile.
            blob = _name_of(_written(pieces_of(file), copy))
        self.names.add(blob)
        return blob

    def read(self, blob: str, name: str) -> Iterator[bytes]:
        """Damage is found before the last piece is given."""
        path, size, digest = os.path.join(self.folder, blob), _size_of(blob), hashlib.sha256()
        for start in range(0, size, PIECE_BYTES):
            piece = files.read_piece(path, start)
            digest.update(piece)
            is_last = start + PIECE_BYTES >= size
            if not piece or (is_last and not blob.startswith(digest.hexdigest())):
                raise StorageError(
                    f"the saved copy of {name} is missing or damaged ({path}): "
                    "put it back, or start again with --fresh"
                )
            yield piece

    def keep_only(self, wanted: Collection[str | None]) -> None:
        for name in self.names.difference(wanted):
            files.remove(os.path.join(self.folder, name))
            self.names.discard(name)


def pieces_of(file: IO[bytes]) -> Iterator[bytes]:
    while piece := file.read(PIECE_BYTES):
        watchdog.beat(f"saving {os.path.basename(file.name)}")
        yield piece


def _written(pieces: Iterable[bytes], file: IO[bytes]) -> Iterator[bytes]:
    for piece in pieces:
        file.write(piece)
        yield piece


def _name_of(pieces: Iterable[bytes]) -> str:
    digest, size = hashlib.sha256(), 0
    for piece in pieces:
        digest.update(piece)
        size += len(piece)
    return f"{digest.hexdigest()}-{size}"


def _size_of(blob: str) -> int:
    return int(blob.rpartition("-")[2])
