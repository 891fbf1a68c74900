"""Random numbers: a share of a tensor's, and streams whose place can be saved.

TensorFlow's generator, Philox, gives any block of its stream from a key and a counter. A stateful
operation keeps the counter in its kernel, out of reach. Here a variable keeps it, and moves as the
kernel's would, so that the numbers are the same.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from qnd.keras_model.step.graph import Graph, Node
from qnd.keras_model.step.random_ops import DRAW, RESERVE, STATELESS, STREAM
from qnd.keras_model.step.shards import Share

_PHILOX, _AUTO_SELECT = 1, 3
# The blocks that a kernel reserves for each number, and the words of a block.
_RESERVED, _WORDS = 256, 4


def is_shuffle(node: Node) -> bool:
    return bool(node.op.type == "RandomShuffle")


def count_streams(graph: Graph) -> int:
    return sum(node.type == RESERVE for node in graph.all_nodes())


def can_skip(node: Node, algorithm: int | None) -> bool:
    """Whether it takes a fixed count of Philox's words for each number, as its kernel does."""
    is_fixed = not (is_shuffle(node) or "Truncated" in node.op.type)
    is_compiled = node.type != DRAW and (node.in_compiled_step or node.in_compiled_call)
    # XLA has a stream of its own, and takes only these numbers from it in the kernels' order.
    is_plain = node.type == STATELESS["RandomUniform"] and node.outputs[0].dtype == tf.float32
    return is_fixed and (is_plain or not is_compiled) and algorithm in (None, _PHILOX, _AUTO_SELECT)


def reserve(node: Node, given: Any, counters: Any, *, moves_on: bool) -> list[Any]:
    """The key and the counter for this draw."""
    stream = node.attrs[STREAM].i
    if is_shuffle(node):
        swaps = (
            tf.shape(given, tf.int64)[0] - 1 if given.shape.rank != 0 else tf.zeros([], tf.int64)
        )
        blocks = tf.where(tf.size(given) > 1, (swaps + _WORDS - 1) // _WORDS, 0)
    else:
        blocks = tf.reduce_prod(tf.cast(given, tf.int64)) * _RESERVED
    place = counters.read_value()[stream]
    if moves_on:
        counters.assign_add(tf.scatter_nd([[stream]], [blocks], counters.shape), read_value=False)
    seed, second = node.attr("seed"), node.attr("seed2")
    words = [tf.constant([seed], tf.int64), tf.stack([place, second if seed or second else stream])]
    return [tf.bitcast(each, tf.uint64) for each in words]


def draw(node: Node, inputs: Sequence[Any]) -> list[Any]:
    shape, key, counter, *limits = inputs
    state = {"key": key, "counter": counter, "alg": _PHILOX}
    stateless = getattr(tf.raw_ops, STATELESS[node.op.type])
    if limits:
        return [stateless(shape=shape, minval=limits[0], maxval=limits[1], **state)]
    if not is_shuffle(node):
        return [stateless(shape=shape, dtype=node.outputs[0].dtype, **state)]
    if shape.shape.rank == 0:
        return [shape]
    words = stateless(shape=tf.shape(shape)[:1], dtype=tf.uint32, **state)
    order = tf.numpy_function(_fisher_yates, [words], tf.int64, stateful=False)
    return [tf.gather(shape, tf.ensure_shape(order, [None]))]


def _fisher_yates(words: Any) -> Any:
    order = list(range(len(words)))
    for at, word in enumerate(words[:-1].tolist()):
        other = at + word % (len(order) - at)
        order[at], order[other] = order[other], order[at]
    return np.array(order, np.int64)


def draw_share(
    node: Node, inputs: Sequence[Any], share: Share, copy: Callable[..., Any]
) -> list[Any]:
    """Just the numbers that the share's rows have in the whole."""
    shape, key, counter, *rest = inputs
    per_block = _WORDS // 2 if node.outputs[0].dtype.size == 8 else _WORDS
    rows, first, count = (
        tf.cast(x, tf.int64) if tf.is_tensor(x) else x
        for x in (share.rows, share.first, share.count)
    )
    known = tf.get_static_value(shape)
    numbers = tf.reduce_prod(tf.cast(shape, tf.int64)) if known is None else int(np.prod(known))
    first, count = numbers // rows * first, numbers // rows * count
    counter = tf.bitcast(counter, tf.int64)
    skipped = tf.convert_to_tensor([first // per_block], tf.int64)
    counter += tf.scatter_nd([[0]], skipped, tf.shape(counter))
    dropped = first % per_block
    size = tf.cast(tf.convert_to_tensor([dropped + count], tf.int64), shape.dtype)
    (flat,) = copy([size, key, tf.bitcast(counter, tf.uint64), *rest])
    return [tf.reshape(flat[dropped:], share.of_shape(shape, 0))]
