"""When the leader saves, in qnd's own loop and under `--fit`, and what its saves have cost."""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from qnd.storage import background
from qnd.training.schedules import Interval

# A save is followed by this many times its own length of training, so saves take under 5%.
_REST_FACTOR = 24
_SHORTEST_REST, _SECONDS_PER_FAULT = 5, 300


def rest_after(cost: float, asked_for: float | None) -> float:
    """The seconds from a save that took `cost` to the next."""
    # Young's formula: then saves, and the steps that faults undo, together cost the least.
    best = max(_SHORTEST_REST, math.sqrt(2 * cost * _SECONDS_PER_FAULT))
    return max(_REST_FACTOR * cost, best if asked_for is None else asked_for)


class SaveSchedule(Interval):
    """Due at each multiple of `steps`, or else after the `rest` that the last save's cost asks."""

    def __init__(
        self,
        rest: Callable[[float], float],
        *,
        start: int = 0,
        steps: int | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__(start=start, steps=steps, seconds=rest(0), clock=clock)
        self._rest, self._started = rest, clock()
        self.total_cost = self._last_cost = 0.0
        self._pending: tuple[Future[None], Callable[[], None]] | None = None

    @property
    def elapsed(self) -> float:
        return self._clock() - self._started

    def is_due(self, step: int) -> bool:
        # A save that goes by the clock may as well come when the last one is through.
        may_start = not self._is_busy() or self.next_step is not None
        return may_start and super().is_due(step)

    def can_afford_another(self) -> bool:
        """For a save that is not due, and that the job can do without."""
        spent = self.total_cost + self._last_cost
        return spent * _REST_FACTOR <= self.elapsed or spent < 1

    @contextmanager
    def saving(self, step: int) -> Iterator[None]:
        self.wait()
        started = self._clock()
        yield
        self._last_cost = self._clock() - started
        self.total_cost += self._last_cost
        self._seconds = self._rest(self._last_cost)
        self.done(step)

    def follow(self, folder: str, tidy: Callable[[], None], report: Callable[[], None]) -> None:
        """A save counts only once it is committed. Then `report` is called, from this thread."""
        self._pending = background.later(folder, tidy), report
        self._is_busy()

    def wait(self) -> None:
        """For the last save's commit."""
        if self._pending:
            committed, report = self._pending
            committed.result()
            self._pending = None
            report()

    def _is_busy(self) -> bool:
        if self._pending and self._pending[0].done():
            self.wait()
        return self._pending is not None
