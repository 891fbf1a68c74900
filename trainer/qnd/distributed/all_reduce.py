"""Sums over replicas within a graph, in one process or in many."""

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from qnd.contracts.engine import EXCHANGE, INPUT, Waits
from qnd.distributed.group import Group, RegroupedError
from qnd.process import thread_state
from qnd.runtime import gpus, startup, step_timing
from qnd.storage import tensor_slices

# A sum whose size varies takes one key for each power of two that it is padded to.
_KEYS_PER_SUM = 32
# Past those that TensorFlow gives its own strategy.
_FIRST_GROUP = 2**16
_PIECE_BYTES = 64 * 1024 * 1024
# A message costs a millisecond however small it is, and so does copying this much into one.
_BUCKET_BYTES = 2 * 1024 * 1024
# A large sum goes round in parts, so that adding one overlaps with sending the next.
_MAX_RINGS = 16
_SUMMABLE = (tf.float16, tf.float32, tf.float64, tf.int64)

_group_keys = itertools.count(_FIRST_GROUP)


def as_micros(waits: Waits) -> list[int]:
    """A task's waits as numbers for a table."""
    return [round(waits[name] * 1e6) for name in (INPUT, EXCHANGE)]


def from_micros(inputs: Sequence[int], sums: Sequence[int]) -> list[Waits]:
    """Each task's waits, from those columns of the table."""
    return [{INPUT: i / 1e6, EXCHANGE: s / 1e6} for i, s in zip(inputs, sums, strict=True)]


def new_group() -> int:
    """All tasks must make their groups in the same order."""
    return next(_group_keys)


def _buckets(tensors: Sequence[Any]) -> list[list[int]]:
    """The last first: their gradients are sent while the backward pass makes the others."""
    full: list[list[int]] = []
    filling: dict[str, list[int]] = {}
    sizes = [tensor_slices.bytes_of(each) for each in tensors]
    for at in reversed(range(len(tensors))):
        if sizes[at] >= _BUCKET_BYTES:
            full.append([at])
            continue
        bucket = filling.setdefault(kind := tensors[at].dtype.name, [])
        bucket.append(at)
        if sum(sizes[each] for each in bucket) >= _BUCKET_BYTES:
            full.append(filling.pop(kind))
    return full + [filling[kind] for kind in sorted(filling)]


def _like(flat: Any, model: Any) -> Any:
    return tf.ensure_shape(tf.reshape(flat, tf.shape(model)), model.shape)


class Communicator:
    """One device's part in sums. All members must ask for the same sums in the same order.

    Where each of the `tasks` has one member, which sums on its CPU, they use their ring and follow
    its changes. Any other members are fixed, and use TensorFlow's collectives.
    """

    def __init__(
        self,
        key: int,
        rank: int,
        size: int,
        device: str,
        sums_on: str | None = None,
        tasks: Group | None = None,
    ) -> None:
        self.device, self._key, self._sums_on = device, key, sums_on or device
        self._place, self._tasks = (rank, size), tasks
        is_one_each = tasks and tasks.is_shared and tasks.place[1] == size
        self._ring = tasks if is_one_each and "GPU" not in self._sums_on else None
        self.is_shared = size > 1 or bool(self._ring)
        # Then a graph takes its share as an input, so that it serves any number of tasks.
        self.is_elastic = bool(self._ring and self._ring.announced.is_elastic)
        self._sums = itertools.count(_KEYS_PER_SUM, _KEYS_PER_SUM)
        self._hint = gpus.way_to_sum(self._sums_on, os.environ)
        with tf.init_scope(), tf.device(self._sums_on):
            # Sums need one order on all devices, and sharing a resource gives it.
            self._order = tf.Variable(0.0, trainable=False)
        with tf.init_scope(), tf.device("CPU:0"):
            self._seconds = tf.Variable(0, trainable=False, dtype=tf.float64)
        self._is_timed = self._is_rehearsing = False
        # What a sum has raised, of which TensorFlow passes on only the text.
        self._failure: Exception | None = None

    @property
    def place(self) -> tuple[int, int]:
        """The rank and the size."""
        return self._ring.place if self._ring else self._place

    def seconds(self) -> float:
        """How long it has waited for sums so far, each from when all of its own parts were made."""
        return float(self._seconds.numpy()) if self._is_timed else 0

    @contextmanager
    def calling(self) -> Iterator[None]:
        """For a call of a graph with sums. A lost peer is a `RegroupedError`."""
        try:
            yield
        except tf.errors.OpError as error:
            failure, self._failure = self._failure, None
            if failure:
                raise failure from None
            if self._tasks and not self._ring and isinstance(error, startup.LOST_PEER):
                self._tasks.end()  # TensorFlow's collectives cannot start again.
                self._tasks.check()
            raise

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """For a call that is made only to have its graph optimised. Its first sum fails."""
        self._is_rehearsing = True
        try:
            yield
        finally:
            self._is_rehearsing = False

    def after_sums(self) -> Any:
        """In a graph: a tensor that is there once all sums so far have completed."""
        return self._order.read_value()

    def _timed(self, exchange: Callable[[], list[Any]], own: Sequence[Any]) -> list[Any]:
        if not (self.is_shared and own) or tf.executing_eagerly():
            return exchange()
        results, seconds = step_timing.timed(exchange, after=own)
        self._seconds.assign_add(seconds, read_value=False)
        self._is_timed = True
        return list(results)

    def sum(self, tensors: Sequence[Any]) -> list[Any]:
        """Each has one shape in all members. Small ones share a message."""
        own = [tf.convert_to_tensor(tensor) for tensor in tensors]
        return self._timed(lambda: self._sum_in_buckets(list(own)), own)

    def _sum_in_buckets(self, results: list[Any]) -> list[Any]:
        for places in _buckets(results):
            parts, label = [results[at] for at in places], len(results) << 32 | places[0]
            if len(parts) == 1:
                total = self._sum(tf.reshape(parts[0], [-1]), label)
                results[places[0]] = _like(total, parts[0])
                continue
            total = self._sum(tf.concat([tf.reshape(part, [-1]) for part in parts], 0), label)
            totals = tf.split(total, tf.stack([tf.size(part) for part in parts]))
            for at, part, piece in zip(places, parts, totals, strict=True):
                results[at] = _like(piece, part)
        return results

    def table(self, rows: Any, first: Any, size: Any) -> Any:
        """A matrix of `size` rows, of which this member gives those from the `first` on."""
        count = rows.shape[0] or tf.shape(rows)[0]
        (table,) = self.sum([tf.pad(rows, [[first, size - first - count], [0, 0]])])
        return tf.ensure_shape(table, [None, rows.shape[1]])

    def _sum(self, flat: Any, label: int) -> Any:
        if not self.is_shared:
            return flat
        wide = tf.float32 if flat.dtype.is_floating else tf.int64
        own = flat if flat.dtype in _SUMMABLE else tf.cast(flat, wide)
        with tf.device(self._sums_on):
            if not self._ring:
                return tf.cast(self._by_tensorflow(own, next(self._sums)), flat.dtype)
            given = [own, self._order.read_value()]
            total = tf.numpy_function(lambda x, _: self._by_ring(x, label), given, own.dtype)
            with tf.control_dependencies([total]):
                self._order.assign(0.0, read_value=False)
            # Or a tape would take the gradient through a sum for zero.
            total = tf.raw_ops.PreventGradient(input=total, message="a sum over tasks has none")
        return tf.cast(tf.ensure_shape(total, own.shape), flat.dtype)

    def _by_ring(self, own: Any, label: int) -> Any:
        assert self._ring
        thread_state.keep()
        try:
            if self._is_rehearsing:
                raise RegroupedError
            return self._ring.sum(np.asarray(own), label)
        except RegroupedError as error:
            self._failure = error
            raise

    def _by_tensorflow(self, own: Any, key: int) -> Any:
        if own.shape.is_fully_defined():
            return self._collective(own, key)
        # A key may only ever carry one shape.
        size, powers = (
            tf.size(own, tf.int64),
            tf.constant([2**n for n in range(_KEYS_PER_SUM)], tf.int64),
        )
        exponent = tf.reduce_sum(tf.cast(powers < size, tf.int32))
        return self._collective(tf.pad(own, [[0, powers[exponent] - size]]), key + exponent)[:size]

    def _collective(self, own: Any, key: Any) -> Any:
        return tf.raw_ops.CollectiveReduceV2(
            input=own,
            group_size=self._place[1],
            group_key=self._key,
            instance_key=key,
            ordering_token=[self._order.handle],
            merge_op="Add",
            final_op="Id",
            communication_hint=self._hint,
            max_subdivs_per_device=_MAX_RINGS,
        )
