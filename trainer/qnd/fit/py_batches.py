"""Lets the tasks take turns to load a `PyDataset`'s batches, and hand them to each other.

In a round, each task loads one of the next batches. That gives what loading them in order does if
no load changes anything, which each task watches for. The first task has the round's first batch,
so its loads are always in order. After a change, each goes on alone from that batch.
"""

import functools
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import tensorflow as tf

from qnd.adapter import tf_datasets
from qnd.adapter.keras_data import PyDatasetSource
from qnd.fit import checksums, purity
from qnd.fit.calls.trial import SplitTrial
from qnd.fit.partial_batches import PythonIterator
from qnd.fit.resume import rng
from qnd.fit.worker_group import SyncPoint, WorkerGroup
from qnd.keras_model.step import batches

_loader = ThreadPoolExecutor(1, "qnd-load")


class _Loaded(NamedTuple):
    batch: Any
    is_pure: bool = False


class SharedPyDataset:
    """What Keras iterates over in place of its own dataset."""

    def __init__(self, source: PyDatasetSource, spec: Any) -> None:
        self.source, self.element_spec, self._number = source, spec, 0
        # Of what a load could change in place.
        self.data: Sequence[Any] = ()

    def __iter__(self) -> "TurnIterator":
        return TurnIterator(self)

    def start_loading(self, number: int, *, is_watched: bool) -> "Future[_Loaded]":
        return _loader.submit(self._watched if is_watched else self._load, number)

    def _watched(self, number: int) -> _Loaded:
        before = self._state()
        return _Loaded(self._load(number).batch, self._state() == before)

    def _state(self) -> Any:
        return rng.read(), purity.state_of(self.data)

    def _load(self, number: int) -> _Loaded:
        self._number = number
        try:
            return _Loaded(next(self._converting))
        except tf.errors.OpError:
            del self._converting
            raise

    @functools.cached_property
    def _converting(self) -> Any:
        """So that each batch becomes tensors, or an error, as in Keras' own dataset."""

        def load() -> Iterator[Any]:
            while True:
                yield self.source.load(self._number)

        return tf_datasets.iterator_over(load, self.element_spec)


class TurnIterator(PythonIterator):
    """One pass. Until the tasks `share` it, each loads every batch, and reads one ahead."""

    def __init__(self, dataset: SharedPyDataset) -> None:
        super().__init__(dataset.element_spec, iter(self._take, None))
        self._dataset = dataset
        # By their places in the pass: the next batch, and the first that is not yet provided for.
        self._position = self._covered = 0
        self._loads: dict[int, Future[_Loaded]] = {}
        self._received: dict[int, Any] = {}
        self._is_alone = self._has_changed = False
        self._first: Any = None
        self._timed_at = time.monotonic()

    @functools.cached_property
    def _numbers(self) -> list[int]:
        """Not before the first batch is asked for, since Keras may draw their order."""
        return self._dataset.source.numbers()

    @functools.cached_property
    def _order(self) -> int:
        return checksums.of_value(self._numbers)

    def _take(self) -> Any:
        if (at := self._position) == len(self._numbers):
            return None
        self._is_alone |= 0 < at == self._covered
        while self._covered < min(at + 1 + self._is_alone, len(self._numbers)):
            self._start(self._covered, is_watched=False)
            self._covered += 1
        own, self._position = self._loads.pop(at, None), at + 1
        batch = own.result().batch if own and at not in self._received else self._received.pop(at)
        self._first = self._first if at else batch
        return batch

    def _start(self, at: int, *, is_watched: bool) -> "Future[_Loaded] | None":
        if at not in self._loads and at < len(self._numbers):
            self._loads[at] = self._dataset.start_loading(self._numbers[at], is_watched=is_watched)
        return self._loads.get(at)

    def offer(self) -> int:
        """Not 0, and the same in all tasks, if they can `share`."""
        place = self._order, self._position, self._covered
        return 0 if self._has_changed else checksums.of_value(place)

    def share(self, group: WorkerGroup, count: int, trial: SplitTrial) -> None:
        """Provide for the next `count` batches. It raises as a sum does."""
        if not trial.is_over and self._position // count % group.size == 0:
            micros = round((time.monotonic() - self._timed_at) * 1e6)
            (said,) = group.try_to_gather(SyncPoint.TRIAL, micros)
            # As if it were all waiting, since only trying both ways shows which is quicker.
            trial.add(seconds := [each / 1e6 for each in said], seconds)
            self._timed_at = time.monotonic()
        self._is_alone = not trial.splits
        # Before any load out of order, and in only one task, since it may upset its state.
        repeats = self._is_alone or group.rank < group.size - 1 or self._repeats
        while not self._is_alone and self._covered < min(
            self._position + count, len(self._numbers)
        ):
            self._exchange(group, repeats=repeats)
        if not self._is_alone:
            self._start(self._covered + group.rank, is_watched=True)

    def _exchange(self, group: WorkerGroup, *, repeats: bool) -> None:
        began = time.monotonic()
        own = self._start(at := self._covered + group.rank, is_watched=True)
        is_pure = not own or (not own.exception() and own.result().is_pure)
        group.seconds_for_input += time.monotonic() - began
        all_repeat, pure = group.try_to_gather(SyncPoint.LOADED, repeats, is_pure)
        usable = [*pure, False].index(False) if all(all_repeat) else 0
        given = [own.result().batch] if own and group.rank < usable else []
        for batch in batches.from_all_tasks(group.tasks, given, self.element_spec):
            self._received[self._covered] = batch
            self._covered += 1
        self._is_alone = self._has_changed = usable < group.size
        if self._has_changed and group.rank and is_pure:  # It may have read what then changed.
            self._loads.pop(at, None)

    @functools.cached_property
    def _repeats(self) -> bool:
        """Whether the first batch comes out the same again, which a state unseen would prevent."""
        again = self._dataset.start_loading(self._numbers[0], is_watched=True)
        if again.exception() or not again.result().is_pure:
            return False
        pair = self._first, again.result().batch
        return len({checksums.of_tensors(tf.nest.flatten(each, True)) for each in pair}) == 1
