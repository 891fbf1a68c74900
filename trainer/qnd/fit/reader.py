"""Reads one input of `fit`, and after a restart brings it back to where it was.

A replay reads as little as is right:

    arrays, and tf.data that keeps no state     the last iterator, once a live step needs it
    an input that runs Python                   the last iterator, from the state that it began with
    one whose state cannot be saved             all of it
"""

import functools
import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from qnd.adapter import tf_datasets
from qnd.fit import sharding
from qnd.fit.partial_batches import ONE_ROW, PartialIterator, batches_of
from qnd.fit.resume import input_state, read_ahead, rng, shuffles
from qnd.fit.resume.input_state import InputState
from qnd.fit.resume.replay import Pass, Replay
from qnd.process import logs, watchdog

# The batches that are read ahead of those must then be decoded again.
_FEW_BATCHES = 4


class LazyDataset:
    """A dataset whose iterator is made only if it is read: that is most of what a replay costs."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __iter__(self) -> "_LazyIterator":
        return _LazyIterator(self._dataset)


class _LazyIterator:
    def __init__(self, dataset: Any) -> None:
        self.element_spec = dataset.element_spec
        self._real = functools.cache(lambda: iter(dataset))

    def __iter__(self) -> Any:
        return self._real()

    def __next__(self) -> Any:
        return next(self._real())


class Reader:
    """For training or for validation."""

    def __init__(self, data: Any, replay: Replay, kind: str) -> None:
        data = data[0] if isinstance(data, tuple) and len(data) == 1 else data
        self._data, self._replay, self._kind = data, replay, kind
        self._is_dataset = isinstance(data, tf.data.Dataset)
        self._is_opaque = _is_opaque(data)
        # The leader's state would not be that of another task's share.
        self.is_own_share = sharding.is_own_share(data)
        self.state = InputState(data)
        self.iterator: Any = None
        self._iterators = 0
        # Batches that a replay has passed over, and has not read.
        self._owed = 0
        self._start: Any = None
        self._started: list[Pass] = []
        # Which of the global random generators it draws from, as far as a replay has seen.
        self.draws_from: set[int] = set()
        self._reads = False
        # Why no save could bring it back, if so.
        self.hidden: str | None = None
        self.note_replay()

    def note_replay(self) -> None:
        """Whenever it has been told how far to go."""
        passes = self._replay.earlier
        starts = [each for each in passes if each.start and each.start["kind"] == self._kind]
        self._last = starts[-1] if starts else None
        if passes and not self._reads and self._must_read_all():
            self._reads = True
            logs.say("reading fit's input again from its start, since no save holds its state")

    @property
    def runs_python(self) -> bool:
        return self._is_opaque or self.state.runs_python

    @property
    def keeps_its_state(self) -> bool:
        return isinstance(self._data, keras.utils.PyDataset)

    def _must_read_all(self) -> bool:
        if self._is_opaque or (self.is_own_share and self.runs_python):
            return True
        if self._last and not self._last.start["state"]["is_whole"]:
            return True
        return self._is_dataset and _carries_state(self._data, is_one_pass=self._is_one_pass())

    def _is_one_pass(self) -> bool:
        """Keras keeps one iterator for endless training data, which is read in any case."""
        return self._kind == "train" and self._data.cardinality() == tf.data.INFINITE_CARDINALITY

    def begin_pass(self) -> None:
        """After the callbacks, which may change the input, and before its own `on_epoch_begin`."""
        if not self.state.runs_python or self.is_own_share:
            return
        if not self._replay.replaying:
            self._start = {"kind": self._kind, "generators": rng.read(), "state": self.state.read()}
            return
        then = self._replay.then
        self._start, self._reads = then.start, self._reads or then is self._last
        if self._start and (self._reads or not self._iterators):  # The first batch is always read.
            read_ahead.wait()
            rng.load(self._start["generators"])
            if self._start["state"]:
                self.state.load(self._start["state"])

    def _follow(self, iterator: Any) -> bool:
        """Returns whether it is a new one."""
        start, self._start = self._start, None
        if iterator is self.iterator:
            return False  # It may have been reading ahead, so that start is none to go back to.
        self.iterator, self._owed, self._iterators = iterator, 0, self._iterators + 1
        if start:
            self._replay.passes[-1].start = dict(start)
            # The last but one keeps its state too, since a validation that is cut short is dropped.
            self._started.append(self._replay.passes[-1])
            self._trim_states()
        return True

    def _trim_states(self) -> None:
        """Of a pass after which no save holds the state, a replay needs what callbacks had set."""
        old = self._started[1:-2]
        for each, following in zip(old, self._started[2:], strict=False):
            state, later = each.start["state"], following.start["state"]
            is_needed = state and later and not later["is_whole"]
            each.start["state"] = input_state.for_a_full_replay(state) if is_needed else None
        if input_state.is_too_much(filter(None, (each.start["state"] for each in old))):
            self.hidden = "callbacks have changed too much in its input to save"

    def go_on_with(self, iterator: Any) -> None:
        """Before a live step reads from it."""
        self._follow(iterator)
        self.catch_up()

    def pass_over(self, iterator: Any, count: int, *, wants_batch: bool) -> Any:
        """In place of a step that was taken before a restart. May give a batch."""
        is_new, batch = self._follow(iterator), None
        self._owed += count
        # A shuffle that lies behind another moves on to its next order only when it is read.
        if is_new and (wants_batch or self._is_dataset):
            self._owed -= 1
            with self._noting_draws():
                batch = usable(next(iterator, None))
        if self._reads or self._fills_a_cache():
            with self._noting_draws():
                self.catch_up()
        return batch

    def _fills_a_cache(self) -> bool:
        """With the order and the noise of its first pass."""
        return self._has_cache and self._iterators == 1

    @functools.cached_property
    def _has_cache(self) -> bool:
        behind = tf_datasets.datasets_behind(self._data) if self._is_dataset else []
        return any("Cache" in type(each).__name__ and _is_random(each) for each in behind)

    def replay(self) -> bool:
        """After `pass_over`. Returns whether the step had a batch."""
        had_batch = self._replay.replay()
        if (drawn := self._replay.passes[-1].drawn) and not self._reads:
            read_ahead.wait()
            rng.load(drawn)
        return had_batch

    def catch_up(self) -> None:
        """Read what a replay has passed over."""
        if self._owed > _FEW_BATCHES and isinstance(self.iterator, PartialIterator):
            self.iterator.decode_ahead(ONE_ROW)
        for _ in itertools.islice(batches_of(self.iterator), self._owed) if self._owed else ():
            watchdog.beat("training")
        self._owed = 0

    def end_pass(self) -> None:
        """Before the callbacks."""
        if not self._replay.replaying:
            self.state.end_pass()
        elif self._reads:  # It would begin the next before this one has read ahead.
            read_ahead.wait()

    def use_up(self) -> None:
        """Leave the input as a call that was only replayed had left it."""
        self.catch_up()
        read_ahead.wait()
        self.iterator = None

    @contextmanager
    def _noting_draws(self) -> Iterator[None]:
        before = rng.read() if self.runs_python else None
        yield
        if before:
            self.draws_from |= rng.drawn_since(before)


def _is_opaque(data: Any) -> bool:
    """Whether it is a generator, or some library's loader."""
    known = (tuple, list, dict, tf.data.Dataset, keras.utils.PyDataset)
    return isinstance(data, Iterable) and not (isinstance(data, known) or hasattr(data, "shape"))


def _carries_state(dataset: Any, *, is_one_pass: bool) -> bool:
    """Outside Python. A random operation does not: it starts again in each iterator."""
    if tf_datasets.writes(dataset):
        return True
    restarting = (
        each
        for each in tf_datasets.datasets_behind(dataset)
        if any(name in type(each).__name__ for name in shuffles.RESTARTING)
    )
    return not is_one_pass and any(map(tf_datasets.shuffles_in, restarting))


def _is_random(dataset: Any) -> bool:
    return bool(tf_datasets.shuffles_in(dataset) or tf_datasets.python_functions_in(dataset))


def usable(batch: Any) -> Any:
    return keras.tree.map_structure(
        lambda x: None if isinstance(x, tf.experimental.Optional) else x, batch
    )
