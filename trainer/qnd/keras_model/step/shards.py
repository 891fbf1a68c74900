"""The shares of a batch that this process computes, and how they meet those of the others."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from qnd.distributed.all_reduce import Communicator


@dataclass(frozen=True)
class Share:
    """Of a batch of `rows`, the `count` from the `first` on. It has at least one.

    Each is a tensor or a number. Sums on numbers cost no operations, which are slow to make.
    """

    first: Any
    count: Any
    rows: Any
    device: str = ""

    @classmethod
    def even(cls, rows: Any, rank: int, size: int) -> "Share":
        first, end = ((each * rows + size - 1) // size for each in (rank, rank + 1))
        return cls(first, end - first, rows)

    def of_shape(self, shape: Any, axis: int) -> Any:
        """The share's shape, for a whole's. What is unknown, -1, stays so."""
        if shape.shape.rank == 0:
            return shape
        known = [tf.get_static_value(each) for each in (shape, self.rows, self.count)]
        if all(each is not None for each in known):
            sizes, rows, count = (np.asarray(each).tolist() for each in known)
            own = [x // rows * count if n == axis and x > 0 else x for n, x in enumerate(sizes)]
            return tf.constant(own, shape.dtype)
        rows, count = (tf.cast(each, shape.dtype) for each in (self.rows, self.count))
        is_split = tf.equal(tf.range(tf.size(shape)), axis) & (shape > 0)
        return tf.where(is_split, shape // rows * count, shape)

    def whole_shape(self, own: Any, axis: int) -> Any:
        if own.shape.is_fully_defined():
            sizes = list(own.shape)
            sizes[axis] = sizes[axis] // self.count * self.rows
            return tf.stack(sizes)
        shape = tf.shape(own)
        is_split = tf.equal(tf.range(tf.size(shape)), axis)
        return tf.where(is_split, shape // self.count * self.rows, shape)

    def take(self, whole: Any, axis: int, blocks: int, *, may_broadcast: bool) -> Any:
        """If the axis `may_broadcast`, it may be 1 long, and is then left as it is."""

        def take(tensor: Any, axis: int) -> Any:
            unit = (size := _size(tensor, axis)) // self.rows
            first, count = unit * self.first, unit * self.count
            if may_broadcast and tf.is_tensor(size):
                count = tf.where(tf.equal(size, 1), 1, count)
            elif may_broadcast and size == 1:
                return tensor
            return tensor[(*[slice(None)] * axis, slice(first, first + count))]

        return _by_blocks(take, whole, axis, blocks)

    def pad(self, own: Any, axis: int, blocks: int) -> Any:
        """With zeros for the other shares, so that the sum of all is the whole."""

        def pad(tensor: Any, axis: int) -> Any:
            unit = _size(tensor, axis) // self.count
            around = [self.first * unit, (self.rows - self.first - self.count) * unit]
            return tf.pad(
                tensor, [around if n == axis else [0, 0] for n in range(tensor.shape.rank)]
            )

        return _by_blocks(pad, own, axis, blocks)


def _size(tensor: Any, axis: int) -> Any:
    known = None if tensor.shape.rank is None else tensor.shape[axis]
    return tf.shape(tensor)[axis] if known is None else known


def _by_blocks(change: Callable[[Any, int], Any], tensor: Any, axis: int, blocks: int) -> Any:
    if blocks == 1:
        return change(tensor, axis)
    before, size, after = (
        tf.unstack(tf.shape(tensor))[each] for each in (slice(axis), axis, slice(axis + 1, None))
    )
    blocks = tf.where(tf.equal(size, 1), 1, blocks)
    changed = change(tf.reshape(tensor, [*before, blocks, size // blocks, *after]), axis + 1)
    return tf.reshape(changed, [*before, blocks * tf.shape(changed)[axis + 1], *after])


@dataclass(frozen=True)
class LocalShares:
    shares: Sequence[Share]
    # Over the processes, if this one does not have all shares.
    sum: Callable[[Sequence[Any]], list[Any]] = list
    # Gives a tensor that is there once all of those sums so far have completed.
    after_sums: Callable[[], Any] = lambda: tf.constant(0)

    @classmethod
    def of(cls, member: Communicator, share: Share) -> "LocalShares":
        return cls([share], member.sum, member.after_sums)

    def totals(self, terms: Sequence[Sequence[Any]]) -> list[Any]:
        """For each tensor, given by its term in each of this process's shares."""
        return self.sum([each[0] if len(each) == 1 else tf.add_n(list(each)) for each in terms])
