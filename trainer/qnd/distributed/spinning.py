"""Waits for a peer without sleeping, for a moment, as long as nothing else wants the core.

A core that has slept is slow to get going, above all in a virtual machine, and batch normalisation
waits twice in each layer.
"""

import os
import time
from collections.abc import Callable

LONGEST_SECONDS = 0.002
# Yielding takes longer only if another thread has run.
_YIELD_SECONDS = 0.0005
# The waits that then sleep at once, since a sleeper is woken sooner than a yielder gets its turn.
_WAITS_ASLEEP = 20


class Spinner:
    def __init__(
        self, has_come: Callable[[], object], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._has_come, self._clock, self._rest = has_come, clock, 0

    def spin(self) -> None:
        """Before a wait that may sleep."""
        if self._rest:
            self._rest -= 1
            return
        began = now = self._clock()
        while now - began < LONGEST_SECONDS and not self._has_come():
            os.sched_yield()
            before, now = now, self._clock()
            if now - before > _YIELD_SECONDS:
                self._rest = _WAITS_ASLEEP
                return
