"""Real queues, for the input functions that cannot be converted to `tf.data`."""

import os
from typing import Any

import tensorflow as tf

from qnd.inputs import remote_files
from qnd.inputs.source import Source
from qnd.process.errors import UserError

v1 = tf.compat.v1


def read(source: Source) -> Any:
    _check_graph()
    filename_queue = v1.train.string_input_producer(
        [os.fsencode(file) for file in source.files_of(source.shard, source.shards)],
        num_epochs=source.epochs,
        shuffle=source.shuffles and not source.shares_by_record(source.shards),
        seed=source.seed,
        capacity=source.filename_capacity,
    )
    if source.is_stored:
        path = remote_files.queued_path_of(filename_queue.dequeue())
        filename_queue = tf.queue.FIFOQueue(1, [tf.string], shapes=[()])
        v1.train.add_queue_runner(
            v1.train.QueueRunner(filename_queue, [filename_queue.enqueue(path)])
        )
    return batch(source, source.call(filename_queue))


def batch(source: Source, example: Any) -> Any:
    tensors = tf.nest.flatten(example)
    if not all(tf.is_tensor(tensor) for tensor in tensors):
        raise UserError(
            "an input function must return tensors, a tf.data.Dataset, NumPy arrays, a pandas "
            f"frame or a generator; this one returned {type(example).__name__}"
        )
    _check_graph()
    if not source.batch_inputs:
        return example
    size, capacity = source.batch_size, source.example_capacity
    # More threads would mix up the order, which inference and sharing by record depend on.
    threads = (
        source.threads if source.shuffles and not source.shares_by_record(source.shards) else 1
    )
    options = {"keep_input": _is_own(source), "batch_size": size, "capacity": capacity + size}
    options |= {"num_threads": threads, "allow_smaller_final_batch": True}
    if source.shuffles and all(tensor.shape.is_fully_defined() for tensor in tensors):
        batched = v1.train.maybe_shuffle_batch(
            tensors, min_after_dequeue=capacity // 2, seed=source.seed, **options
        )
    else:
        batched = v1.train.maybe_batch(tensors, dynamic_pad=True, **options)
    return tf.nest.pack_sequence_as(example, tf.nest.flatten(batched))


def _is_own(source: Source) -> Any:
    if not source.shares_by_record(source.shards):
        return True
    collections = [v1.GraphKeys.LOCAL_VARIABLES]
    seen = v1.Variable(-1, dtype=tf.int64, trainable=False, collections=collections)
    return tf.equal(seen.assign_add(1) % source.shards, source.shard)


def _check_graph() -> None:
    if v1.executing_eagerly_outside_functions():
        raise UserError(
            "a Keras model cannot read from queues: have the input function make one "
            "reader.read(filename_queue), or take filenames and return a tf.data.Dataset"
        )
