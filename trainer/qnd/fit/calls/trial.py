"""Finds out, from the times of its first calls, whether splitting a function gains anything."""

import statistics
import time
from collections.abc import Sequence

# Where the tasks wait less for each other, even work that does not shrink loses little.
_HARMLESS_SHARE = 0.2
# In a shorter call, cutting and packing tensors may cost as much as the exchange.
_LONG_SECONDS = 0.02
# The first calls of each kind optimise their graph, and the input may be changing over.
_WARM_CALLS = 3
_FEWEST_CALLS, _MOST_CALLS, _ENOUGH_SECONDS = 3, 40, 0.5


class CallTimer:
    """From when a task begins to wait for a call's batch."""

    def __init__(self) -> None:
        self._began = self._read = self._agreed = time.monotonic()

    def has_read(self) -> float:
        """Returns the seconds that this has taken."""
        self._read = self._agreed = time.monotonic()
        return self._read - self._began

    def has_agreed(self) -> None:
        self._agreed = time.monotonic()

    def seconds(self, *, is_split: bool) -> float:
        """Tasks that split nothing need not agree on each batch."""
        return time.monotonic() - self._began - (0 if is_split else self._agreed - self._read)


class SplitTrial:
    """All tasks give it the same numbers, and so come to the same verdict."""

    def __init__(self, *, is_wanted: bool, splits: bool = True) -> None:
        self.is_over, self.splits = not is_wanted, splits
        self._calls = 0
        self._seconds: list[float] = []
        self._waits: list[float] = []
        self._split_seconds = 0.0

    @property
    def has_lost(self) -> bool:
        return self.is_over and not self.splits

    def add(self, seconds: Sequence[float], waits: Sequence[float]) -> None:
        """Each task's time for one call, and how much of that it has waited for the others."""
        self._calls += 1
        if self._calls <= _WARM_CALLS:
            return
        # The slowest task waits for nothing but the exchange itself.
        self._seconds.append(max(seconds))
        self._waits.append(min(waits))
        count = len(self._seconds)
        if count >= _MOST_CALLS or (
            count >= _FEWEST_CALLS and sum(self._seconds) >= _ENOUGH_SECONDS
        ):
            self._conclude(statistics.median(self._seconds), statistics.median(self._waits))

    def _conclude(self, seconds: float, wait: float) -> None:
        if not self.splits:
            self.is_over, self.splits = True, self._split_seconds < seconds
        elif seconds > _LONG_SECONDS and wait < _HARMLESS_SHARE * seconds:
            self.is_over = True
        else:
            self.splits, self._split_seconds = False, seconds
            self._calls, self._seconds, self._waits = 0, [], []
