"""Cuts and joins batches, whose tensors may be dense, ragged or sparse."""

import json
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from qnd.distributed import messages

IN_TURN = (
    "the replicas' batches differ in more than their rows, so they make no single batch: "
    "each is split in a step of its own"
)
_SEPARATOR = b"\n"


def first_rows(batch: Any, count: int, rows: int) -> Any:
    """Of each tensor that has so many `rows`."""

    def cut(x: Any) -> Any:
        if not (_has_rows(x) and x.shape[0] == rows):
            return x
        if isinstance(x, tf.SparseTensor):
            return tf.sparse.slice(x, [0] * x.shape.rank, [count, *x.dense_shape[1:]])
        return x[:count]

    return tf.nest.map_structure(cut, batch)


def joined(batches: Sequence[Any]) -> Any:
    """One batch with the rows of all. Shorter rows are padded with zeros, as by `padded_batch`."""

    def join(*parts: Any) -> Any:
        if len(parts) == 1 or not _has_rows(parts[0]):
            return parts[0]
        if isinstance(parts[0], tf.SparseTensor):
            return tf.sparse.concat(0, list(parts), expand_nonconcat_dims=True)
        if isinstance(parts[0], tf.RaggedTensor) or _have_one_width(parts):
            return tf.concat(parts, 0)
        widest = tf.reduce_max([tf.shape(each) for each in parts], 0)
        blank = tf.zeros([], parts[0].dtype)

        def padded(x: Any) -> Any:
            more = [
                0 if n == 0 or (size and not tf.executing_eagerly()) else widest[n] - tf.shape(x)[n]
                for n, size in enumerate(x.shape)
            ]
            return tf.pad(x, [[0, each] for each in more], constant_values=blank)

        return tf.concat(list(map(padded, parts)), 0)

    return tf.nest.map_structure(join, *batches)


def can_join(batches: Sequence[Any]) -> bool:
    """Whether they make one batch with no padding. They may also be specs."""
    return all(map(_has_one_count, batches)) and all(
        _have_one_width(parts) and parts[0].shape.rank != 0
        for parts in zip(*map(tf.nest.flatten, batches), strict=True)
        if isinstance(parts[0], tf.Tensor | tf.TensorSpec)
    )


def from_all_tasks(tasks: messages.Adder, own: Sequence[Any], spec: Any) -> list[Any]:
    """The batches that each task gives, by rank."""
    parts = [tf.io.serialize_tensor(x).numpy() for x in tf.nest.flatten(own, True) if x is not None]
    message = json.dumps([len(own), list(map(len, parts))]).encode() + _SEPARATOR + b"".join(parts)
    return [batch for each in messages.all_gather(tasks, message) for batch in _parsed(each, spec)]


def _parsed(message: bytes, spec: Any) -> list[Any]:
    head, _, content = message.partition(_SEPARATOR)
    (count, lengths), at = json.loads(head), 0
    specs, flat = [spec] * count, list[Any]()
    for each in tf.nest.flatten(specs, expand_composites=True):
        if not isinstance(each, tf.TensorSpec):
            flat.append(None)
            continue
        at += (length := lengths.pop(0))
        flat.append(tf.io.parse_tensor(content[at - length : at], each.dtype))
    return list(tf.nest.pack_sequence_as(specs, flat, expand_composites=True))


def _has_rows(x: Any) -> bool:
    return isinstance(x, tf.Tensor | tf.RaggedTensor | tf.SparseTensor) and x.shape.rank != 0


def _has_one_count(batch: Any) -> bool:
    """Where tensors differ in rows, as a graph's nodes and labels do, one may index another."""
    shapes = [each.shape for each in tf.nest.flatten(batch) if hasattr(each, "shape")]
    return len({each[0] for each in shapes if each.rank} - {None}) <= 1


def _have_one_width(parts: Sequence[Any]) -> bool:
    widths = [each.shape[1:] for each in parts if each.shape.rank != 0]
    return all(each.is_fully_defined() and each == widths[0] for each in widths)
