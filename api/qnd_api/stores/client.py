"""Objects and folders in any cloud's store."""

import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar

from obstore import exceptions

from qnd_api import stores, variables
from qnd_api.stores.clouds.base import Bucket
from qnd_api.stores.connections import REFUSALS, Connections
from qnd_api.stores.errors import GoneError, status_in

T = TypeVar("T")

PIECE_BYTES = 8 << 20
THREADS = 8
# No object has this one.
NO_VERSION = '"0" 1'
_MAX_PARTS = 9000
_CHUNK_BYTES = 256 << 10
_COPY_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Object:
    url: str
    size: int
    modified: float = 0
    # The ETag, and after a space any number that the store has given to this version.
    # None for an object that is never written twice.
    version: str | None = None


def in_parallel(work: Callable[[T], object], items: Sequence[T], threads: int = 0) -> None:
    if len(items) == 1:
        work(items[0])
    elif items:
        # Unlike an executor's, its threads do not hold up a process that wants to end.
        with ThreadPool(min(threads or THREADS, len(items))) as pool:
            for _ in pool.imap_unordered(work, items):
                pass


def is_known_to_job(environment: Mapping[str, str]) -> bool:
    """Whether a task should wait for a silent store. A job's first leader finds a wrong address."""
    _, *rank = variables.standing(environment)
    return environment.get(variables.IS_LEADER) == "0" or rank > [1, 0]


@dataclass(kw_only=True)
class Client(Connections):
    _transfers: set[object] = field(default_factory=set, init=False, repr=False)
    # Ceph refuses an ETag in the quotes that it has come in.
    _buckets_without_quotes: set[str] = field(default_factory=set, init=False, repr=False)

    def find(self, url: str) -> Object | None:
        """None for a folder too."""
        found = self._head(url)
        if found and not found.size and self._call("list", url, _first_under):
            return None
        return found

    def _head(self, url: str) -> Object | None:
        found = self._unless_missing(
            "read", url, lambda store, key: key and store.head(key), may_be_a_folder=True
        )
        return _object(url, found) if found else None

    def read(self, url: str) -> tuple[bytes, str | None] | None:
        """The content and its version."""

        def request(store: Bucket, key: str) -> tuple[bytes, str | None]:
            result = store.get(key)
            version = _version(result.meta)
            return bytes(result.bytes()), version

        return self._unless_missing("read", url, request)

    def read_piece(self, whole: Object, start: int) -> memoryview:
        """Up to PIECE_BYTES, of that very version."""
        end = min(whole.size, start + PIECE_BYTES)
        chunks: list[memoryview] = []
        tries = itertools.count()

        def receive(store: Bucket, key: str, at: int) -> bool:
            is_all = (at, end) == (0, whole.size)
            try:
                result = store.get(key, options={} if is_all else {"range": (at, end)})
            except exceptions.BaseError as error:
                if status_in(error) == 416:  # It is shorter now.
                    return False
                raise
            if whole.version and _bare_tag(whole.version) != _bare_tag(_version(result.meta)):
                return False
            # Small chunks cost twice the CPU, so they wait for a first failure.
            for chunk in result.stream(_CHUNK_BYTES) if next(tries) else [result.bytes()]:
                chunks.append(memoryview(chunk))
            return True

        def request(store: Bucket, key: str) -> bool:
            # Stores cut a connection that is slow. What it has brought is kept, and is no failure.
            while (at := start + sum(map(len, chunks))) < end or not chunks:
                try:
                    return receive(store, key, at)
                except exceptions.BaseError:
                    if at == start + sum(map(len, chunks)):
                        raise
            return True

        is_current = self._unless_missing("read", whole.url, request)
        if not is_current or sum(map(len, chunks)) != end - start:
            raise GoneError(whole.url)
        return chunks[0] if len(chunks) == 1 else memoryview(b"".join(chunks))

    def download(self, parts: Sequence[Object], path: Path) -> None:
        """Into one file, end to end."""
        pieces, offset = [], 0
        for part in parts:
            pieces += [(part, start, offset + start) for start in range(0, part.size, PIECE_BYTES)]
            offset += part.size
        path.write_bytes(b"")

        def fetch(piece: tuple[Object, int, int]) -> None:
            part, start, at = piece
            with path.open("r+b") as file:
                file.seek(at)
                file.write(self.read_piece(part, start))

        with self._transferring():
            in_parallel(fetch, pieces, self._share())

    def children(self, folder: str) -> tuple[list[Object], list[str]]:
        """Its objects, and the names of its folders."""
        found = self._call("list", folder, lambda store, key: store.list_with_delimiter(key))
        names = [os.path.basename(prefix) for prefix in found["common_prefixes"]]
        folders = {stores.join(folder, name) for name in ("", *names)}
        objects = (_object(folder, meta) for meta in found["objects"])
        return [
            each
            for each in objects
            if each.url != stores.join(folder) and (each.size or each.url not in folders)
        ], names

    def walk(self, folder: str) -> list[Object]:
        """All objects under it, but for the marks of folders."""
        return self.contents(folder)[0]

    def contents(self, folder: str) -> tuple[list[Object], list[str]]:
        """Also gives the empty keys by which other tools mark folders, as URLs that end in `/`."""
        found = self._call("list", folder, lambda store, key: store.list(key).collect())
        objects, top = [_object(folder, meta) for meta in found], stores.join(folder)
        folders = {top}
        for each in objects:
            url = each.url
            while url != top and (url := os.path.dirname(url)) not in folders:
                folders.add(url)

        # The library drops a key's last slash, so only the parent tells such a mark from a file.
        def note_folders_in(parent: str) -> None:
            folders.update(stores.join(parent, name) for name in self.children(parent)[1])

        unsure = (each.url for each in objects if not each.size and each.url not in folders)
        in_parallel(note_folders_in, list(set(map(os.path.dirname, unsure))))
        marks = {e for e in objects if e.url == top or (not e.size and e.url in folders)}
        return [e for e in objects if e not in marks], sorted({f"{e.url}/" for e in marks})

    def write(self, url: str, content: bytes) -> None:
        def request(store: Bucket, key: str) -> None:
            store.put(key, content, use_multipart=False)

        self._call("write", url, request, size=len(content))

    def write_over(self, url: str, content: bytes, version: str | None) -> bool:
        """Only if the object still has that version, or with None, if there is none.

        False may also mean that it was written, and that the answer was lost.
        """

        def put(mode: Any) -> bool:
            def request(store: Bucket, key: str) -> bool:
                try:
                    return bool(store.put(key, content, mode=mode))
                except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                    return False

            return self._call("write", url, request, size=len(content))

        if not version:
            return put("create")
        tag, _, number = version.partition(" ")
        numbered = {"version": number} if number else {}
        if (bucket := stores.root_of(url)) not in self._buckets_without_quotes:
            if put({"e_tag": tag} | numbered):
                return True
            if getattr(self._head(url), "version", None) != version:
                return False
        if is_written := put({"e_tag": _bare_tag(tag)} | numbered):
            self._buckets_without_quotes.add(bucket)
        return is_written

    def upload(self, path: Path, url: str) -> None:
        """Readers see the old object or the new."""
        size = path.stat().st_size
        if size <= PIECE_BYTES:
            return self.write(url, path.read_bytes())
        part_size, sent = max(PIECE_BYTES, size // _MAX_PARTS), [0]

        def parts() -> Iterator[bytes]:
            # A try that was left behind ends here, once the file is closed.
            for start in range(0, size, part_size):
                sent[0] += 1
                yield os.pread(file.fileno(), part_size, start)

        def request(store: Bucket, key: str) -> None:
            store.put(key, parts(), chunk_size=part_size, max_concurrency=self._share())

        with path.open("rb") as file, self._transferring():
            return self._call("write", url, request, size=size, parts_sent=lambda: sent[0])

    @contextmanager
    def _transferring(self) -> Iterator[None]:
        self._transfers.add(own := object())
        try:
            yield
        finally:
            self._transfers.remove(own)

    def _share(self) -> int:
        """Of the pieces that may be under way. Too many starve each other on a slow link."""
        return max(1, THREADS // max(1, len(self._transfers)))

    def copy(self, source: str, url: str) -> None:
        """Within one bucket."""
        size = getattr(self._head(source), "size", 0)

        def request(store: Bucket, key: str) -> None:
            store.copy(stores.split(source)[1], key)
            # Azure may answer first, and show an empty blob until it is done.
            while size and not store.head(key)["size"]:
                store.head(stores.split(source)[1])
                time.sleep(_COPY_POLL_SECONDS)

        self._call("write", url, request, size=size)

    def delete(self, urls: Iterable[str]) -> None:
        """Of objects, and of the marks that `contents` gives."""

        def delete_one(url: str) -> None:
            if url.endswith("/"):
                self._delete_mark(url)
                if getattr(self._head(url), "size", None) != 0:
                    return
            self._unless_missing("remove", url, lambda store, key: store.delete(key))

        in_parallel(delete_one, list(urls))

    def _delete_mark(self, url: str) -> None:
        if mark := self._mark_at(url):
            self._unless_missing("remove", url, lambda *_: mark.delete(""))

    def _unless_missing(
        self,
        verb: str,
        url: str,
        request: Callable[[Bucket, str], T],
        *,
        may_be_a_folder: bool = False,
    ) -> T | None:
        def attempt(store: Bucket, key: str) -> T | None:
            try:
                return request(store, key)
            except FileNotFoundError as error:
                # The 404 of a proxy whose store is away names no key. A HEAD's never does.
                if not any(code in str(error) for code in ("NoSuchKey", "BlobNotFound")):
                    _first_under(store, key)
                return None
            except REFUSALS as error:
                if verb != "read" or (status := status_in(error)) not in (400, 401, 403):
                    raise
                # The refusal of a HEAD does not say why, and that of a listing does.
                _first_under(store, key)
                # Keys for `folder/*` alone are refused `folder`, and maybe what is missing.
                if status == 403 and not _is_listed(store, key, may_be_a_folder):
                    return None
                raise

        return self._call(verb, url, attempt)


def _first_under(store: Bucket, key: str) -> object:
    return next(iter(store.list(key, chunk_size=1)), None)


def _is_listed(store: Bucket, key: str, may_be_a_folder: bool) -> bool:
    try:
        found = store.list_with_delimiter(os.path.dirname(key))
    except REFUSALS as error:
        if not (may_be_a_folder and status_in(error) == 403):
            raise
        return False
    return any(meta["path"] == key for meta in found["objects"])


def _version(meta: Any) -> str:
    return " ".join(filter(None, (meta["e_tag"], meta["version"])))


def _bare_tag(version: str) -> str:
    return version.partition(" ")[0].removeprefix("W/").strip('"')


def _object(url: str, meta: Any) -> Object:
    own = f"{stores.root_of(url)}/{meta['path']}".rstrip("/")
    return Object(own, meta["size"], meta["last_modified"].timestamp(), _version(meta))
