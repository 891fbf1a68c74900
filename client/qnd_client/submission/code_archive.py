"""Packs a script's folder into an archive, for a ConfigMap or a store."""

import gzip
import hashlib
import io
import os
import re
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from qnd_api import notebooks
from qnd_api.errors import Error
from qnd_client import console
from qnd_client.submission import ignore_rules

# A ConfigMap holds 1 MiB.
MAX_ARCHIVE_BYTES = 1_000_000
# Beyond these there is no point in trying.
MAX_RAW_BYTES = 20_000_000
MAX_FILES = 10_000
MAX_STORED_BYTES, MAX_STORED_FILES = 500_000_000, 100_000
_PIECE_BYTES = 1 << 20
_LARGEST_SHOWN = 5

_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY( BLOCK)?-----(\\n|\s)+[\w+/:]")


@contextmanager
def pack(folder: Path, *, always: Sequence[Path], to_store: bool = False) -> Iterator[Path]:
    folder = folder.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        archive = Path(scratch, "code.tar.gz")
        try:
            sizes = _sizes(folder, always, to_store, console.warn)
            # The best packing matters only if it may save the upload.
            level = 9 if sum(sizes.values()) <= MAX_RAW_BYTES else 1
            with (
                archive.open("wb") as file,
                gzip.GzipFile("", "wb", level, file, mtime=0) as packed,
            ):
                _archive(folder, sizes, packed, needed={folder / path for path in always})
        except OSError as error:
            if error.filename is None:
                raise Error(f"cannot pack the code in {scratch}: {error.strerror}") from None
            raise Error(
                f"cannot read {error.filename}: {error.strerror}; add it to .qndignore"
            ) from None
        if (size := archive.stat().st_size) > MAX_ARCHIVE_BYTES and not to_store:
            raise _too_large(folder, sizes, f"{console.describe_size(size)} when packed", to_store)
        yield archive


def digest(folder: Path, *, always: Sequence[Path], to_store: bool) -> str | None:
    """Of the names and contents of what would be shipped. None if that could not be."""
    folder, whole = folder.resolve(), hashlib.sha256()
    try:
        paths = _sizes(folder, always, to_store, lambda _: None)
        for name in sorted(path.relative_to(folder).as_posix() for path in paths):
            with _open(folder / name) as file:
                content = hashlib.file_digest(file, "sha256").digest()
            whole.update(os.fsencode(name) + b"\0" + content)
    except (Error, OSError):
        return None
    return whole.hexdigest()


def _open(path: Path) -> Any:
    """What is shipped of it."""
    if notebooks.is_notebook(path):
        with suppress(Error):  # One that is damaged matters only if it is the program.
            return io.BytesIO(notebooks.without_outputs(path))
    return path.open("rb")


def _size(path: Path) -> int:
    if not notebooks.is_notebook(path):
        return path.stat().st_size
    with _open(path) as file:
        return int(file.seek(0, os.SEEK_END))


def _sizes(
    folder: Path, always: Sequence[Path], to_store: bool, warn: ignore_rules.Warn
) -> dict[Path, int]:
    most_files = MAX_STORED_FILES if to_store else MAX_FILES
    sizes = {folder / path: _size(folder / path) for path in always}
    for path in ignore_rules.walk(folder, warn):
        sizes[path] = _size(path)
        if len(sizes) > most_files:
            raise _too_large(folder, sizes, f"more than {most_files} files", to_store)
    if (total := sum(sizes.values())) > (MAX_STORED_BYTES if to_store else MAX_RAW_BYTES):
        raise _too_large(folder, sizes, console.describe_size(total), to_store)
    return sizes


def _archive(
    folder: Path, sizes: dict[Path, int], out: gzip.GzipFile, *, needed: set[Path]
) -> None:
    with tarfile.open(fileobj=out, mode="w") as archive:
        for path in sorted(sizes):
            name = path.relative_to(folder).as_posix()
            if _holds_a_key(path):
                if path in needed:
                    raise Error(f"{name} holds a private key: pass it with --env-from-secret")
                console.warn(
                    f"not shipping {name}, which holds a private key; see --env-from-secret"
                )
                continue
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = sizes[path], 0o755 if path.stat().st_mode & 0o100 else 0o644
            # Fixed, for an archive that repeats. Zip files, and so wheels, know no earlier year.
            entry.mtime = 315_619_200
            with _open(path) as file:
                archive.addfile(entry, file)


def _holds_a_key(path: Path) -> bool:
    with _open(path) as file:
        tail = b""
        while piece := file.read(_PIECE_BYTES):
            if _PRIVATE_KEY.search(tail + piece):
                return True
            tail = piece[-1024:]
    return False


def _too_large(folder: Path, sizes: dict[Path, int], amount: str, to_store: bool) -> Error:
    largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:_LARGEST_SHOWN]
    lines = [f"  {console.describe_size(sizes[p]):>9}  {p.relative_to(folder)}" for p in largest]
    limit = f"500 MB in {MAX_STORED_FILES} files" if to_store else "1 MB when packed"
    store = "" if to_store else " With --output s3://BUCKET/FOLDER, code may be 500 MB."
    return Error(
        f"{folder} holds {amount}, and code may be {limit}. The largest files:\n"
        + "\n".join(lines)
        + "\nList them in .gitignore or .qndignore. Upload data with `qnd push`, and put large"
        f" code in an --image.{store}"
    )
