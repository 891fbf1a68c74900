"""The user's files: listing them, reading them as editors save them, and saying why one fails."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from qnd_api.errors import Error
from qnd_client import console


@contextmanager
def accessing(path: Path, verb: str = "read") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # A rename's error names its target second.
        place = error.filename if verb == "read" else error.filename2
        raise Error(f"cannot {verb} {place or path}: {error.strerror}") from None


def decode(content: bytes, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32, with a BOM or without."""
    return content.decode(json.detect_encoding(content), errors)


def read_text(path: Path) -> str:
    try:
        with accessing(path):
            return decode(path.read_bytes())
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 or UTF-16 text: save it as UTF-8") from None


@dataclass(frozen=True)
class LocalFile:
    path: Path
    name: PurePosixPath
    size: int


def files_to_push(folder: Path) -> list[LocalFile]:
    with accessing(folder):
        files = list(files_in(folder))
    if not files:
        raise Error(f"{folder} holds no files")
    return files


def files_in(folder: Path) -> Iterator[LocalFile]:
    def fail(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=fail):
        for path in sorted(Path(parent, name) for name in [*folders, *files]):
            if path.is_file():
                yield LocalFile(path, PurePosixPath(path.relative_to(folder)), path.stat().st_size)
            elif path.is_symlink() or not path.is_dir():
                console.warn(f"skipping {path}, which is no file and no plain folder")
