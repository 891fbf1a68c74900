"""Emits a graph with stateless twins of the random operations whose streams cannot be reached.

Their numbers are not the kernels', so this is for an input's noise and not for a step's.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from qnd.keras_model.step.emitter import Emitter
from qnd.keras_model.step.graph import Node
from qnd.keras_model.step.shards import LocalShares

_BOX_OPTIONS = (
    "aspect_ratio_range",
    "area_range",
    "max_attempts",
    "use_image_if_no_bounding_boxes",
)


def _shape_of_all(shape: Any, parameters: Any) -> Any:
    return tf.concat([shape, tf.shape(parameters, shape.dtype)], 0)


def _gamma(_: Node, seed: Any, shape: Any, alpha: Any) -> Any:
    shape = _shape_of_all(shape, alpha)
    return [tf.raw_ops.StatelessRandomGammaV2(shape=shape, seed=seed, alpha=alpha)]


def _poisson(node: Node, seed: Any, shape: Any, rate: Any) -> Any:
    shape, dtype = _shape_of_all(shape, rate), node.outputs[0].dtype
    return [tf.raw_ops.StatelessRandomPoisson(shape=shape, seed=seed, lam=rate, dtype=dtype)]


def _categorical(node: Node, seed: Any, logits: Any, count: Any) -> Any:
    return [tf.random.stateless_categorical(logits, count, seed, node.outputs[0].dtype)]


def _box(node: Node, seed: Any, size: Any, boxes: Any, covered: Any) -> Any:
    options = {name: node.attr(name) for name in _BOX_OPTIONS}
    return tf.image.stateless_sample_distorted_bounding_box(size, boxes, seed, covered, **options)


TWINS: dict[str, Callable[..., Sequence[Any]]] = {
    "RandomGamma": _gamma,
    "RandomPoissonV2": _poisson,
    "Multinomial": _categorical,
    "SampleDistortedBoundingBoxV2": _box,
}


class TwinEmitter(Emitter):
    def __init__(self, counters: Any, streams: Sequence[Node]) -> None:
        """`counters` has a place for each of the `streams`, in their order."""
        super().__init__(LocalShares([]), counters)
        self._places = {node: at for at, node in enumerate(streams)}

    def _whole_node(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        if node.bodies and any(each.type in TWINS for each in node.nested()):
            return self._whole_control_flow(node, inputs)
        if node.type not in TWINS:
            return super()._whole_node(node, inputs)
        at, counters = self._places[node], self._counters
        place = counters.read_value()[at]
        counters.assign_add(tf.one_hot(at, counters.shape[0], dtype=tf.int64), read_value=False)
        first, second = node.attr("seed"), node.attr("seed2")
        own = (first << 31) + second if first or second else -1 - at
        return TWINS[node.type](node, tf.stack([place, own % 2**63]), *inputs)
