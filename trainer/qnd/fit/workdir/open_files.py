"""Files that the script holds open for writing, as a callback does with its log."""

import fcntl
import gc
import io
import os
from collections.abc import Iterable
from contextlib import suppress


def flush(paths: Iterable[str]) -> bool:
    """Put on disk what Python has buffered for these files. Returns whether any is held."""
    if not (held := _descriptors(paths)):
        return False
    for file in gc.get_objects():
        if type(file) in (io.TextIOWrapper, io.BufferedWriter):
            with suppress(ValueError, OSError, AttributeError):
                if file.fileno() in held:
                    file.flush()
    return True


def go_to_end(paths: Iterable[str]) -> None:
    """A writer that stayed where it was would overwrite what has been put in its file."""
    for descriptor in _descriptors(paths):
        os.lseek(descriptor, 0, os.SEEK_END)


def _descriptors(paths: Iterable[str]) -> set[int]:
    files, held = set(), set()
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)
            files.add((status.st_dev, status.st_ino))
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            status = os.fstat(descriptor)
            access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            if (status.st_dev, status.st_ino) in files and access != os.O_RDONLY:
                held.add(descriptor)
    return held
