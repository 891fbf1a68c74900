"""The batches that the leader's reporting callbacks have heard of lately, for its successor."""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

# Bounds the memory of a call that is never saved.
_MAX_EVENTS = 200_000


class BatchEvent(NamedTuple):
    # The job's step as the callbacks were called.
    step: int
    epoch: int
    batch: int
    # None at the batch's start.
    logs: Mapping[str, float] | None

    def tell(self, callback: Any) -> None:
        if self.logs is None:
            callback.on_train_batch_begin(self.batch, logs={})
        else:
            callback.on_train_batch_end(self.batch, logs=dict(self.logs))


class BatchEvents:
    def __init__(self, events: Iterable[Sequence[Any]] = ()) -> None:
        self.all = deque(map(BatchEvent._make, events), _MAX_EVENTS)
        self._last_save = 0

    def note_save(self, step: int) -> None:
        """As it begins. The leader may not live to finish it, and so the one before counts."""
        while self.all and self.all[0].step < self._last_save:
            self.all.popleft()
        self._last_save = step

    def since(self, step: int, epoch: int) -> list[BatchEvent]:
        """After a save, which comes between a batch's start and its step, or in a validation."""
        return [each for each in self.all if each.step > step or each.epoch > epoch]
