"""Gives the batches of one `fit` to the model's step, once all tasks have agreed to take them."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from qnd.adapter.keras_data import PyDatasetSource
from qnd.distributed.state_transfer import JoinPoint
from qnd.fit import batch_sync, purity, sharding
from qnd.fit.calls.trial import CallTimer, SplitTrial
from qnd.fit.partial_batches import (
    ALL_ROWS,
    PartialBatch,
    PartialIterator,
    PythonIterator,
    batches_of,
)
from qnd.fit.py_batches import SharedPyDataset, TurnIterator
from qnd.fit.reader import Reader, usable
from qnd.fit.step_runner import StepRunner, TracedStep
from qnd.fit.worker_group import SyncPoint, WorkerGroup, first_to_differ
from qnd.inputs.iterators import batch_size_of
from qnd.process.errors import UserError

# Tasks that each take the whole step compare their batches about this often, for each step of a
# call, since a call that is compared takes its steps one by one. A stop waits for the next.
_SECONDS_APART, _MOST_SECONDS_APART = 0.1, 1
# In place of a number of batches.
_FAILED = -1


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
        always_splits: bool,
    ) -> None:
        self._model, self._group, self._is_training = model, group, is_training
        self.reader, self.runner = reader, runner
        self._is_split = not reader.is_own_share
        self.rows = 0
        self._sync, self._arrival = batch_sync.BatchSync(group), group.tasks.arrival
        # Of the last read: an error that other tasks may not have met in their own rows.
        self._failure: Any = None
        self._is_apart = False
        # The calls that it still takes by itself, those between the last two syncs, and when.
        self._calls_apart, self._interval, self._synced_at = 0, 0, time.monotonic()
        # Whether taking turns to load a `PyDataset` gains anything.
        self._always_splits, self._turns = always_splits, SplitTrial(is_wanted=not always_splits)
        self._py_dataset: SharedPyDataset | None = None

    def in_turns(self, source: PyDatasetSource, dataset: Any) -> Any:
        """For a pass, in place of the `dataset` that Keras has made of the source."""
        is_in_vain = self._turns.has_lost or self._sync.has_differed or self.runner.step.is_whole
        if is_in_vain or (data := purity.data_behind(source.dataset)) is None:
            return dataset
        self._py_dataset = self._py_dataset or SharedPyDataset(source, dataset.element_spec)
        self._py_dataset.source, self._py_dataset.data = source, data
        return self._py_dataset

    def pass_over(self, iterator: Any, *, wants_batch: bool) -> Any:
        return self.reader.pass_over(iterator, self.runner.count, wants_batch=wants_batch)

    def read(self, iterator: Any, *, wants_batches: bool) -> Any:
        """The next call's batches: a list, which is empty at the input's end, or the iterator."""
        self.reader.go_on_with(iterator)
        self._start_over_if_joined()
        group, runner = self._group, self.runner
        self._is_apart = self._calls_apart > 0 and runner.step.is_whole
        self._calls_apart -= self._is_apart
        can_read = not group.is_shared or (
            self._is_apart and not (runner.step.avoids_xla or isinstance(iterator, PythonIterator))
        )
        if can_read and runner.count > 1 and not wants_batches:
            return iterator  # Keras reads within its function.
        timer, self._failure = CallTimer(), None
        runner.step.timer = timer
        try:
            batches = list(itertools.islice(batches_of(iterator), runner.count))
        except tf.errors.OpError as error:
            if self._is_apart or not self._sync.by_sources:
                raise
            batches, self._failure = [], error
        group.seconds_for_input += timer.has_read()
        if isinstance(iterator, PartialIterator):
            is_wanted = self._sync.wants_own_rows() and runner.takes_own_rows
            iterator.decode_ahead(group.tasks.place if is_wanted else ALL_ROWS)
        return batches

    def _start_over_if_joined(self) -> None:
        """A task that has arrived knows nothing of what the others have found so far."""
        if self._arrival != self._group.tasks.arrival:
            self._sync, self._arrival = batch_sync.BatchSync(self._group), self._group.tasks.arrival
            self._calls_apart = self._interval = 0
            self._turns = SplitTrial(is_wanted=not self._always_splits)
            self.runner.start_over()

    def agreed(
        self, batches: Any, at: JoinPoint | None = None, *, saves: bool = False
    ) -> tuple[Any, bool]:
        """What all tasks step on, given what `read` gave, and whether the leader `saves` first.

        It raises if the group has changed.
        """
        group, failure = self._group, self._failure
        if self._is_apart or not isinstance(batches, list):
            group.waits = () if group.is_shared else [{}]
            return batches, saves and not group.is_shared
        self._start_over_if_joined()
        is_compared = self._is_split and group.is_shared
        points = (
            (SyncPoint.NO_STEP, SyncPoint.STEP)
            if self._is_training
            else (SyncPoint.NO_TEST, SyncPoint.TEST)
        )
        checksums, failure = self._checksums(batches, failure) if is_compared else ((0, 0), failure)
        # The first step's trace may draw random numbers, which a load would be blamed for.
        turns = self.reader.iterator if self.rows else None
        savers, counts, all_rows, intervals, offers, sources, contents = group.gather_batch(
            points[bool(batches or failure)],
            saves,
            _FAILED if failure else len(batches),
            _rows(self._model, batches[0]) if batches else 0,
            self._next_interval(),
            turns.offer() if isinstance(turns, TurnIterator) else 0,
            *checksums,
            at=at,
        )
        if not self._is_split and (group.rank, group.size) != sharding.rank_and_size:
            group.give_up("an own_share needs the tasks that it was made for")
        if is_compared and not (group.tasks.view.has_leader or group.reads_alike):
            group.give_up("the leader's batches count, and the others may read other data")
        if _FAILED in counts:
            raise _first_of(group, failure) if group.size > 1 else failure
        if odd := first_to_differ(counts):
            raise UserError(
                f"{group.name(0)} and {group.name(odd)} have batches that differ in "
                "number: give all tasks the same data, or each as many batches of its own"
            )
        if is_compared:
            batches = self._sync.agreed(batches, sources, contents)
            if group.size > 1 and group.reads_alike is not False:
                group.reads_alike = not self._sync.has_differed
        elif batches and group.size > 1:
            batches = batch_sync.pooled(group, list(map(usable, batches)))
        self.runner.step.has_own_rows = self._sync.by_sources
        may_part = is_compared and not (self._sync.has_differed or group.is_alone)
        if turns and may_part and group.size > 1 and offers[0] and not first_to_differ(offers):
            turns.share(group, self.runner.count, self._turns)
        self._calls_apart = self._interval = intervals[0] if may_part else 0
        self.rows = all_rows[0] if self._is_split else sum(all_rows)
        return batches, any(savers)

    def _checksums(self, batches: list[Any], failure: Any) -> tuple[tuple[int, int], Any]:
        try:
            return self._sync.checksums(batches), failure
        except tf.errors.OpError as error:  # They may decode a row.
            return (0, 0), error

    def _next_interval(self) -> int:
        """It grows slowly, in case the calls so far have been unusually quick."""
        if not self.runner.step.is_whole:
            return 0
        before, self._synced_at = self._synced_at, time.monotonic()
        each = (self._synced_at - before) / (self._interval + 1)
        apart = min(_SECONDS_APART * self.runner.count, _MOST_SECONDS_APART)
        return min(2 * self._interval + 1, int(apart / each))

    def trace(self, own: Callable[[Any], Any], batch: Any, spec: Any) -> TracedStep | None:
        source = self.reader.iterator
        return self.runner.trace(own, batch, source, is_split=self._is_split, spec=spec)

    def run(self, own: Callable[[Any], Any], batches: Any) -> Any:
        if batches == []:
            self.runner.run_past_the_end(own, self.reader.iterator)
            raise StopIteration
        return self.runner.run(own, batches, self.reader.iterator, is_split=self._is_split)


def _first_of(group: WorkerGroup, failure: Any) -> Any:
    """The error that one process would have met, for all tasks to raise."""
    texts = group.texts_of_all(f"{int(failure.error_code)} {failure.message}" if failure else "")
    code, _, message = next(filter(None, texts)).partition(" ")
    return tf.compat.v1.errors.exception_type_from_error_code(int(code))(None, None, message)


def _rows(model: Any, batch: Any) -> int:
    if isinstance(batch, PartialBatch):
        return batch.rows
    parts = model.distribute_strategy.experimental_local_results(batch)
    firsts = (next(x for x in tf.nest.flatten(part) if hasattr(x, "shape")) for part in parts)
    return sum(int(x.shape[0] if x.shape.rank else batch_size_of(x)) for x in firsts)
