"""A mean and a variance over the rows in one exchange, as batch normalisation needs them.

A variance is taken about the mean, and so would wait for that to be exchanged. Here each share
takes it about its own mean. It sends raw moments, in double precision so that no digits cancel.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from qnd.keras_model.step.channels import in_lines

# Types of nodes. The first gives the means of x and of its square, which add up over shares. From
# those, the second gives the mean, and the means of the deviation from that and of its square.
RAW, CENTRAL = "RawMoments", "CentralMoments"
_POWERS = {"Sub": 1, "SquaredDifference": 2}


def taken_about(mean: Any) -> dict[Any, int]:
    """For an operation that is a mean over rows: those that take moments about it, by order."""
    axes, made = _axes_of(mean), mean.outputs
    if not (0 in axes and made[0].dtype == tf.float32 and made[0].shape.is_fully_defined()):
        return {}
    copies = [mean, *(op for op in made[0].consumers() if op.type == "StopGradient")]
    powers = {
        op: _POWERS[op.type]
        for copy in copies
        for op in copy.outputs[0].consumers()
        if op.type in _POWERS and op.inputs[0] is mean.inputs[0]
    }
    readers = (x for op in powers if op.type == "Sub" for x in op.outputs[0].consumers())
    powers |= {op: 2 for op in readers if op.type == "Square"}
    return {
        x: n for op, n in powers.items() for x in op.outputs[0].consumers() if _axes_of(x) == axes
    }


def _axes_of(op: Any) -> set[int]:
    """Empty unless it is a mean that keeps its dimensions."""
    is_mean = op.type == "Mean" and op.get_attr("keep_dims")
    axes = tf.get_static_value(op.inputs[1]) if is_mean else None
    return set() if axes is None else set(np.ravel(axes).tolist())


def raw(inputs: Sequence[Any]) -> list[Any]:
    values, axes = inputs
    shift = tf.reduce_mean(values, axes, keepdims=True)
    deviations = in_lines(tf.subtract, values, shift)
    first = tf.reduce_mean(deviations, axes, keepdims=True)
    with tf.control_dependencies([first]):  # Then the squares can take their place.
        second = tf.reduce_mean(tf.square(deviations), axes, keepdims=True)
    shift, first, second = (tf.cast(each, tf.float64) for each in (shift, first, second))
    mean = shift + first
    return [mean, second + shift * (mean + first)]


def central(inputs: Sequence[Any]) -> list[Any]:
    mean, square = inputs
    rounded = tf.cast(mean, tf.float32)
    first = mean - tf.cast(rounded, tf.float64)
    second = tf.maximum(square - tf.square(mean), 0) + tf.square(first)
    return [rounded, *(tf.cast(each, tf.float32) for each in (first, second))]
