"""Keeps a leader that was given up for lost from writing to its successor's output in a store.

A leader puts its name in the output's lease. Before each write it notes the object's version, then
checks the lease, and writes only over that version. So a request that is held up for any length of
time still cannot undo what a successor has written.
"""

import json
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from qnd.process.errors import StorageError
from qnd.storage.remote import client
from qnd_api import stores, variables
from qnd_api.stores import commits
from qnd_api.stores.client import NO_VERSION

LEASE = ".qnd-lock"
# Large files go here first. A successor empties it, which fails any copy that comes late.
STAGE = ".qnd-stage"
_MAX_TRIES = 20
_JOBS_REMEMBERED = 20

# This process's name in the lease of each output that it leads.
_names: dict[str, str] = {}


@contextmanager
def leading(folder: str) -> Iterator[None]:
    folder, name = stores.join(folder), uuid.uuid4().hex
    url = stores.join(folder, LEASE)
    job, *rank = variables.standing(os.environ)

    def taken(before: bytes | None) -> bytes:
        lease: Any = commits.decode(client(), url, before) if before else {"job": job, "ranks": {}}
        last = lease["ranks"].pop(job, [-1])
        # A lost pod's supervisor may start its trainer again after the successor's.
        if job and (rank < last or (rank == last and lease["job"] != job)):
            raise _superseded(folder)
        ranks = dict([*lease["ranks"].items(), (job, rank)][-_JOBS_REMEMBERED:])
        record = {"format": commits.FORMAT, "leader": name, "job": job, "ranks": ranks}
        return json.dumps(record).encode()

    content = update(url, taken)
    _names[folder] = name
    try:
        # The true condition comes first: it finds the form in which this store takes one.
        write(url, content)
        if any(client().write_over(url, content, false) for false in (None, NO_VERSION)):
            raise _unfit(url, "ignores conditional writes")
        left = client().walk(stores.join(folder, STAGE))
        check(url)
        client().delete(each.url for each in left)
        yield
    finally:
        del _names[folder]


def output_of(url: str) -> str | None:
    """The one that this process leads, if the URL is in it."""
    return next((f for f in list(_names) if stores.join(url).startswith(f"{f}/")), None)


def name_in(folder: str) -> str | None:
    """For a child process to `share`."""
    return _names.get(stores.join(folder))


def share(folder: str, name: str | None) -> None:
    if name:
        _names[stores.join(folder)] = name


def name_for(url: str) -> str | None:
    return _names.get(output_of(url) or "")


def check(url: str) -> None:
    if folder := output_of(url):
        lease = stores.join(folder, LEASE)
        found = client().read(lease)
        if not found:
            raise StorageError(f"{folder} was emptied while the job ran: run it again")
        if commits.decode(client(), lease, found[0])["leader"] != _names[folder]:
            raise _superseded(folder)


def write(url: str, content: bytes) -> None:
    def look() -> tuple[bytes, str | None]:
        found = client().find(url)
        return content, found.version if found else None

    if output_of(url):
        _write_conditionally(url, look)
    else:
        client().write(url, content)


def update(url: str, change: Callable[[bytes | None], bytes]) -> bytes:
    """`change` may be given its own result, if the answer to a write was lost."""

    def look() -> tuple[bytes, str | None]:
        before, version = client().read(url) or (None, None)
        return change(before), version

    return _write_conditionally(url, look)


def _write_conditionally(url: str, look: Callable[[], tuple[bytes, str | None]]) -> bytes:
    versions = set()
    for _ in range(_MAX_TRIES):
        content, version = look()
        versions.add(version)
        check(url)
        if client().write_over(url, content, version):
            return content
    if len(versions) == 1:
        raise _unfit(url, "refuses a conditional write whose condition holds")
    raise StorageError(f"cannot write {url}, which keeps changing: give each job its own output")


def _unfit(url: str, fault: str) -> StorageError:
    return StorageError(
        f"the store of {stores.root_of(url)} {fault}, so two leaders could spoil each other's "
        "work: upgrade it, or keep the output on a volume"
    )


def _superseded(folder: str) -> StorageError:
    return StorageError(
        f"another leader has taken {folder} over, so this one writes nothing more: "
        "if that is another job's, give each its own output"
    )
