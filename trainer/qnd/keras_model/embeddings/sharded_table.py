"""The variable that stands for one table whose rows lie on the ps, or on a disk."""

import functools
from typing import Any

import keras
import tensorflow as tf

from qnd.adapter.handle_variable import HandleVariable
from qnd.runtime import large_tables
from qnd.storage import tensor_slices

_initializers = keras.initializers
# Each value is drawn alike, whatever the shape.
_BY_VALUE = (
    *(_initializers.RandomUniform, _initializers.RandomNormal, _initializers.TruncatedNormal),
    *(_initializers.Zeros, _initializers.Ones, _initializers.Constant),
)


class ShardedTable(HandleVariable):
    """Its handle is what gradients are for, and has no value."""

    def __init__(self, place: Any, name: str, initializer: Any, *, trainable: bool) -> None:
        self.place, self.spec = place, place.spec
        self._first_values = initializer
        # Whether a step has been traced that reads all of it, or that gets no gradient for it.
        self.is_needed_whole = False
        # The graph of the step that is being traced.
        self.step: Any = None
        with tf.init_scope(), tf.device(getattr(place, "devices", ["CPU:0"])[0]):
            super().__init__(self.spec, name, trainable=trainable)

    def fill(self) -> None:
        """Draws its first values, unless it has been given any."""
        initializer, spec = self._first_values, self.spec
        if initializer is None:
            return
        self._first_values = None
        with tf.init_scope(), tf.device("CPU:0"):
            if tensor_slices.bytes_of(spec) <= large_tables.WHOLE_BYTES or not _is_by_value(
                initializer
            ):
                tensor_slices.assign(self, initializer(tuple(spec.shape), dtype=spec.dtype.name))
                return
            for number, span in enumerate(tensor_slices.spans(spec)):
                draw = _reseeded(initializer, number)
                self.write(span, draw((len(span), *spec.shape[1:]), dtype=spec.dtype.name))

    def read(self, span: range) -> Any:
        self.fill()
        return self.place.read(span)

    def write(self, span: range, rows: Any) -> None:
        self._first_values = None
        self.place.write(span, rows)

    def whole(self) -> Any:
        if tf.executing_eagerly():
            return tf.concat([self.read(span) for span in tensor_slices.spans(self.spec)], 0)
        self.is_needed_whole = True
        return self.place.gather(tf.range(self.spec.shape[0]))

    def assign(self, value: Any, *more: Any, **named: Any) -> Any:
        if not tf.executing_eagerly():
            return super().assign(value, *more, **named)
        tensor_slices.assign(self, value)
        return self

    def sparse_read(self, indices: Any, name: str | None = None) -> Any:
        ids = tf.convert_to_tensor(indices)
        if tf.executing_eagerly():
            self.fill()
        # A tape cannot see into a branch, a loop or another function.
        self.is_needed_whole |= self.step not in (None, tf.compat.v1.get_default_graph())

        def gradient(above: Any) -> list[Any]:
            values = tf.reshape(tf.convert_to_tensor(above), [-1, *self.spec.shape[1:]])
            shape = tf.constant(self.spec.shape.as_list(), tf.int64)
            return [tf.IndexedSlices(values, tf.reshape(ids, [-1]), shape)]

        return self.passing_back(functools.partial(self.place.gather, ids), gradient)

    def scatter_add(self, sparse_delta: Any) -> None:
        self.place.scatter("scatter_add", sparse_delta.indices, sparse_delta.values)

    def scatter_update(self, sparse_delta: Any) -> None:
        self.place.scatter("scatter_update", sparse_delta.indices, sparse_delta.values)


def _is_by_value(initializer: Any) -> bool:
    is_one_number = isinstance(getattr(initializer, "value", 0), int | float)
    return type(initializer) in _BY_VALUE and is_one_number


def _reseeded(initializer: Any, number: int) -> Any:
    """With one seed, each piece would hold the same numbers."""
    if not isinstance(seed := getattr(initializer, "seed", None), int):
        return initializer
    return type(initializer).from_config(initializer.get_config() | {"seed": seed + number})
