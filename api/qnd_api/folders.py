"""Small files in an output, whether that is on a disk or in a store."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from qnd_api import stores

if TYPE_CHECKING:
    from qnd_api.stores.client import Client


class ReadableFolder(Protocol):
    """Names are relative to the output, with slashes."""

    def sizes(self, folder: str) -> dict[str, int]:
        """Of all files under this one."""

    def read(self, name: str, start: int = 0) -> bytes | None:
        """None if there is no such file."""


class DiskFolder:
    def __init__(self, root: str | Path) -> None:
        self._root = Path(root)

    def sizes(self, folder: str) -> dict[str, int]:
        found = {}
        for parent, _, names in os.walk(self._root / folder):
            for path in (Path(parent, name) for name in names):
                with suppress(FileNotFoundError):
                    found[path.relative_to(self._root).as_posix()] = path.stat().st_size
        return found

    def read(self, name: str, start: int = 0) -> bytes | None:
        with suppress(FileNotFoundError), (self._root / name).open("rb") as file:
            file.seek(start)
            return file.read()
        return None

    def grow(self, name: str, content: bytearray) -> None:
        """The file holds the start of `content`, if anything."""
        (path := self._root / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(content[file.tell() :])

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self._root / name).unlink(missing_ok=True)


class StoreFolder:
    def __init__(self, client: "Client", url: str) -> None:
        self._client, self._url = client, url

    def sizes(self, folder: str) -> dict[str, int]:
        found = self._client.walk(stores.join(self._url, folder))
        return {stores.relative(each.url, self._url): each.size for each in found}

    def read(self, name: str, start: int = 0) -> bytes | None:
        found = self._client.read(stores.join(self._url, name))
        return found[0][start:] if found else None

    def grow(self, name: str, content: bytearray) -> None:
        self._client.write(stores.join(self._url, name), bytes(content))

    def remove(self, names: Iterable[str]) -> None:
        self._client.delete(stores.join(self._url, name) for name in names)
