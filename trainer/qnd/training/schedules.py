"""When things are due, and how many steps to take before looking again."""

import time
from collections.abc import Callable

# Long enough to hide the loop's own cost, short enough to answer a signal at once.
SECONDS_PER_CALL = 0.25


class Interval:
    """Due at each multiple of `steps`, or `seconds` after the last time. With neither, never."""

    def __init__(
        self,
        *,
        start: int = 0,
        steps: int | None = None,
        seconds: float | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._steps, self._seconds, self._clock = steps, seconds, clock
        self.done(start)

    def done(self, step: int) -> None:
        self.next_step = (step // self._steps + 1) * self._steps if self._steps else None
        self._last_time = self._clock()

    def is_due(self, step: int) -> bool:
        if self.next_step is not None:
            return step >= self.next_step
        return self._seconds is not None and self._clock() - self._last_time >= self._seconds


def next_pace(pace: int, taken: int, seconds: float) -> int:
    """How many steps fit in a call, given that the last took `seconds` for `taken`."""
    if taken == 0:
        return pace
    return max(1, min(4 * pace, int(taken * SECONDS_PER_CALL / max(seconds, 1e-9))))
