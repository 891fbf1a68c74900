"""Requests to a store, each tried again for as long as the store may come back."""

import os
import random
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, TypeVar

from obstore import exceptions
from obstore.store import S3Store

from qnd_api import stores, variables
from qnd_api.stores.errors import GoneError, StoreError, diagnose

T = TypeVar("T")

PIECE_BYTES = 8 << 20
THREADS = 8
PATIENCE_SECONDS = 150.0
# A store that has never answered is more likely a wrong address than an outage.
FIRST_SECONDS = 4.0
# A connection that the store has closed meanwhile is no news.
QUIET_SECONDS = 2.0
_MAX_PAUSE_SECONDS = 2.0
_MAX_PARTS = 9000
_SETTINGS = {
    "access_key_id": ("AWS_ACCESS_KEY_ID",),
    "secret_access_key": ("AWS_SECRET_ACCESS_KEY",),
    "session_token": ("AWS_SESSION_TOKEN",),
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
    "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
}


@dataclass(frozen=True)
class Object:
    url: str
    size: int
    modified: float = 0
    # The ETag. None for an object that is never written twice.
    version: str | None = None


def in_parallel(work: Callable[[T], object], items: Sequence[T]) -> None:
    if len(items) == 1:
        work(items[0])
    elif items:
        # Unlike an executor's, its threads do not hold up a process that wants to end.
        with ThreadPool(min(THREADS, len(items))) as pool:
            for _ in pool.imap_unordered(work, items):
                pass


def is_known_to_job(environment: Mapping[str, str]) -> bool:
    """Whether a task should wait for a silent store. A job's first leader finds a wrong address."""
    _, *rank = variables.standing(environment)
    return environment.get(variables.IS_LEADER) == "0" or rank > [1, 0]


@dataclass(kw_only=True)
class Client:
    environment: Mapping[str, str] = field(repr=False)
    # Whether the store's address is known to be right.
    is_patient: bool = False
    warn: Callable[[str], None] = lambda _: None
    on_request: Callable[[], None] = lambda: None
    error: Callable[[str, bool], Exception] = StoreError

    def __post_init__(self) -> None:
        self._buckets: dict[str, S3Store] = {}
        self._warned_at = -PATIENCE_SECONDS
        self._settings: dict[str, Any] = {}
        for name, spellings in _SETTINGS.items():
            # A Secret that was made from a file, or with `echo`, ends in a newline.
            values = (self.environment.get(each, "").strip() for each in spellings)
            if value := next(filter(None, values), None):
                self._settings[name] = value

    def find(self, url: str) -> Object | None:
        found = self._unless_missing("read", url, lambda store, key: key and store.head(key))
        return _object(url, found) if found else None

    def read(self, url: str) -> tuple[bytes, str | None] | None:
        """The content and its version."""

        def request(store: S3Store, key: str) -> tuple[bytes, str | None]:
            result = store.get(key)
            version = result.meta["e_tag"]
            return bytes(result.bytes()), version

        return self._unless_missing("read", url, request)

    def read_piece(self, whole: Object, start: int) -> memoryview:
        """Up to PIECE_BYTES, of that very version."""
        end = min(whole.size, start + PIECE_BYTES)
        options: Any = {"range": (start, end)} if whole.size > PIECE_BYTES else {}
        options |= {"if_match": whole.version} if whole.version else {}

        def request(store: S3Store, key: str) -> memoryview | None:
            try:
                return memoryview(store.get(key, options=options).bytes())
            except exceptions.PreconditionError:
                return None

        piece = self._unless_missing("read", whole.url, request)
        if piece is None or len(piece) != end - start:
            raise GoneError(whole.url)
        return piece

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

        in_parallel(fetch, pieces)

    def children(self, folder: str) -> tuple[list[Object], list[str]]:
        """Its objects, and the names of its folders."""
        found = self._call("list", folder, lambda store, key: store.list_with_delimiter(key))
        # The mark that a web console leaves for a folder is listed under the folder's own name.
        objects = (_object(folder, meta) for meta in found["objects"])
        names = [os.path.basename(prefix) for prefix in found["common_prefixes"]]
        return [each for each in objects if each.url != stores.join(folder)], names

    def walk(self, folder: str) -> list[Object]:
        """All objects under it."""
        found = self._call("list", folder, lambda store, key: store.list(key).collect())
        objects = [_object(folder, meta) for meta in found]
        folders = {stores.join(folder)}
        for each in objects:
            url = each.url
            while (url := os.path.dirname(url)) not in folders:
                folders.add(url)
        return [each for each in objects if each.size or each.url not in folders]

    def write(self, url: str, content: bytes) -> None:
        self._call("write", url, lambda store, key: store.put(key, content, use_multipart=False))

    def write_over(self, url: str, content: bytes, version: str | None) -> bool:
        """Only if the object still has that version, or with None, if there is none.

        False may also mean that it was written, and that the answer was lost.
        """
        mode: Any = {"e_tag": version} if version else "create"

        def request(store: S3Store, key: str) -> bool:
            try:
                return bool(store.put(key, content, mode=mode))
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                return False

        return self._call("write", url, request)

    def upload(self, path: Path, url: str) -> None:
        """Readers see the old object or the new."""
        size = max(PIECE_BYTES, path.stat().st_size // _MAX_PARTS)

        def request(store: S3Store, key: str) -> None:
            store.put(key, path, chunk_size=size, max_concurrency=THREADS // 2)

        path.open("rb").close()  # Its error must not pass for the store's.
        self._call("write", url, request)

    def copy(self, source: str, url: str) -> None:
        self._call("write", url, lambda store, key: store.copy(stores.split(source)[1], key))

    def delete(self, urls: Iterable[str]) -> None:
        def delete_one(url: str) -> None:
            self._unless_missing("remove", url, lambda store, key: store.delete(key))

        in_parallel(delete_one, list(urls))

    def _unless_missing(
        self, verb: str, url: str, request: Callable[[S3Store, str], T]
    ) -> T | None:
        def attempt(store: S3Store, key: str) -> T | None:
            try:
                return request(store, key)
            except FileNotFoundError as error:
                # The 404 of a proxy whose store is away names no key. A HEAD's never does.
                if "NoSuchKey" not in str(error):
                    next(iter(store.list(key, chunk_size=1)), None)
                return None

        return self._call(verb, url, attempt)

    def _call(self, verb: str, url: str, request: Callable[[S3Store, str], T]) -> T:
        bucket, key = stores.split(url)
        if bucket not in self._buckets:
            # A listing's refusal says why, and only a store can give a listing.
            probe = self._connect(bucket, timeout=FIRST_SECONDS)
            patience = PATIENCE_SECONDS if self.is_patient else FIRST_SECONDS
            self._retry(
                verb, url, lambda: probe.list(f"{key}/.qnd-none".lstrip("/")).collect(), patience
            )
            self._buckets[bucket] = self._connect(bucket, timeout=PATIENCE_SECONDS / 3)
        return self._retry(verb, url, lambda: request(self._buckets[bucket], key), PATIENCE_SECONDS)

    def _retry(self, verb: str, url: str, request: Callable[[], T], patience: float) -> T:
        failed_at, pause = None, 0.1
        endpoint = self._settings.get("endpoint", "AWS S3")
        while True:
            self.on_request()
            started = time.monotonic()
            try:
                return request()
            except (exceptions.BaseError, OSError, ValueError) as error:
                fault = diagnose(str(error), bucket=stores.split(url)[0], endpoint=endpoint)
            now, is_known = time.monotonic(), patience == PATIENCE_SECONDS
            # A long upload that fails late has not been failing for long.
            failed_at = failed_at or (now if is_known else started)
            message = f"cannot {verb} {url}: {fault}"
            if not fault.may_pass or now - failed_at >= patience:
                raise self.error(message, fault.may_pass and is_known)
            if is_known and now - failed_at >= QUIET_SECONDS and now - self._warned_at >= patience:
                self._warned_at = now
                self.warn(f"{message.rpartition(':')[0]}: trying for {patience:g} s")
            time.sleep(random.SystemRandom().uniform(pause / 2, pause))
            pause = min(2 * pause, _MAX_PAUSE_SECONDS)

    def _connect(self, bucket: str, *, timeout: float) -> S3Store:
        if mistake := _mistake_in(bucket, self._settings):
            raise self.error(mistake, False)
        return S3Store(
            bucket,
            client_options={
                "allow_http": self._settings.get("endpoint", "").startswith("http://"),
                "connect_timeout": timedelta(seconds=FIRST_SECONDS),
                "timeout": timedelta(seconds=timeout),
            },
            # So that one lost part does not fail a whole upload or listing.
            retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=timeout / 2)},
            **self._settings,
        )


def _mistake_in(bucket: str, settings: Mapping[str, str]) -> str | None:
    if not re.fullmatch(r"[\w.-]+", bucket, re.ASCII):
        return "an s3:// URL begins with a bucket's name alone: keys and the endpoint go in AWS_*"
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[!-~]*)?", settings.get("endpoint", "http://aws")):
        return "AWS_ENDPOINT_URL must look like https://host:port, with no keys or quotes in it"
    if ("access_key_id" in settings) != ("secret_access_key" in settings):
        return "only one of AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY is set: set both"
    for name, value in settings.items():
        if not (value.isascii() and value.isprintable()):
            return f"{_SETTINGS[name][0]} holds a character that cannot be sent: set it again"
    return None


def _object(url: str, meta: Any) -> Object:
    own = f"{stores.SCHEME}{stores.split(url)[0]}/{meta['path']}"
    return Object(own, meta["size"], meta["last_modified"].timestamp(), meta["e_tag"])
