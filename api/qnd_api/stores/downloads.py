"""Copies from a store to a disk, for what can read only a disk."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from qnd_api import stores
from qnd_api.stores import commits, globs
from qnd_api.stores.client import PIECE_BYTES, Client, Object, in_parallel
from qnd_api.stores.errors import GoneError


def fetch_data(client: Client, url: str, folder: Path) -> int:
    """A folder, one object or a glob's matches. Returns how many files there are."""
    marks: list[str] = []
    if matches := globs.find(client, url):
        is_one = matches[0].url == stores.join(url)
        base = os.path.dirname(matches[0].url) if is_one else globs.fixed_folder(url)
        files = commits.files_among(client, base, matches)
    else:
        objects, marks = client.contents(url)
        files = commits.files_among(client, url, objects)
    if not files:
        raise client.error(
            f"{url} holds no files: check the URL, or fill it with `qnd push`", False
        )
    in_parallel(lambda name: _fetch(client, files[name], folder / name), list(files))
    for mark in marks:
        with suppress(FileExistsError, NotADirectoryError):  # A file has the same name.
            (folder / stores.relative(mark, url)).mkdir(parents=True, exist_ok=True)
    return len(files)


def fetch_code(client: Client, url: str, sha256: str, path: Path) -> None:
    if (found := client.find(url)) is None:
        raise client.error(f"the job's code is not at {url}: submit it again", False)
    _fetch(client, [found], path)
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
            path.unlink()
            raise client.error(f"{url} is not the code that was submitted: submit it again", False)


def _fetch(client: Client, parts: Sequence[Object], path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        client.download(parts, path)
    except GoneError as error:
        raise client.error(f"{error} changed while it was read: run again", True) from None
    except OSError as error:
        advice = "make room, or read the data with the file flags, which stream it"
        raise client.error(f"cannot write {path} ({error.strerror}): {advice}", False) from None


def follow_events(client: Client, url: str, folder: Path) -> None:
    """Append what is new, since TensorBoard keeps its place in each file that it has open."""
    for each in client.walk(url):
        if "tfevents" in os.path.basename(each.url):
            path = folder / stores.relative(each.url, url)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file, suppress(GoneError):
                while (size := file.tell()) < each.size:
                    known = size % PIECE_BYTES
                    file.write(client.read_piece(each, size - known)[known:])
