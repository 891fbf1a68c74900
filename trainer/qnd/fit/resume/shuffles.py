"""The iterators that callbacks make over the script's shuffled datasets.

Each moves a shuffle on to its next order. A replay runs no callbacks, so it makes as many itself.
"""

import itertools
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_datasets

# These start what they read from late, or many times in a pass.
RESTARTING = ("Repeat", "Concatenate", "DirectedInterleave")
# In place of a shuffle's number: an iterator that `fit` has made over its own input.
_OWN = -1


class Shuffles:
    """Numbers those that the script makes outside `fit`, which it does again after a restart."""

    def __init__(self) -> None:
        self._made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._inputs: set[int] | None = None
        self._saved: Sequence[int] = ()
        self._log: list[int] = []
        self._event: str | None = None
        # Whether a replay could not leave the shuffles as a callback has.
        self.is_lost = False

    def patches(self) -> list[Any]:
        return [
            tf_datasets.noting_shuffles(self._note),
            tf_datasets.before_iterating(self._iterate),
        ]

    @contextmanager
    def in_fit(self, inputs: Sequence[Any], saved: Sequence[int]) -> Iterator[None]:
        datasets = (each for each in inputs if isinstance(each, tf.data.Dataset))
        self._inputs = {number for each in datasets for number in self._behind(each)}
        self._saved, self._log, self.is_lost = saved, [], False
        try:
            yield
        finally:
            self._inputs = None

    def follow(self, saved: Sequence[int]) -> None:
        """For a replay that is to go further."""
        self._saved = saved

    @contextmanager
    def in_callback(self, event: str) -> Iterator[None]:
        self._event = event
        try:
            yield
        finally:
            self._event = None

    @property
    def is_in_callback(self) -> bool:
        return self._event is not None

    def read(self) -> list[int]:
        return list(self._log) if set(self._log) - {_OWN} else []

    def catch_up(self) -> None:
        """Make those that callbacks had made before `fit`'s next."""
        for number in itertools.takewhile(_OWN.__ne__, self._saved[len(self._log) :]):
            self._log.append(number)
            if number in self._made:
                tf_datasets.iterate_unnoticed(self._made[number])

    def _note(self, shuffle: Any) -> None:
        if self._inputs is None and tf.executing_eagerly():
            self._made[next(self._numbers)] = shuffle

    def _behind(self, dataset: Any) -> list[int]:
        return self._numbers_of(tf_datasets.datasets_behind(dataset))

    def _numbers_of(self, datasets: Sequence[Any]) -> list[int]:
        numbers = {id(each): number for number, each in self._made.items()}
        return [numbers[id(each)] for each in datasets if id(each) in numbers]

    def _iterate(self, dataset: Any) -> None:
        if self._inputs is None:
            return
        behind = self._behind(dataset)
        if not self._event:
            if self._inputs.intersection(behind):
                self.catch_up()
                self._log.append(_OWN)
            return
        started = started_once(dataset) if tf.executing_eagerly() else None
        # A restart tells the callbacks of an epoch's start a second time.
        moved = behind if started is None else self._numbers_of(started)
        self.is_lost |= bool(moved) and (started is None or self._event == "on_epoch_begin")
        self._log += moved if started else ()


def started_once(dataset: Any) -> list[Any] | None:
    """The shuffles that a new iterator moves on. None if that depends on how far it is read."""
    return tf_datasets.shuffles_moved(dataset, ("Shuffle", *RESTARTING))
