"""Real queues, for the input functions that cannot be lifted onto `tf.data`."""

from typing import Any

import tensorflow as tf

from qnd.errors import UserError
from qnd.inputs.source import Source

v1 = tf.compat.v1


def read(source: Source) -> Any:
    filename_queue = v1.train.string_input_producer(
        source.own_files,
        num_epochs=None if source.is_training else 1,
        shuffle=source.is_training,
        capacity=source.filename_capacity,
    )
    return batch(source, source.call(filename_queue))


def batch(source: Source, example: Any) -> Any:
    tensors = tf.nest.flatten(example)
    if not all(tf.is_tensor(tensor) for tensor in tensors):
        raise UserError(
            "an input function must return tensors, or take filenames and return a "
            f"tf.data.Dataset; this one returned {type(example).__name__}"
        )
    if not source.batch_inputs:
        return example
    size, capacity = source.batch_size, source.example_capacity
    if source.is_training and all(tensor.shape.is_fully_defined() for tensor in tensors):
        batched = v1.train.shuffle_batch(tensors, size, capacity + size, capacity // 2)
    else:
        batched = v1.train.batch(
            tensors,
            size,
            capacity=capacity + size,
            dynamic_pad=True,
            allow_smaller_final_batch=True,
        )
    return tf.nest.pack_sequence_as(example, tf.nest.flatten(batched))
