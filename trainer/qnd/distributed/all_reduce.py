"""Sums over replicas, in one process or in many. All that they tell each other is a sum."""

import functools
import itertools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from qnd.adapter import tf_context
from qnd.contracts.engine import EXCHANGE, INPUT, Waits
from qnd.distributed.ring import Ring
from qnd.runtime import gpus, step_timing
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
_rings: list[Ring] = []


def use_ring(ring: Ring) -> None:
    """For the groups, made from now on, that have one member in each task and sum on its CPU."""
    _rings[:] = [ring]


def abort() -> None:
    """From any thread: have the sums under way, and all later ones, fail as for a lost peer."""
    tf_context.abort_collectives()
    for ring in _rings:
        ring.abort()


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
    """One device's part in a group. All members must ask for the same sums in the same order."""

    def __init__(
        self, group: int, rank: int, size: int, device: str, sums_on: str | None = None
    ) -> None:
        self.rank, self.size, self.device = rank, size, device
        self._group, self._sums_on = group, sums_on or device
        self._sums = itertools.count(_KEYS_PER_SUM, _KEYS_PER_SUM)
        self._hint = gpus.way_to_sum(self._sums_on, os.environ)
        with tf.init_scope(), tf.device(self._sums_on):
            # Sums need one order on all devices, and sharing a resource gives it.
            self._order = tf.Variable(0.0, trainable=False)
        with tf.init_scope(), tf.device("CPU:0"):
            self._seconds = tf.Variable(0, trainable=False, dtype=tf.float64)
        self._seconds_now, self._is_timed = 0.0, False
        # Last, since the tasks may connect only as TensorFlow starts.
        is_on_cpu = "GPU" not in self._sums_on
        self._ring = next((each for each in _rings if each.size == size and is_on_cpu), None)

    def seconds(self) -> float:
        """How long it has waited for sums so far, each from when all of its own parts were made."""
        return self._seconds_now + (float(self._seconds.numpy()) if self._is_timed else 0)

    def _timed(self, exchange: Callable[[], list[Any]], own: Sequence[Any]) -> list[Any]:
        if self.size == 1 or not own or tf.executing_eagerly():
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
            parts = [results[at] for at in places]
            if len(parts) == 1:
                total = self._sum(tf.reshape(parts[0], [-1]))
                results[places[0]] = _like(total, parts[0])
                continue
            total = self._sum(tf.concat([tf.reshape(part, [-1]) for part in parts], 0))
            totals = tf.split(total, tf.stack([tf.size(part) for part in parts]))
            for at, part, piece in zip(places, parts, totals, strict=True):
                results[at] = _like(piece, part)
        return results

    def table(self, row: Any) -> Any:
        """Each member's vector, by rank."""
        row = tf.convert_to_tensor(row)
        (table,) = self.sum([tf.scatter_nd([[self.rank]], [row], [self.size, *row.shape])])
        return table

    def sum_now(self, numbers: Any) -> Any:
        """Of integers, outside a graph and without TensorFlow, for a group of whole tasks."""
        own, started = np.asarray(numbers, np.int64), time.monotonic()
        if self.size == 1:
            return own
        assert self._ring
        try:
            return self._ring.sum(own, self._group)
        except OSError as error:
            raise tf.errors.UnavailableError(None, None, f"a peer is lost: {error}") from None
        finally:
            self._seconds_now += time.monotonic() - started

    def table_now(self, *numbers: Any) -> list[list[int]]:
        """Likewise: for each number, what each member has said."""
        table = np.zeros([len(numbers), self.size], np.int64)
        table[:, self.rank] = numbers
        return list(self.sum_now(table).tolist())

    def all_gather(self, content: bytes) -> list[bytes]:
        """Likewise: what each member has given."""
        (lengths,) = self.table_now(len(content))
        ends = list(itertools.accumulate(lengths))
        every = bytearray(ends[-1] + -ends[-1] % 8)
        every[ends[self.rank] - len(content) : ends[self.rank]] = content
        self._sum_in_place(every)
        return [bytes(every[end - size : end]) for end, size in zip(ends, lengths, strict=True)]

    def _sum_in_place(self, content: bytearray) -> None:
        """Each byte is zero in all members but one, so nothing carries."""
        words = np.frombuffer(content, np.int64)
        for at in range(0, len(words), _PIECE_BYTES // 8):
            piece = words[at : at + _PIECE_BYTES // 8]
            piece[:] = self.sum_now(piece)

    def broadcast(self, parts: Sequence[bytes] | None) -> list[bytes]:
        """Likewise: one member gives the parts, and all others give None."""
        count = int(self.sum_now(len(parts or ())))
        lengths = self.sum_now([len(part) for part in parts] if parts else [0] * count).tolist()
        content = bytearray(b"".join(parts) if parts else sum(lengths))
        content += bytes(-len(content) % 8)
        self._sum_in_place(content)
        ends = itertools.accumulate(lengths)
        return [bytes(content[end - size : end]) for end, size in zip(ends, lengths, strict=True)]

    def _sum(self, flat: Any) -> Any:
        if self.size == 1:
            return flat
        wide = tf.float32 if flat.dtype.is_floating else tf.int64
        own, key = flat if flat.dtype in _SUMMABLE else tf.cast(flat, wide), next(self._sums)
        with tf.device(self._sums_on):
            if not self._ring:
                return tf.cast(self._by_tensorflow(own, key), flat.dtype)
            attempt = functools.partial(_try_to_sum, self._ring, self._group << 32 | key)
            given = [own, self._order.read_value()]
            by_ring, is_done = tf.numpy_function(attempt, given, [own.dtype, tf.bool])
            failing = functools.partial(self._collective, own, key)
            total = tf.cond(tf.reshape(is_done, []), lambda: by_ring, failing)
        return tf.cast(tf.ensure_shape(total, own.shape), flat.dtype)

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
            group_size=self.size,
            group_key=self._group,
            instance_key=key,
            ordering_token=[self._order.handle],
            merge_op="Add",
            final_op="Id",
            communication_hint=self._hint,
            max_subdivs_per_device=_MAX_RINGS,
        )


def _try_to_sum(ring: Ring, label: int, own: Any, _turn: Any) -> tuple[Any, bool]:
    """For a lost peer it leaves raising to TensorFlow, whose error has the right code."""
    try:
        return ring.sum(own, label), True
    except OSError:
        tf_context.abort_collectives()
    return np.zeros(0, own.dtype), False
