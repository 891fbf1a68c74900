"""Builds a model without drawing the large weights that a checkpoint is about to replace."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from qnd.adapter import keras_variables
from qnd.process import allocator
from qnd.storage import tensor_slices


def build(make: Callable[[], Any]) -> Any:
    """The model that `make` gives. Its caller must load all of its variables."""
    blank: list[Any] = []

    def value_for(variable: Any, initializer: Any) -> Any:
        spec = tf.TensorSpec(variable.shape, variable.dtype)
        # Other values, such as a table of pretrained ones, may be read as the model is built.
        is_random = hasattr(initializer, "seed") and spec.dtype.is_floating
        if not is_random or tensor_slices.bytes_of(spec) <= tensor_slices.SLICE_BYTES:
            return None
        blank.append(variable)
        # Pages that are never written take no memory.
        return functools.partial(tf.raw_ops.Empty, shape=spec.shape, dtype=spec.dtype, init=False)

    with keras_variables.making_values(value_for):
        model = make()
    if blank:
        allocator.release_freed_memory()
    # One that the model does not list is in no checkpoint, and so needs its first values.
    return model if set(map(id, blank)) <= set(map(id, model.variables)) else make()
