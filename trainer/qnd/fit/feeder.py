"""Gives the batches of one `fit` to the model's step, once all tasks have agreed to take them."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from qnd.fit import batch_sync, checksums
from qnd.fit.reader import Reader, usable
from qnd.fit.step_runner import StepRunner, TracedStep
from qnd.fit.worker_group import SyncPoint, WorkerGroup, first_to_differ
from qnd.inputs.iterators import batch_size_of
from qnd.process.errors import UserError


class Feeder:
    """For training or for validation."""

    def __init__(
        self,
        model: Any,
        group: WorkerGroup,
        reader: Reader,
        runner: StepRunner,
        *,
        is_training: bool,
    ) -> None:
        self._model, self._group, self._is_training = model, group, is_training
        self.reader, self.runner = reader, runner
        self._is_split = not reader.is_own_share
        self.rows = 0

    def pass_over(self, iterator: Any, *, wants_batch: bool) -> Any:
        return self.reader.pass_over(iterator, self.runner.count, wants_batch=wants_batch)

    def take(self, iterator: Any, *, wants_batches: bool, is_stopping: bool) -> tuple[Any, bool]:
        """The next call's batches, and whether any task has been told to stop.

        The batches are a list, which is empty at the input's end, or else the iterator itself.
        """
        self.reader.go_on_with(iterator)
        count = self.runner.count
        if self._group.size == 1 and count > 1 and not wants_batches:
            self._group.waits = [{}]  # Keras reads within its function.
            return iterator, is_stopping
        started = time.monotonic()
        batches = list(itertools.islice(iterator, count))
        waited = time.monotonic() - started
        rows = _rows(self._model, batches[0]) if batches else 0
        is_compared = self._is_split and self._group.size > 1
        points = (
            (SyncPoint.NO_STEP, SyncPoint.STEP)
            if self._is_training
            else (SyncPoint.NO_TEST, SyncPoint.TEST)
        )
        stops, counts, all_rows, sums = self._group.all_gather_batch(
            points[bool(batches)],
            waited,
            is_stopping,
            len(batches),
            rows,
            checksums.of_tensors(tf.nest.flatten(batches, True)) if is_compared else 0,
        )
        if odd := first_to_differ(counts):
            raise UserError(
                f"{self._group.name(0)} and {self._group.name(odd)} have batches that differ in "
                "number: give all tasks the same data, or each as many batches of its own"
            )
        if odd := first_to_differ(sums):
            batches = batch_sync.leaders(self._group, list(map(usable, batches)), odd)
        elif batches and not self._is_split and self._group.size > 1:
            batches = batch_sync.pooled(self._group, list(map(usable, batches)))
        self.rows = all_rows[0] if self._is_split else sum(all_rows)
        return batches, any(stops)

    def trace(self, own: Callable[[Any], Any], batch: Any) -> TracedStep | None:
        return self.runner.trace(own, batch, self.reader.iterator, is_split=self._is_split)

    def run(self, own: Callable[[Any], Any], batches: Any) -> Any:
        if batches == []:
            self.runner.run_past_the_end(own, self.reader.iterator)
            raise StopIteration
        return self.runner.run(own, batches, self.reader.iterator, is_split=self._is_split)


def _rows(model: Any, batch: Any) -> int:
    parts = model.distribute_strategy.experimental_local_results(batch)
    firsts = (next(x for x in tf.nest.flatten(part) if hasattr(x, "shape")) for part in parts)
    return sum(int(x.shape[0] if x.shape.rank else batch_size_of(x)) for x in firsts)
