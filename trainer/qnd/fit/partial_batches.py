"""`fit`'s input, where a task may hold only its own rows of a batch."""

import atexit
import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from qnd.adapter import tf_datasets, tf_functions, tf_pipelines
from qnd.fit import checksums
from qnd.fit.own_rows import Rewriter, Rewritten
from qnd.keras_model.step.propagation import can_exchange
from qnd.keras_model.step.shards import Share
from qnd.storage.tensor_slices import bytes_of

# In place of a task's rank and size: for a batch that is needed whole, and for one that is skipped.
ALL_ROWS, ONE_ROW = (0, 1), (0, 0)
_LARGE_BYTES = 1 << 20


class PartialDataset:
    """What Keras iterates over in place of the script's dataset."""

    def __init__(
        self, original: Any, rewritten: Rewritten, place: Any, root: str, content: int = 0
    ) -> None:
        """`content` is a checksum of what the sources refer to, if that is at hand."""
        self.content = content
        self.element_spec = original.element_spec
        self._dataset = tf_pipelines.standing_for(rewritten.dataset, original)
        self._variable, self._place = place, ALL_ROWS
        self._rewritten, self._root = rewritten, re.escape(root)

    def __iter__(self) -> "PartialIterator":
        return PartialIterator(self, iter(self._dataset))

    def decode_ahead(self, place: tuple[int, int]) -> None:
        """For the batches that it has not read yet."""
        if place != self._place:
            self._place = place
            self._variable.assign(place)

    def _traced(self, function: Any) -> Any:
        specs = self._dataset.element_spec[0]
        with tf.device("CPU:0"):
            traced = tf.function(lambda *x: function(x), autograph=False).get_concrete_function(
                *specs
            )
        return functools.partial(tf_functions.call_flat, traced)

    @functools.cached_property
    def whole(self) -> Any:
        """These three are functions of a batch's sources."""
        return self._traced(self._rewritten.whole)

    @functools.cached_property
    def first_row(self) -> Any:
        return self._traced(lambda sources: self._rewritten.decode([x[:1] for x in sources]))

    @functools.cached_property
    def portable(self) -> Any:
        def portable(x: Any) -> Any:
            return tf.strings.regex_replace(x, f"^{self._root}", "") if x.dtype == tf.string else x

        return self._traced(lambda sources: list(map(portable, sources)))


@functools.lru_cache(2)  # For training and validation, which a script may fit on many times.
def partial_dataset(dataset: Any, root: str) -> PartialDataset | None:
    """`root` is the task's working directory, by which its files' names differ from others'."""
    # What nobody foresaw must end slow and right.
    with suppress(Exception), tf.device("CPU:0"):
        place = tf.Variable(ALL_ROWS, trainable=False)
        can_gather = all(map(can_exchange, tf.nest.flatten(dataset.element_spec)))
        if rewritten := can_gather and Rewriter(place).rewrite(dataset):
            return PartialDataset(dataset, rewritten, place, root)
    return None


def partial_arrays(dataset: Any, rows: int) -> PartialDataset | None:
    """For Keras' dataset over arrays. None if a batch of `rows` is too small to matter."""
    with suppress(Exception), tf.device("CPU:0"):
        specs = tf.nest.flatten(dataset.element_spec)
        if not all(type(each) is tf.TensorSpec and can_exchange(each) for each in specs):
            return None
        if (
            sum(bytes_of(tf.TensorSpec([rows, *x.shape[1:]], x.dtype)) for x in specs)
            < _LARGE_BYTES
        ):
            return None
        place = tf.Variable(ALL_ROWS, trainable=False)
        rewritten, arrays = Rewriter(place).rewrite_arrays(dataset)
        return PartialDataset(dataset, rewritten, place, "/", checksums.of_tensors(arrays))
    return None


# TensorFlow's functions must go before its modules do.
atexit.register(partial_dataset.cache_clear)


class PartialBatch:
    def __init__(
        self, dataset: PartialDataset, sources: Sequence[Any], own: Sequence[Any], first: Any
    ) -> None:
        self._dataset, self._sources = dataset, sources
        # Its flat tensors, with the task's own rows or with all.
        self.own, self.rows = own, int(sources[0].shape[0])
        self.share = Share(int(first), int(own[0].shape[0]), self.rows)
        self.has_all = self.share.count == self.rows

    @functools.cached_property
    def whole(self) -> Any:
        flat = self.own if self.has_all else self._dataset.whole(self._sources)
        return tf.nest.pack_sequence_as(self._dataset.element_spec, list(flat))

    def checksum_of_sources(self) -> int:
        return checksums.of_tensors(self._dataset.portable(self._sources)) ^ self._dataset.content

    def checksum_of_a_row(self) -> int:
        return checksums.of_tensors(self._dataset.first_row(self._sources))

    def is_right(self) -> bool:
        """Whether the task's rows are those that it would have cut from the whole."""
        share = self.share
        wanted = (x[share.first : share.first + share.count] for x in tf.nest.flatten(self.whole))
        return all(
            a.shape == b.shape and np.allclose(np.float64(a), np.float64(b), equal_nan=True)
            for a, b in zip(self.own, wanted, strict=True)
        )


class PythonIterator:
    """Gives whole batches to whoever does not ask for its `batches`."""

    def __init__(self, spec: Any, batches: Iterator[Any]) -> None:
        self.element_spec, self.batches = spec, batches

    def __next__(self) -> Any:
        return whole_of(next(self.batches))

    def __iter__(self) -> Any:
        return self._real

    @functools.cached_property
    def _real(self) -> Any:
        """Keras traces for one of TensorFlow's own iterators."""
        batches = self.batches
        return tf_datasets.iterator_over(lambda: map(whole_of, batches), self.element_spec)


class PartialIterator(PythonIterator):
    def __init__(self, dataset: PartialDataset, elements: Any) -> None:
        super().__init__(dataset.element_spec, map(lambda x: PartialBatch(dataset, *x), elements))  # noqa: C417
        self.decode_ahead = dataset.decode_ahead


def whole_of(batch: Any) -> Any:
    return batch.whole if isinstance(batch, PartialBatch) else batch


def batches_of(iterator: Any) -> Any:
    """As cheaply as they can be had, and so perhaps partial."""
    return iterator.batches if isinstance(iterator, PythonIterator) else iterator
