"""Quicker ways to compute what a few common operations give, which TensorFlow does not find."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from qnd.keras_model.step.graph import Node
from qnd.keras_model.step.propagation import LayoutPlan
from qnd.runtime import operations


def optimised(plan: LayoutPlan, node: Node, inputs: Sequence[Any]) -> list[Any]:
    """The node's outputs on a share. Empty if there is no better way."""
    way = {"Mul": _scaled_filter, "SelectV2": _chosen_rows}.get(node.type)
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


def _chosen_rows(plan: LayoutPlan, node: Node, inputs: Sequence[Any]) -> list[Any]:
    """One choice for each row, as in a random flip. The older kernel copies whole rows."""
    choices, first, second = (plan.facts[each].dims for each in node.inputs)
    if not (first and first == second and choices == (first[0], *[1] * (len(first) - 1))):
        return []
    return [tf.raw_ops.Select(condition=tf.reshape(inputs[0], [-1]), x=inputs[1], y=inputs[2])]
