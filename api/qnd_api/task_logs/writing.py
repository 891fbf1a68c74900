"""Brings lines to `logs/` in the background, so that no task ever waits for a disk or a store."""

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Protocol

from qnd_api.task_logs import FOLDER, segments
from qnd_api.task_logs.segments import LogStream, Segment

# Between the uploads of a segment that grows. A disk gets each line at once.
STORE_PAUSE_SECONDS = 2.0
# Beyond this, the oldest of what waits for a slow destination is given up.
MAX_WAITING_BYTES = 32 * 1024 * 1024
_RETRY_SECONDS = 0.5


class NotUpYetError(OSError):
    """The destination has never answered, and may be only starting."""


class LogDestination(Protocol):
    def sizes(self, folder: str) -> dict[str, int]: ...

    def grow(self, name: str, content: bytearray) -> None: ...

    def remove(self, names: Iterable[str]) -> None: ...


class LogShipper:
    """Takes segments from any thread."""

    def __init__(
        self, destination: LogDestination, *, pause: float, warn: Callable[[str], object]
    ) -> None:
        self._destination, self._pause, self._warn = destination, pause, warn
        self._waiting: dict[Segment, bytearray] = {}
        self._stored: dict[str, set[Segment]] = {}
        self._changed = threading.Condition()
        self._is_closing = self._is_closed = False
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._ship, name="qnd-logs", daemon=True)
        self._thread.start()

    def put(self, segment: Segment, content: bytearray) -> None:
        """Each time that it has grown."""
        with self._changed:
            if segment not in self._waiting:
                self._make_room()
                self._changed.notify()
            self._waiting[segment] = content

    def close(self, seconds: float) -> None:
        """Waits so long for the rest to arrive."""
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        self._thread.join(seconds)
        self._is_closed = True
        if self._thread.is_alive() or self._waiting:
            why = self._failure or "it is too slow"
            self._warn(f"the last lines have not reached the output's {FOLDER}/: {why}")

    def _make_room(self) -> None:
        while sum(map(len, self._waiting.values())) > MAX_WAITING_BYTES:
            # Of the noisiest stream, so that it cannot push out another's last words.
            ((stream, _),) = Counter(each.stream for each in self._waiting).most_common(1)
            own = sorted(each for each in self._waiting if each.stream == stream)
            del self._waiting[own[len(own) > 2]]

    def _ship(self) -> None:
        while not self._is_closed:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closing)
                # In order, so that a reader who sees a segment finds the one before it whole.
                batch, is_last = sorted(self._waiting), self._is_closing
            if not batch:
                return
            is_done = all(map(self._try, batch))
            if is_last and not (is_done or isinstance(self._failure, NotUpYetError)):
                return
            with self._changed:
                if is_done:
                    self._changed.wait_for(self._is_urgent, self._pause)
                else:
                    self._changed.wait(max(self._pause, _RETRY_SECONDS))

    def _is_urgent(self) -> bool:
        has_full_segment = len({each.stream for each in self._waiting}) < len(self._waiting)
        return self._is_closing or has_full_segment

    def _try(self, segment: Segment) -> bool:
        with self._changed:
            content = self._waiting.pop(segment, None)
        try:
            if content is not None:
                self._destination.grow(segment.name, content)
                self._prune(segment)
        except Exception as error:  # Whatever is wrong with the log, the job goes on.
            with self._changed:
                self._failure = error
                if content is not None:
                    self._waiting.setdefault(segment, content)
            return False
        return True

    def _prune(self, segment: Segment) -> None:
        if (task := segment.stream.task) not in self._stored:
            self._stored[task] = set(segments.among(self._destination.sizes(f"{FOLDER}/{task}")))
        self._stored[task].add(segment)
        if surplus := segments.surplus(self._stored[task]):
            self._stored[task].difference_update(surplus)
            self._destination.remove([each.name for each in surplus])


class StreamWriter:
    """Cuts one stream into segments. `tasks` is how many the job has."""

    def __init__(self, shipper: LogShipper, stream: LogStream, *, tasks: int) -> None:
        self._shipper, self._limit = shipper, segments.segment_bytes(tasks)
        self._segment, self._content, self._count = Segment(stream, 1), bytearray(), 0

    def write(self, text: str) -> None:
        line = segments.encode(text, self._limit // 2)
        self._count += 1
        if len(self._content) + len(line) > self._limit:
            self._segment, self._content = Segment(self._segment.stream, self._count), bytearray()
        self._content += line
        self._shipper.put(self._segment, self._content)
