"""One pod's log, which goes on where it was after a broken connection."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime

from qnd_api import names
from qnd_api.kube.protocol import ApiError
from qnd_api.kube.resources import PODS
from qnd_api.model import Json
from qnd_client.cluster.api import Api
from qnd_client.cluster.http import retrying

# In the node's time zone. The kubelet's own complaints about a container that is gone have none.
_TIME = re.compile(r"(\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[-+][\d:]+)) ")
# The times of standard output and standard error are not quite in order.
_SECONDS_KEPT = 2
_TRIES = 3


class PodLog:
    """A log can be asked for only from a whole second on, so the last lines are remembered."""

    def __init__(self, api: Api, pod: Json, *, tail: int | None) -> None:
        self._name, self._uid = pod["metadata"]["name"], pod["metadata"]["uid"]
        self._api, self._path, self._tail = api, api.path(PODS, self._name, "log"), tail
        self._seen: dict[datetime, Counter[int]] = {}
        # Of the first line of a tail.
        self._start = datetime.min.replace(tzinfo=UTC)

    def follow(self) -> Iterator[tuple[datetime, str]]:
        """New lines, with their times. Raises after a silence, which may be a dead connection."""
        if self._tail is not None:
            yield from self._read_tail(self._tail)
        yield from self._read(follow="true")

    def read_all(self) -> Iterator[tuple[datetime, str]]:
        """The new lines that there are now."""
        for attempt in retrying(_TRIES):
            with attempt:
                yield from self._read() if self._tail is None else self._read_tail(self._tail)

    def _read_tail(self, count: int) -> Iterator[tuple[datetime, str]]:
        # Even a tail of none takes a line, to know where to go on from.
        for at, text in self._read(tailLines=str(max(count, 1))):
            if self._tail is not None:
                self._start, self._tail = at, None
            if count:
                yield at, text
        self._tail = None

    def _read(self, **query: str) -> Iterator[tuple[datetime, str]]:
        query |= {"container": names.CONTAINER, "timestamps": "true"}
        if self._seen:
            query["sinceTime"] = min(self._seen).isoformat()
        start, repeats = self._start, sum(self._seen.values(), Counter[int]())
        lines = self._api.client.lines(self._path, self._api.patience, **query)
        first = list(itertools.islice(lines, 1))
        self._refuse_a_successor()
        for line in itertools.chain(first, lines):
            if not (match := _TIME.match(line)):
                continue
            at, key = datetime.fromisoformat(match[1]), hash(line)
            if repeats[key]:
                repeats[key] -= 1
            elif at >= start:
                self._remember(at.replace(microsecond=0), key)
                yield at, line[match.end() :]

    def _refuse_a_successor(self) -> None:
        """A log is asked for by its pod's name, which the next attempt takes over."""
        now = self._api.get(PODS, self._name, if_allowed=True)
        if now and now["metadata"]["uid"] != self._uid:
            raise ApiError(404, f"the pod {self._name} has been replaced")

    def _remember(self, second: datetime, key: int) -> None:
        self._seen.setdefault(second, Counter())[key] += 1
        if len(self._seen) > _SECONDS_KEPT:
            del self._seen[min(self._seen)]
