"""The modules, settings and data that the script has read, so that a change in them is noticed."""

import os
import stat
import sys
import zlib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from qnd.fit.workdir import places
from qnd.fit.workdir.overlay import is_within

# These bound the cost. Of a file that is past the bytes, only evenly spaced pieces count.
MAX_FILES, _WHOLE_BYTES = 1000, 256 << 20
_PIECES, _PIECE_BYTES = 4, 16 << 10
_WHOLE, _SAMPLED = "whole-", "sampled-"


class Digests:
    """Of files' contents. The first to be asked for are read whole."""

    def __init__(self) -> None:
        self._room = _WHOLE_BYTES

    def of(self, path: str) -> str | None:
        with suppress(OSError):
            is_whole = (size := os.path.getsize(path)) <= self._room
            self._room -= size * is_whole
            return _digest(path, is_whole=is_whole)
        return None


class FilesRead:
    """Names those of the working directory by a relative path, since a copy may lie elsewhere."""

    def __init__(self, root: str, output_dir: str) -> None:
        self._root, self._output, self._digests = root, output_dir, Digests()
        self._read: dict[str, str | None] = {}
        self._written: set[str] = set()
        self._modules = 0

    def note(self, path: str, is_written: bool) -> None:
        if not is_written and len(self._read) >= MAX_FILES:
            return
        path = os.path.abspath(path)
        is_own = is_within(path, self._root)
        if "__pycache__" in path or is_within(path, self._output):
            return
        if is_own or not places.is_of_the_system(path):
            name = os.path.relpath(path, self._root) if is_own else path
            if is_written:
                self._written.add(name)
            else:
                self._read.setdefault(name)

    def record(self, written_before: Collection[str]) -> tuple[dict[str, str], list[str]]:
        """What it has only read, with digests, and what it has ever written outside its folder."""
        read, written = dict[str, str](), {*self._written, *written_before}
        for name in dict.fromkeys([*self._new_modules(), *self._read]):
            if name not in written:
                path = os.path.join(self._root, name)
                digest = self._read[name] = self._read.get(name) or self._digests.of(path)
                read |= {name: digest} if digest else {}
        return read, sorted(x for x in written if os.path.isabs(x) and os.path.isfile(x))[
            :MAX_FILES
        ]

    def _new_modules(self) -> Iterable[str]:
        """One with a cached `.pyc` is never opened."""
        if self._modules == len(sys.modules):
            return ()
        self._modules = len(sys.modules)
        paths = (getattr(each, "__dict__", {}).get("__file__") for each in [*sys.modules.values()])
        own = (each for each in paths if isinstance(each, str) and is_within(each, self._root))
        return [os.path.relpath(each, self._root) for each in own]


def changed(read: Mapping[str, str]) -> list[str]:
    """In the working directory itself. One that is missing may be made or fetched by the script."""
    names = []
    for name, digest in read.items():
        with suppress(OSError):
            names += [name] * (_digest(name, is_whole=digest.startswith(_WHOLE)) != digest)
    return names


def _digest(path: str, *, is_whole: bool) -> str:
    if not stat.S_ISREG((status := os.stat(path)).st_mode):
        raise OSError
    checksum, size = 0, status.st_size
    with open(path, "rb") as file:
        step = _PIECE_BYTES if is_whole else max(_PIECE_BYTES, size // _PIECES)
        for start in range(0, size, step):
            file.seek(start)
            checksum = zlib.crc32(file.read(_PIECE_BYTES), checksum)
    return f"{_WHOLE if is_whole else _SAMPLED}{size}-{checksum:x}"
