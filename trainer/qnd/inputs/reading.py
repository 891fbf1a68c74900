"""Reading an input inside a graph, whether it is a dataset or runs on queues."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from qnd.inputs.tuning import tuned

v1 = tf.compat.v1


def next_batch(returned: Any) -> tuple[Any, list[Any]]:
    """A batch's tensors, and what must run before the first, apart from the graph's usual."""
    if not isinstance(returned, tf.data.Dataset):
        return returned, []
    iterator = v1.data.make_initializable_iterator(tuned(returned))
    return iterator.get_next(), [iterator.initializer]


@contextmanager
def running_queues(session: Any, initializers: list[Any]) -> Iterator[Callable[[], None]]:
    """Start the input. Call what this yields at its end: it raises if a queue's thread did."""
    graph = session.graph
    local_variables = graph.get_collection(v1.GraphKeys.LOCAL_VARIABLES)
    tables = graph.get_collection(v1.GraphKeys.TABLE_INITIALIZERS)
    for ops in ([variable.initializer for variable in local_variables], tables, initializers):
        if ops:
            session.run(ops)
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
