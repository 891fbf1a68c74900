"""Where the rows of a table lie that is too large for one task: over all ps, or on its disk."""

import functools
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from qnd.adapter import keras_embeddings
from qnd.process import supervisor_link
from qnd.storage import files, tensor_slices

# Below this, updating a whole table costs less than picking its rows.
LARGE_BYTES = 4 << 20
# From this size a table is split over the ps.
SPLIT_BYTES = 64 << 20
# Up to this size a task may hold it whole for a while: to draw its first values as one machine
# does, and to evaluate.
WHOLE_BYTES = 1 << 30
LAZY_FLAG = "--lazy_updates"


def split_over(name: str, spec: Any, count: int) -> str:
    return f"the {spec.shape[0]:,} rows of {name} are split over {count} ps"


def updated_whole(optimizer: Any, name: str, table: Any, slots: int, way_out: str | None) -> str:
    megabytes = tensor_slices.bytes_of(table) * (1 + slots) / 1e6
    lazy = f"; {way_out} does that for this one too, and changes the result" if way_out else ""
    return (
        f"{type(optimizer).__name__}, as it is set, updates all {table.shape[0]:,} rows of "
        f"{name} in each step ({megabytes:,.0f} MB with its slots). Plain SGD and Adagrad "
        f"update only a batch's rows{lazy}"
    )


def kept_whole(name: str, spec: Any) -> str:
    return (
        f"the {spec.shape[0]:,} rows of {name} stay on one ps, since the step does more with the "
        "model's large tables than look rows up and update them with a standard optimizer"
    )


class Shards:
    """Row i is in shard i % n, since tables often begin with the rows that are used most."""

    def __init__(self, spec: Any, devices: Sequence[str], make: Callable[[Any, int], Any]) -> None:
        """`make` gives a variable from a function for its memory, and the shard's number."""
        self.spec, self.devices, self.variables = spec, devices, []
        for number, device in enumerate(devices):
            shape = [len(range(number, spec.shape[0], len(devices))), *spec.shape[1:]]
            # All rows are written before training. Zeros would be held twice for a moment.
            blank = functools.partial(tf.raw_ops.Empty, shape=shape, dtype=spec.dtype)
            with tf.device(device):
                self.variables.append(make(blank, number))

    def split(self, ids: Any, *per_id: Any) -> list[tuple[Any, ...]]:
        """For each shard: its own numbers for its rows among these, and what goes with them."""
        count = len(self.variables)
        owners = tf.cast(ids % count, tf.int32)
        columns = (tf.dynamic_partition(each, owners, count) for each in (ids // count, *per_id))
        return list(zip(*columns, strict=True))

    def gather(self, ids: Any) -> Any:
        flat = tf.reshape(ids, [-1])
        own, indices = zip(*self.split(flat, tf.range(tf.size(flat))), strict=True)
        parts = []
        for device, variable, numbers in zip(self.devices, self.variables, own, strict=True):
            with tf.device(device):
                parts.append(tf.gather(variable, numbers))
        return _shaped(tf.dynamic_stitch(indices, parts), ids, self.spec)

    def scatter(self, method: str, ids: Any, rows: Any) -> list[Any]:
        """By a variable's method of this name. Gives what must run, in a graph."""
        done = []
        parts = zip(self.devices, self.variables, self.split(ids, rows), strict=True)
        for device, variable, (numbers, values) in parts:
            with tf.device(device):
                result = getattr(variable, method)(tf.IndexedSlices(values, numbers))
            done += [] if tf.executing_eagerly() else [result.op]
        return done

    def read(self, span: range) -> Any:
        with tf.device("CPU:0"):
            return self.gather(tf.range(span.start, span.stop, dtype=tf.int64))

    def write(self, span: range, rows: Any) -> None:
        with tf.device("CPU:0"):
            self.scatter("scatter_update", tf.range(span.start, span.stop, dtype=tf.int64), rows)


class OnDisk:
    """For a task that only looks rows up. They stay in a file of its own, and not in memory."""

    def __init__(self, spec: Any) -> None:
        self.spec, self._folder = spec, supervisor_link.temporary_folder()
        self._path = os.path.join(self._folder.name, "rows")
        self._row_bytes = spec.shape[1:].num_elements() * spec.dtype.size

    def gather(self, ids: Any) -> Any:
        rows = tf.numpy_function(self._look_up, [tf.reshape(ids, [-1])], self.spec.dtype)
        return _shaped(rows, ids, self.spec)

    def _look_up(self, ids: Any) -> Any:
        distinct, indices = np.unique(ids, return_inverse=True)
        for odd in distinct[(distinct < 0) | (distinct >= self.spec.shape[0])][:1]:
            raise ValueError(f"the index {odd} is not in [0, {self.spec.shape[0]})")
        size = self._row_bytes
        with open(self._path, "rb") as file:
            rows = b"".join(os.pread(file.fileno(), size, at * size) for at in distinct.tolist())
        return np.frombuffer(rows, self.spec.dtype.as_numpy_dtype).reshape(
            len(distinct), *self.spec.shape[1:]
        )[indices]

    def read(self, span: range) -> Any:
        return self._look_up(np.arange(span.start, span.stop))

    def write(self, span: range, rows: Any) -> None:
        with files.writing(self._path), open(self._path, "r+b" if span.start else "wb") as file:
            file.seek(span.start * self._row_bytes)
            file.write(np.asarray(rows).tobytes())


def _shaped(rows: Any, ids: Any, spec: Any) -> Any:
    rows = tf.reshape(rows, tf.concat([tf.shape(ids), tf.constant([*spec.shape[1:]], tf.int32)], 0))
    rows.set_shape(ids.shape.concatenate(spec.shape[1:]))
    return rows


def looking_up_rows() -> AbstractContextManager[Any]:
    """For a block that calls Keras, which would read a whole table to look up a row."""
    return keras_embeddings.taking_rows(tf.autograph.experimental.do_not_convert(_take))


def _take(original: Callable[..., Any], table: Any, indices: Any, axis: int | None = None) -> Any:
    # Under mixed precision its value may be a cast copy.
    is_whole = isinstance(table, keras.Variable) and isinstance(table.value, tf.Variable)
    if not (is_whole and axis == 0 and isinstance(indices, tf.Tensor | tf.RaggedTensor)):
        return original(table, indices, axis=axis)

    def rows(ids: Any) -> Any:
        return tf.gather(table.value, tf.where(ids < 0, ids + table.shape[0], ids))

    return tf.ragged.map_flat_values(rows, indices)
