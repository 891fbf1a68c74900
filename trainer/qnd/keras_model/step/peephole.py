"""Quicker ways to compute what a few common operations give, which TensorFlow does not find."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from qnd.keras_model.step import warping
from qnd.keras_model.step.graph import Node
from qnd.keras_model.step.propagation import LayoutPlan
from qnd.runtime import operations

# For a smaller image, a call of XLA costs about what it saves.
_LEAST_PIXELS = 64 * 64


def optimised(plan: LayoutPlan, node: Node, inputs: Sequence[Any]) -> list[Any]:
    """The node's outputs on a share. Empty if there is no better way."""
    way = {
        "ImageProjectiveTransformV3": _warped,
        "Mul": _scaled_filter,
        "ReluGrad": _masked_maxima,
        "ReverseV2": _mirrored,
        "SelectV2": _chosen_rows,
    }.get(node.type)
    return way(plan, node, inputs) if way else []


def _scaled_filter(plan: LayoutPlan, node: Node, inputs: Sequence[Any]) -> list[Any]:
    """A fixed factor for each channel, as in batch normalisation outside training.

    It goes into the convolution before it, and TensorFlow then fuses what follows.
    """
    (result, factor), convolution = node.inputs, inputs[0].op
    if convolution.type != "Conv2D" or result.dtype != tf.float32 or plan.graph.readers[result] > 1:
        return []
    facts, channels = plan.facts[factor], (plan.facts[result].dims or (None,))[-1]
    is_by_channel = facts.dims in [(*[1] * rank, channels) for rank in range(4)]
    if not (is_by_channel and facts.is_early and convolution.get_attr("data_format") == b"NHWC"):
        return []
    images, filters = convolution.inputs
    return list(operations.copy(convolution, [images, filters * inputs[1]]).outputs)


def _masked_maxima(plan: LayoutPlan, node: Node, inputs: Sequence[Any]) -> list[Any]:
    """A ReLU before max pooling. Only the maxima get a gradient, so only they need its mask."""
    (gradient, features), spreading = node.inputs, inputs[0].op
    if spreading.type != "MaxPoolGrad" or plan.graph.readers[gradient] > 1:
        return []
    if not gradient.node or gradient.node.inputs[0] is not features:
        return []
    images, maxima, above = spreading.inputs
    masked = tf.raw_ops.ReluGrad(gradients=above, features=maxima)
    return list(operations.copy(spreading, [images, maxima, masked]).outputs)


def _chosen_rows(plan: LayoutPlan, node: Node, inputs: Sequence[Any]) -> list[Any]:
    """One choice for each row, as in a random flip. The older kernel copies whole rows."""
    choices, first, second = (plan.facts[each].dims for each in node.inputs)
    if not (first and first == second and choices == (first[0], *[1] * (len(first) - 1))):
        return []
    return [tf.raw_ops.Select(condition=tf.reshape(inputs[0], [-1]), x=inputs[1], y=inputs[2])]


def _mirrored(plan: LayoutPlan, node: Node, inputs: Sequence[Any]) -> list[Any]:
    """Images from left to right. The kernel copies whole pixels only if there are three axes."""
    images, axes = inputs[0], plan.facts[node.inputs[1]].elements
    if not (_are_images(images) and axes in ([2], [-2])):
        return []
    lines = tf.reverse(tf.reshape(images, [-1, *images.shape[2:]]), [1])
    return [tf.reshape(lines, [-1, *images.shape[1:]])]


def _warped(_: LayoutPlan, node: Node, inputs: Sequence[Any]) -> list[Any]:
    (images, transforms, _, fill), made = inputs, node.outputs[0]
    mode, is_bilinear = node.attr("fill_mode"), node.attr("interpolation") == b"BILINEAR"
    if not (_are_images(images) and _are_images(made) and made.dtype == tf.float32):
        return []
    height, width = made.shape[1:3]
    is_quicker = height * width >= _LEAST_PIXELS and not tf.config.get_visible_devices("GPU")
    if not (is_quicker and is_bilinear and mode in warping.FILL_MODES):
        return []
    return [warping.warped(images, transforms, (height, width), mode, fill)]


def _are_images(tensor: Any) -> bool:
    """Of one size, which is known."""
    return bool(tensor.shape.rank == 4 and all(tensor.shape[1:]))
