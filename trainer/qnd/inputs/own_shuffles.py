"""The shuffles in an input function's datasets, which each pass moves on to their next order."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_datasets, tf_pipelines
from qnd.inputs.tuning import unconverted
from qnd.process.errors import UserError

Dataset = tf.data.Dataset
# A copy of a dataset passes through one protocol buffer.
_MAX_COPIED_BYTES = 2 * 10**9


class OwnShuffles:
    def __init__(self, seed: int) -> None:
        self._seed = seed % 2**30
        self._made: list[Any] = []

    @contextmanager
    def seeding(self) -> Iterator[None]:
        """For the function's call: those with no seed are the same in each task and each run."""
        with (
            tf_datasets.seeding_shuffles(itertools.count(self._seed)),
            tf_datasets.noting_shuffles(self._made.append),
        ):
            yield

    def can_keep(self, dataset: Any) -> bool:
        """Whether its copies `from_the_start` have the orders of further calls of the function."""
        return (
            tf.executing_eagerly()
            and self._has_made(tf_datasets.shuffles_in(dataset))
            and tf_pipelines.with_new_shuffles(dataset) is not None
        )

    def from_the_start(self, kept: Any) -> Any:
        """None if its stages cannot be put on new shuffles."""
        if (dataset := tf_pipelines.with_new_shuffles(kept)) is not None:
            self._made += tf_datasets.shuffles_in(dataset)
        return dataset

    def as_in_all_tasks(self, dataset: Any) -> Any:
        """One that the script has shuffled earlier may have moved on in some tasks only."""
        shuffles = tf_datasets.shuffles_in(dataset)
        if self._has_made(shuffles) or not tf.executing_eagerly():
            return dataset
        has_seeds = all(map(tf_pipelines.has_seed, shuffles))
        if has_seeds and (renewed := self.from_the_start(dataset)) is not None:
            return renewed
        if has_seeds and tf_pipelines.bytes_behind(dataset) <= _MAX_COPIED_BYTES:
            with suppress(tf.errors.OpError):
                return tf_pipelines.copy_with_new_shuffles(dataset)
        other_way = "" if has_seeds else ", or with a seed"
        raise UserError(
            "the input function's dataset was shuffled outside it, so the tasks cannot agree on "
            f"its order: call shuffle() within the function{other_way}"
        )

    def pass_over(self, dataset: Any, passes: int) -> bool:
        """Leave it as so many passes would, and read nothing. Returns whether that can be done."""
        # Behind a repeat, a pass moves one on more than once.
        shuffles = tf_datasets.shuffles_moved(dataset, ["Repeat"]) if passes else []
        if not shuffles:
            return shuffles is not None
        if not (tf.executing_eagerly() and self._has_made(shuffles)):
            return False
        # It makes an iterator over each of its datasets, and with no choices it reads none.
        started = Dataset.choose_from_datasets(
            [each.map(unconverted(lambda *_: 0)) for each in shuffles], Dataset.range(0)
        )
        list(Dataset.range(passes).flat_map(unconverted(lambda _: started)))
        return True

    def _has_made(self, shuffles: Sequence[Any]) -> bool:
        return set(map(id, shuffles)) <= set(map(id, self._made))
