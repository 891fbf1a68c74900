"""Requests to a store, each tried again for as long as the store may come back."""

import itertools
import random
import time
import urllib.request
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

from obstore import exceptions

from qnd_api import stores
from qnd_api.stores import clouds, stalls
from qnd_api.stores.clouds.base import Bucket, Cloud
from qnd_api.stores.errors import NoKeysError, StoreError

T = TypeVar("T")

REFUSALS = (exceptions.BaseError, OSError, ValueError)
PATIENCE_SECONDS = 150.0
# A request may take any time, but not this long without progress.
STALL_SECONDS = 50.0
# A store that has never answered is more likely a wrong address than an outage.
FIRST_SECONDS = 4.0
# A connection that the store has closed meanwhile is no news.
QUIET_SECONDS = 2.0
# On a slow link, one try may outlast all patience.
_LEAST_TRIES = 4
_MAX_PAUSE_SECONDS = 2.0
# A store is silent while it copies an object, or joins its parts.
_JOINED_BYTES_PER_SECOND = 20e6
_NO_LIMIT = timedelta(days=365)


@dataclass(frozen=True)
class _BucketConnection:
    cloud: Cloud
    reader: Bucket
    writer: Bucket
    # It sends a lost part again however late, which must not happen to a whole object.
    uploader: Bucket
    ports: frozenset[int]


@dataclass(kw_only=True)
class Connections:
    environment: Mapping[str, str] = field(repr=False)
    # Whether the store's address is known to be right.
    is_patient: bool = False
    warn: Callable[[str], None] = lambda _: None
    # Called at each request, and while one makes progress.
    on_request: Callable[[], None] = lambda: None
    error: Callable[[str, bool], Exception] = StoreError

    def __post_init__(self) -> None:
        self._connections: dict[str, _BucketConnection] = {}
        self._warned_at = -PATIENCE_SECONDS

    def _call(
        self,
        verb: str,
        url: str,
        request: Callable[[Bucket, str], T],
        *,
        size: int = 0,
        parts_sent: Callable[[], int] | None = None,
    ) -> T:
        """`size` is of a write, and `parts_sent` of one in parts."""
        try:
            if (root := stores.root_of(url)) not in self._connections:
                self._connections[root] = self._connect(verb, url)
            link, key = self._connections[root], stores.split(url)[1]
            reads = verb in ("read", "list")
            store = link.reader if reads else link.uploader if parts_sent else link.writer
            rate = _JOINED_BYTES_PER_SECOND if stalls.can_be_seen() else stalls.SLOWEST_RATE

            def state() -> object:
                # The library ends a read that stalls, so one that goes on makes progress.
                if reads:
                    return time.monotonic()
                return parts_sent and parts_sent(), stalls.unsent_bytes(link.ports)

            def attempt() -> T:
                return stalls.attend(
                    partial(request, store, key),
                    seconds=STALL_SECONDS + size / rate,
                    progress=state,
                    on_progress=self.on_request,
                )

            return self._retry(link.cloud, verb, url, attempt, is_known=True)
        except StoreError as error:
            raise self.error(str(error), error.may_pass) from None

    def _mark_at(self, url: str) -> Bucket | None:
        """None if the cloud has no key that ends in a slash. Only after a listing there."""
        bucket, key = stores.split(url)
        cloud = self._connections[stores.root_of(url)].cloud
        return cloud.open_mark(bucket, key, **_limits(timeout=STALL_SECONDS)) if key else None

    def _connect(self, verb: str, url: str) -> _BucketConnection:
        bucket, key = stores.split(url)
        cloud = clouds.BY_SCHEME[stores.scheme_of(url)](self.environment)

        def probe(**signing: Any) -> dict[str, Any]:
            # A listing's refusal says why, and only a store can give a listing.
            store = cloud.open(bucket, **_limits(timeout=FIRST_SECONDS), **signing)
            store.list(f"{key}/.qnd-none".lstrip("/")).collect()
            return signing

        def find_signing() -> dict[str, Any]:
            try:
                return probe()
            except REFUSALS as error:
                if isinstance(cloud.diagnose(error, bucket), NoKeysError):
                    with suppress(*REFUSALS):
                        return probe(skip_signature=True)  # It may be public.
                raise

        signing = self._retry(cloud, verb, url, find_signing, is_known=self.is_patient)
        return _BucketConnection(
            cloud,
            reader=cloud.open(bucket, **_limits(read_timeout=STALL_SECONDS), **signing),
            writer=cloud.open(bucket, **_limits()),
            uploader=cloud.open(bucket, **_limits(retries_within=_NO_LIMIT)),
            ports=_ports_to(cloud.settings.get("endpoint", "https://")),
        )

    def _retry(
        self, cloud: Cloud, verb: str, url: str, request: Callable[[], T], *, is_known: bool
    ) -> T:
        failed_at, pause, tries = None, 0.1, itertools.count(1)
        patience, least_tries = (PATIENCE_SECONDS, _LEAST_TRIES) if is_known else (FIRST_SECONDS, 1)
        while True:
            self.on_request()
            started = time.monotonic()
            try:
                return request()
            except REFUSALS as error:
                fault = cloud.diagnose(error, stores.split(url)[0])
            now = time.monotonic()
            # A long upload that fails late has not been failing for long.
            failed_at = failed_at or (now if is_known else started)
            message = f"cannot {verb} {url}: {fault}"
            if not fault.may_pass or (next(tries) >= least_tries and now - failed_at >= patience):
                raise StoreError(message, fault.may_pass and is_known)
            if is_known and now - failed_at >= QUIET_SECONDS and now - self._warned_at >= patience:
                self._warned_at = now
                self.warn(f"{message.rpartition(':')[0]}: trying for {patience:g} s")
            time.sleep(random.SystemRandom().uniform(pause / 2, pause))
            pause = min(2 * pause, _MAX_PAUSE_SECONDS)


def _limits(*, retries_within: timedelta | None = None, **seconds: float) -> dict[str, Any]:
    limits = {name: timedelta(seconds=value) for name, value in seconds.items()}
    connecting = timedelta(seconds=seconds.get("timeout", STALL_SECONDS))
    return {
        "client_options": {"connect_timeout": connecting, "timeout": _NO_LIMIT, **limits},
        # So that one lost part does not fail a whole upload or listing.
        "retry_config": {"max_retries": 3, "retry_timeout": retries_within or connecting / 2},
    }


def _ports_to(endpoint: str) -> frozenset[int]:
    """The store's own, and those of any proxies."""
    ports = set()
    for address in (endpoint, *urllib.request.getproxies().values()):
        with suppress(ValueError):
            parts = urlsplit(address if "://" in address else f"http://{address}")
            ports.add(parts.port or (443 if parts.scheme == "https" else 80))
    return frozenset(ports)
