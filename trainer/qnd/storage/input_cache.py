"""The input files that a task has fetched from a store: at most so many bytes, some ahead of need.

They lie where a trainer that restarts in place finds them again.
"""

import functools
import os
import queue
import shutil
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from qnd.process import supervisor_link
from qnd.process.errors import DiskFullError, QndError, StorageError, UsageError
from qnd.storage.remote import client
from qnd_api import stores, variables
from qnd_api.quantities import parse_quantity
from qnd_api.stores.client import Object, in_parallel
from qnd_api.stores.errors import GoneError

# In a path of any task's cache, the scheme, the bucket and the key follow this.
_INFIX = "/qnd-stores/"
_DEFAULT_BYTES = 10 << 30
_FETCHERS = 4
# A reader opens its file as soon as it has the path. After that the name may go.
_OPENING_SECONDS = 1.0


def url_of(name: str) -> str | None:
    """Of a URL, or of a path that a cache has given."""
    if stores.is_url(name):
        return name
    _, infix, rest = name.partition(_INFIX)
    return rest.replace("/", "://", 1) if infix else None


@dataclass
class _CachedFile:
    size: int
    is_whole: bool = False
    # Fetched ahead of need, and not read yet.
    is_awaited: bool = False
    holds: int = 0
    used_at: float = -_OPENING_SECONDS


class InputCache:
    def __init__(self, folder: Path, limit: int) -> None:
        self.limit = limit
        self._root, self._parts = Path(f"{folder}{_INFIX}"), folder / "parts"
        shutil.rmtree(self._parts, ignore_errors=True)
        self._parts.mkdir(parents=True)
        self._listed: dict[str, Object] = {}
        # The least recently used comes first.
        self._files: dict[str, _CachedFile] = {}
        for path in filter(Path.is_file, self._root.rglob("*")):
            url = path.relative_to(self._root).as_posix().replace("/", "://", 1)
            self._files[url] = _CachedFile(path.stat().st_size, is_whole=True)
        self._bytes = sum(file.size for file in self._files.values())
        self._changed = threading.Condition()
        self._wanted: queue.SimpleQueue[str] = queue.SimpleQueue()
        for _ in range(_FETCHERS):
            threading.Thread(target=self._fetch_wanted, name="qnd-fetch", daemon=True).start()

    def note(self, objects: Iterable[Object]) -> None:
        """The versions that the job reads, from its start to its end."""
        self._listed.update((each.url, each) for each in objects)

    def size_of(self, url: str) -> int:
        return self._object(url).size

    def want(self, url: str) -> None:
        """Fetch it soon, if that takes no room from a file that is still to be read."""
        if url not in self._files:
            self._wanted.put(url)

    def path_of(self, url: str, *, holds: bool = False) -> str:
        """To be opened at once, unless it is held."""
        self._fetch(self._object(url), is_needed=True, holds=holds)
        return str(self._path(url))

    def release(self, url: str) -> None:
        with self._changed:
            self._files[url].holds -= 1

    def hold_all(self, urls: Sequence[str]) -> list[str] | None:
        """Their paths, which stay. None if they do not fit beside those that are held."""
        with self._changed:
            held = {url for url, file in self._files.items() if file.holds}
        if sum(map(self.size_of, {*held, *urls})) > self.limit:
            return None
        in_parallel(lambda url: self.path_of(url, holds=True), urls)
        return [str(self._path(url)) for url in urls]

    def _fetch_wanted(self) -> None:
        while url := self._wanted.get():
            with suppress(QndError):  # Whoever needs the file will meet it again.
                self._fetch(self._object(url), is_needed=False, holds=False)

    def _fetch(self, source: Object, *, is_needed: bool, holds: bool) -> None:
        url = source.url
        with self._changed:
            while True:
                file = self._files.get(url)
                if file and file.is_whole and not self._is_current(source):
                    self._drop(url)
                elif file and file.is_whole and is_needed:
                    return self._use(url, holds)
                elif not file and self._make_room(source.size, is_needed):
                    break
                elif is_needed:
                    self._changed.wait(_OPENING_SECONDS / 10)
                else:
                    return None
            file = self._files[url] = _CachedFile(source.size, is_awaited=True)
            self._bytes += source.size
        try:
            self._download(source)
            file.is_whole = True
        finally:
            with self._changed:
                if not file.is_whole:
                    self._drop(url)
                elif is_needed and self._files.get(url) is file:
                    self._use(url, holds)
                    is_needed = False
                self._changed.notify_all()
        return self._fetch(source, is_needed=True, holds=holds) if is_needed else None

    def _use(self, url: str, holds: bool) -> None:
        file = self._files[url] = self._files.pop(url)
        file.used_at, file.is_awaited, file.holds = time.monotonic(), False, file.holds + holds

    def _make_room(self, size: int, is_needed: bool) -> bool:
        """A needed file may exceed the limit, if only held ones are in its way."""
        while self._bytes + size > self.limit:
            opened_by = time.monotonic() - _OPENING_SECONDS
            loose = (pair for pair in self._files.items() if not pair[1].holds)
            read = next((pair for pair in loose if not pair[1].is_awaited), None)
            if read and read[1].used_at <= opened_by:
                self._drop(read[0])
            elif read or not is_needed:
                return False
            elif not (awaited := [url for url, file in self._files.items() if not file.holds]):
                break
            elif self._files[awaited[-1]].is_whole:
                self._drop(awaited[-1])
            else:
                return False
        return True

    def _drop(self, url: str) -> None:
        self._bytes -= self._files.pop(url).size
        with suppress(OSError):
            self._path(url).unlink()

    def _download(self, source: Object) -> None:
        path, part = self._path(source.url), self._parts / str(threading.get_ident())
        try:
            client().download([source], part)
            os.utime(part, (source.modified, source.modified))
            path.parent.mkdir(parents=True, exist_ok=True)
            part.replace(path)
        except GoneError:
            raise _changed(source.url) from None
        except OSError as error:
            raise DiskFullError(
                f"cannot keep {source.url} in {self._root} ({error.strerror}): "
                f"free some space, or lower {variables.CACHE_SIZE}"
            ) from None
        finally:
            part.unlink(missing_ok=True)

    def _is_current(self, source: Object) -> bool:
        with suppress(FileNotFoundError):
            found = self._path(source.url).stat()
            return found.st_size == source.size and abs(found.st_mtime - source.modified) < 1
        return False

    def _object(self, url: str) -> Object:
        if url not in self._listed:
            if (found := client().find(url)) is None:
                raise _changed(url)
            self._listed[url] = found
        return self._listed[url]

    def _path(self, url: str) -> Path:
        return self._root / stores.join(url).replace("://", "/", 1)


def _changed(url: str) -> StorageError:
    return StorageError(f"{url} was changed or removed while the job ran: run it again")


_making = threading.Lock()


def shared() -> InputCache:
    with _making:
        return _make()


@functools.cache
def _make() -> InputCache:
    folder = supervisor_link.lasting_folder() / "input"
    folder.mkdir(exist_ok=True)
    if not (text := os.environ.get(variables.CACHE_SIZE, "").strip()):
        return InputCache(folder, min(_DEFAULT_BYTES, shutil.disk_usage(folder).free // 2))
    try:
        return InputCache(folder, int(parse_quantity(text)))
    except ValueError:
        raise UsageError(f"{variables.CACHE_SIZE}={text} is not a size, such as 10Gi") from None
