"""Reading an input inside a graph, whether it is a dataset or runs on queues."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import tensorflow as tf

from qnd.inputs.tuning import tuned

v1 = tf.compat.v1


@contextmanager
def iterating(dataset: Any) -> Iterator[Any]:
    """Outside a graph: an iterator that may be left before its end.

    Python would destroy it while holding the lock that a thread which reads ahead may need to
    finish a Python function, and both would wait for ever. An operation does not hold that lock.
    """
    iterator = iter(dataset)
    try:
        yield iterator
    finally:
        with suppress(tf.errors.OpError):
            _restart(iterator, tuned(dataset.take(0)))


def _restart(iterator: Any, dataset: Any) -> None:
    (handle,) = tf.nest.flatten(iterator, expand_composites=True)
    with tf.device(handle.device):
        tf.raw_ops.MakeIterator(dataset=tf.data.experimental.to_variant(dataset), iterator=handle)


def next_batch(returned: Any) -> tuple[Any, list[Any]]:
    """A batch's tensors, and what must run before the first, apart from the graph's usual."""
    if not isinstance(returned, tf.data.Dataset):
        return returned, []
    iterator = v1.data.make_initializable_iterator(tuned(returned))
    return iterator.get_next(), [iterator.initializer]


@contextmanager
def running_queues(
    session: Any, initializers: list[Any], fill_tables: Callable[[], None] | None = None
) -> Iterator[Callable[[], None]]:
    """Start the input. Call what this yields at its end: it raises if a queue's thread did."""
    graph = session.graph
    local_variables = graph.get_collection(v1.GraphKeys.LOCAL_VARIABLES)
    session.run([variable.initializer for variable in local_variables])
    if fill_tables:
        fill_tables()
    else:
        session.run(graph.get_collection(v1.GraphKeys.TABLE_INITIALIZERS))
    session.run(initializers)
    coordinator = tf.train.Coordinator()
    threads: list[threading.Thread] = []
    for runner in graph.get_collection(v1.GraphKeys.QUEUE_RUNNERS):
        threads += runner.create_threads(session, coordinator, daemon=True, start=True)
    try:
        yield coordinator.raise_requested_exception
    finally:
        coordinator.request_stop()
        for thread in threads:
            thread.join(timeout=1)


def batch_size_of(batch: Any) -> Any:
    for tensor in tf.nest.flatten(batch):
        if isinstance(tensor, tf.RaggedTensor):
            return tensor.nrows(tf.int32)
        if tf.is_tensor(tensor) and tensor.shape.rank != 0:
            return tf.shape(tensor)[0]
    return tf.constant(1)
