"""`qnd push`: a folder's files, as a tar stream, into a claim."""

import math
import os
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from qnd_api.model import Json
from qnd_api.resources import CLAIMS
from qnd_cli import display
from qnd_cli.cluster.api import Api
from qnd_cli.cluster.channels import Exec
from qnd_cli.cluster.helper import MOUNT_PATH, helper_pod
from qnd_cli.errors import UserError

_CHUNK_BYTES = 256 * 1024
_END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)


@dataclass(frozen=True, kw_only=True)
class NewClaim:
    size: str | None
    storage_class: str | None
    is_shared: bool


def push(
    api: Api, folder: Path, claim_name: str, new_claim: NewClaim, *, image: str | None
) -> None:
    try:
        entries = {path: _entry(path, folder) for path in _files(folder)}
    except OSError as error:
        raise UserError(f"cannot read {error.filename}: {error.strerror}") from None
    if not entries:
        raise UserError(f"{folder} holds no files")
    size = sum(entry.size for entry in entries.values())
    length = sum(len(e.tobuf()) + e.size + len(_padding(e)) for e in entries.values()) + len(
        _END_OF_ARCHIVE
    )
    claim = api.get(CLAIMS, claim_name)
    if claim is None:
        claim = _make_claim(api, claim_name, new_claim, size)
    elif new_claim.size or new_claim.storage_class or new_claim.is_shared:
        display.warn(f"claim {claim_name} exists, so it keeps its size, class and access mode")

    with (
        helper_pod(api, claim, read_only=False, image=image) as pod,
        display.progress_bar(of_bytes=True) as bar,
    ):
        row = bar.add_task(claim_name, total=length)
        # This protocol cannot close standard input, so `head` ends the stream.
        script = f"head -c {length} | tar -xomf - -C {MOUNT_PATH} && sync"
        unpacker = Exec(api, pod, script, takes_input=True)
        for chunk in _stream(entries):
            if not unpacker.send(chunk):
                break
            bar.advance(row, len(chunk))
        if failure := unpacker.failure():
            raise UserError(f"cannot write to claim {claim_name}: {failure}")
    click.echo(f"pushed {len(entries)} files, {display.describe_size(size)}, to claim {claim_name}")


def _files(folder: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=fail):
        for path in sorted(Path(parent, name) for name in [*folders, *files]):
            if path.is_file():
                yield path
            elif path.is_symlink() or not path.is_dir():
                display.warn(f"skipping {path}, which is no file and no plain folder")


def _entry(path: Path, folder: Path) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(path.relative_to(folder).as_posix())
    entry.size = path.stat().st_size
    return entry


def _padding(entry: tarfile.TarInfo) -> bytes:
    return bytes(-entry.size % tarfile.BLOCKSIZE)


def _stream(entries: dict[Path, tarfile.TarInfo]) -> Iterator[bytes]:
    for path, entry in entries.items():
        yield entry.tobuf()
        left = entry.size
        try:
            with path.open("rb") as file:
                while left and (chunk := file.read(min(left, _CHUNK_BYTES))):
                    left -= len(chunk)
                    yield chunk
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}") from None
        if left:
            raise UserError(f"{path} changed while it was being read: push again")
        yield _padding(entry)
    yield _END_OF_ARCHIVE


def _make_claim(api: Api, name: str, new: NewClaim, data_bytes: int) -> Json:
    size = new.size or f"{max(1, math.ceil(2 * data_bytes / 2**30))}Gi"
    spec = {
        "accessModes": ["ReadWriteMany" if new.is_shared else "ReadWriteOnce"],
        "storageClassName": new.storage_class,
        "resources": {"requests": {"storage": size}},
    }
    claim = api.create(CLAIMS, {"metadata": {"name": name}, "spec": spec})
    click.echo(f"made claim {name} of {size}", err=True)
    return claim
