"""Where a task's time goes, and what to do about a job that is held up."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from qnd.contracts.engine import EXCHANGE, INPUT, Waits
from qnd.process import logs

SAVES = "saves"
# Shares are of about this long, so that a slow start is forgotten and one slow batch is not blamed.
WINDOW_SECONDS = 20.0
_SAMPLES = 40
_HELD_UP_BY_INPUT = 0.5
# How much less a slow task waits in the exchange than the others do.
_HELD_UP_BY_TASK = 0.3


def advice(shares: Sequence[Waits], names: Sequence[str]) -> str | None:
    """For the shares of each task, the leader's first."""
    starved = max(range(len(shares)), key=lambda rank: shares[rank].get(INPUT, 0))
    if (share := shares[starved].get(INPUT, 0)) >= _HELD_UP_BY_INPUT:
        return (
            f"{names[starved] if len(shares) > 1 else 'training'} waits for its input {share:.0%} "
            "of the time: prepare the data beforehand, map it with num_parallel_calls, give a "
            "PyDataset workers, or give the tasks more cores"
        )
    # While the leader saves, the others wait for it.
    idle = [each.get(EXCHANGE, 0) + each.get(SAVES, 0) for each in shares]
    slow = idle.index(min(idle))
    others = statistics.median(idle[:slow] + idle[slow + 1 :] or idle)
    if (share := others - idle[slow]) >= _HELD_UP_BY_TASK:
        return (
            f"the other tasks wait for {names[slow]} {share:.0%} of the time: give it a machine "
            "like theirs, with cores of its own, or train without it"
        )
    return None


class TimeShares:
    """Only a leader is given the tasks' `names`, and says what holds the job up."""

    def __init__(
        self, names: Sequence[str] = (), clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._names, self._clock = names, clock
        self._saves, self._has_advised = 0.0, False
        self._waits: Sequence[Waits] = ()
        self._samples: deque[tuple[float, list[Waits]]] = deque(maxlen=_SAMPLES)

    def start_over(self, names: Sequence[str]) -> None:
        """With other tasks."""
        self._names, self._waits = self._names and names, ()
        self._samples.clear()

    def add(self, waits: Sequence[Waits]) -> None:
        """After some steps. The time up to the first is no part of training."""
        self._waits, now, samples = waits or self._waits, self._clock(), self._samples
        if not waits or (samples and now - samples[-1][0] < WINDOW_SECONDS / _SAMPLES):
            return
        samples.append((now, self._totals()))
        while len(samples) > 2 and now - samples[1][0] >= WINDOW_SECONDS:
            samples.popleft()
        is_known = len(samples) == _SAMPLES or now - samples[0][0] >= WINDOW_SECONDS
        may_advise = self._names and is_known and not self._has_advised
        if may_advise and (text := advice(self._shares(), self._names)):
            self._has_advised = True
            logs.say(text)

    @contextmanager
    def saving(self) -> Iterator[None]:
        started = self._clock()
        try:
            yield
        finally:
            self._saves += self._clock() - started

    @property
    def own(self) -> Mapping[str, float]:
        """Empty until there is something to go by."""
        return self._shares()[0] if len(self._samples) > 1 else {}

    def _totals(self) -> list[Waits]:
        own, *others = self._waits
        return [{**own, SAVES: self._saves} if self._names else own, *others]

    def _shares(self) -> list[Waits]:
        (began, before), totals = self._samples[0], self._totals()
        seconds = self._clock() - began
        return [
            {name: min(1, (total - old.get(name, 0)) / seconds) for name, total in new.items()}
            for old, new in zip(before, totals, strict=True)
        ]
