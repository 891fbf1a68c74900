"""Moves a factor for each channel into the filter of the convolution before it.

That is batch normalisation outside training. TensorFlow then fuses the rest into the convolution.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from qnd.keras_model.step.graph import Node
from qnd.keras_model.step.propagation import LayoutPlan
from qnd.runtime import operations


def folded(plan: LayoutPlan, node: Node, inputs: Sequence[Any]) -> list[Any]:
    """Its outputs. Empty unless it is such a product, and nothing else reads the convolution."""
    if node.type != "Mul" or inputs[0].op.type != "Conv2D" or inputs[0].dtype != tf.float32:
        return []
    (result, factor), convolution = node.inputs, inputs[0].op
    facts, channels = plan.facts[factor], (plan.facts[result].dims or (None,))[-1]
    is_by_channel = facts.dims in [(*[1] * rank, channels) for rank in range(4)]
    if not (is_by_channel and facts.is_early and convolution.get_attr("data_format") == b"NHWC"):
        return []
    if plan.graph.readers[result] > 1:
        return []
    images, filters = convolution.inputs
    return list(operations.copy(convolution, [images, filters * inputs[1]]).outputs)
