"""Files and folders in a store, where a checkpoint's files are entries of their folder's record."""

import json
import os
import re
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from qnd.process.errors import StorageError
from qnd.storage import fence
from qnd.storage.remote import client
from qnd_api import checkpoint_names, stores
from qnd_api.stores import commits
from qnd_api.stores.client import PIECE_BYTES, Object, in_parallel
from qnd_api.stores.errors import GoneError

Entries = dict[str, Any]

_MAY_BE_COMMITTED = re.compile(rf"{checkpoint_names.SUFFIX}(\.damaged)?$")
# A conditional write is one request, and is held in memory.
_MAX_AT_ONCE = 64 << 20
_MAX_COPIED = 5 * 10**9


def files_in(folder: str) -> commits.Files:
    return commits.files_among(client(), folder, client().children(folder)[0])


def names(folder: str) -> list[str]:
    objects, folders = client().children(folder)
    found = [*commits.files_among(client(), folder, objects), *folders]
    return [name for name in found if name != commits.PIECES]


def parts_of(url: str) -> list[Object] | None:
    if _MAY_BE_COMMITTED.search(url):
        return files_in(os.path.dirname(url)).get(os.path.basename(url))
    return [found] if (found := client().find(url)) else None


def read(url: str) -> bytes | None:
    found = client().read(url)
    return found[0] if found else None


def read_piece(url: str, start: int) -> bytes:
    found = client().find(url)
    try:
        return bytes(client().read_piece(found, start)) if found and start < found.size else b""
    except GoneError:
        return b""


def download(url: str, path: str) -> None:
    while parts := parts_of(url):
        try:
            return client().download(parts, Path(path))
        except GoneError:
            if parts == parts_of(url):
                break
    raise StorageError(f"{url} is missing: check the URL")


def upload(source: Path, url: str, *, last: str) -> None:
    """A file or a folder. A folder's file called `last` comes after all the others."""
    if not source.is_dir():
        return _upload_file(source, url)
    for path in sorted(filter(Path.is_file, source.rglob("*")), key=lambda p: p == source / last):
        _upload_file(path, stores.join(url, path.relative_to(source).as_posix()))
    return None


def _upload_file(path: Path, url: str) -> None:
    size, output = path.stat().st_size, fence.output_of(url)
    if size <= _MAX_AT_ONCE:
        fence.write(url, path.read_bytes())
    elif output and size <= _MAX_COPIED:
        staged = stores.join(output, fence.STAGE, uuid.uuid4().hex)
        client().upload(path, staged)
        fence.check(url)
        try:
            client().copy(staged, url)
        except StorageError:
            fence.check(url)
            raise
        client().delete([staged])
    else:
        fence.check(url)
        client().upload(path, url)


def remove(url: str) -> None:
    folder, name = os.path.split(url)
    if _is_committed(url):
        change(folder, lambda entries: entries.pop(name, None))
    objects, marks = client().contents(url)
    found = [each.url for each in (client().find(url), *objects) if each] + marks
    if found:
        fence.check(url)
        client().delete(dict.fromkeys(found))


def rename(url: str, name: str) -> None:
    folder, old = os.path.split(url)

    def move(entries: Entries) -> None:
        if old in entries:
            entries[name] = entries.pop(old)

    if _is_committed(url):
        change(folder, move)
    else:
        fence.check(url)
        client().copy(url, stores.join(folder, name))
        client().delete([url])


def _is_committed(url: str) -> bool:
    parts = parts_of(url) if _MAY_BE_COMMITTED.search(url) else None
    return bool(parts and parts[0].url != stores.join(url))


def commit(
    folder: str, paths: Mapping[str, Path], replaces: Callable[[str], object]
) -> commits.Files:
    """All of these appear under their names at once, and those that it `replaces` go."""
    fence.check(stores.join(folder, commits.RECORD))
    new = {
        name: {"id": uuid.uuid4().hex, "size": path.stat().st_size, "time": time.time()}
        for name, path in paths.items()
    }
    files = {name: commits.pieces_of(folder, entry) for name, entry in new.items()}

    def send(piece: tuple[str, int]) -> None:
        name, number = piece
        with paths[name].open("rb") as file:
            file.seek(number * PIECE_BYTES)
            client().write(files[name][number].url, file.read(PIECE_BYTES))

    def enter(entries: Entries) -> None:
        for name in list(filter(replaces, entries)):
            del entries[name]
        entries.update(new)

    in_parallel(send, [(name, n) for name, pieces in files.items() for n in range(len(pieces))])
    change(folder, enter)
    return files


def change(folder: str, edit: Callable[[Entries], object] = lambda _: None) -> None:
    """Edit the record, which fails any write of it that is under way, and drop unlisted pieces."""
    url = stores.join(folder, commits.RECORD)

    def edited(before: bytes | None) -> bytes:
        if pieces and not before:
            raise StorageError(
                f"{url} is missing, so the checkpoints there cannot be found: "
                "restore it, or empty the folder to start from step 0"
            )
        entries = commits.decode(client(), url, before)["files"] if before else {}
        edit(entries)
        record = {"format": commits.FORMAT, "leader": fence.name_for(url), "files": entries}
        return json.dumps(record).encode()

    # Listed before the write, so that none of them can be a successor's.
    pieces = client().walk(stores.join(folder, commits.PIECES))
    kept = {entry["id"] for entry in json.loads(fence.update(url, edited))["files"].values()}
    client().delete(p.url for p in pieces if os.path.basename(p.url).partition("-")[0] not in kept)
