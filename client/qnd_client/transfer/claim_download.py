"""Brings a snapshot's files from the helper pod, a tar stream for each batch."""

import io
import os
import shlex
import shutil
import tarfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from qnd_api.errors import Error
from qnd_client.transfer.batching import CHUNK_BYTES, batches, reconnecting
from qnd_client.transfer.destination import Destination
from qnd_client.transfer.helper_pods import HelperPod
from qnd_client.transfer.snapshot import FileStat, FolderSnapshot, look_again

# For a file that is cut short while it is read.
_TRIES = 3
# They only grow, and TensorBoard reads one that ends anywhere.
_EVENTS = ".tfevents."
# GNU tar would read backslashes in names as escapes, and fail for a file that grows.
_PACK = """export LC_ALL=C TAR_OPTIONS=--no-unquote
! {{ tar -chf - -C / {names} 2>&1 >&3 | grep -v 'changed as we read it' >&2; }} 3>&1; exit
"""


@dataclass
class DownloadSummary:
    files: int = 0
    size: int = 0
    removed: list[str] = field(default_factory=list)
    changing: list[str] = field(default_factory=list)


class Fetcher:
    def __init__(
        self, helper: HelperPod, target: Destination, report: Callable[[int], None]
    ) -> None:
        self._helper, self._target, self._report = helper, target, report
        self._fetched = DownloadSummary()

    def fetch(self, snapshot: FolderSnapshot) -> DownloadSummary:
        for name in snapshot.folders:
            self._target.make_folder(name)
        for batch in batches(snapshot.files, lambda file: file.size):
            self._fetch_batch({snapshot.files[file]: file for file in batch})
        return self._fetched

    def _fetch_batch(self, wanted: dict[str, FileStat]) -> None:
        tries = 0
        while wanted:
            parts: dict[str, Path] = {}
            try:
                failure = reconnecting(self._receive, list(wanted), parts)
                now = reconnecting(self._look_again, list(wanted))
                if failure is None:
                    self._place(wanted, parts, now)
                    return
            finally:
                _discard(parts)
            gone = [path for path in wanted if path not in now]
            # One that was held must not be left out: it may be half of the only checkpoint.
            tries += not gone or any(path.startswith("/proc/") for path in gone)
            if tries == _TRIES:
                raise Error(f"not all files could be read: {failure}")
            self._fetched.removed += [
                wanted.pop(path).name for path in gone if not path.startswith("/proc/")
            ]

    def _receive(self, paths: list[str], parts: dict[str, Path]) -> str | None:
        """Fills `parts`. If they are not all there and whole, returns why."""
        _discard(parts)
        with self._helper.start("sh") as packer:
            packer.send(os.fsencode(_PACK.format(names=shlex.join(p[1:] for p in paths))))
            stream = io.BufferedReader(packer, CHUNK_BYTES)
            try:
                self._unpack(stream, parts)
            except tarfile.TarError as error:
                return packer.failure() or str(error)
            lacking = [path for path in paths if path not in parts]
            return packer.failure() or (f"{lacking[0]} did not come" if lacking else None)

    def _unpack(self, stream: IO[bytes], parts: dict[str, Path]) -> None:
        size = self._fetched.size
        with tarfile.open(fileobj=stream, mode="r|", bufsize=CHUNK_BYTES) as archive:
            for entry in archive:
                if entry.islnk() and (first := parts.get(f"/{entry.linkname}")):
                    part = parts[f"/{entry.name}"] = self._target.new_part()
                    shutil.copyfile(first, part)
                elif entry.isfile() and (source := archive.extractfile(entry)):
                    part = parts[f"/{entry.name}"] = self._target.new_part()
                    with part.open("wb") as file:
                        while chunk := source.read(CHUNK_BYTES):
                            self._report(size := size + file.write(chunk))

    def _look_again(self, paths: list[str]) -> dict[str, FileStat]:
        with self._helper.start("sh") as shell:
            return look_again(shell, paths)

    def _place(
        self, wanted: dict[str, FileStat], parts: dict[str, Path], now: dict[str, FileStat]
    ) -> None:
        for path, file in wanted.items():
            size, later = parts[path].stat().st_size, now.get(path, file)
            if self._target.place(parts[path], file.name):
                self._fetched.files += 1
                self._fetched.size += size
            is_same = (later.size, later.modified) == (file.size, file.modified)
            if not is_same and _EVENTS not in file.name:
                self._fetched.changing.append(file.name)


def _discard(parts: dict[str, Path]) -> None:
    while parts:
        parts.popitem()[1].unlink(missing_ok=True)
