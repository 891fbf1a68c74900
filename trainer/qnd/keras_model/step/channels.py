"""TensorFlow's broadcast is slow over few channels, and quick over a line of pixels."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

# With more channels, or fewer numbers in an example, longer lines gain nothing.
_MOST_CHANNELS, _LEAST_NUMBERS = 32, 4096


def in_lines(operation: Callable[[Any, Any], Any], large: Any, small: Any) -> Any:
    """The operation's result. It is quicker if `small` has one number for each of few channels."""
    example = large.shape[1:]
    if (example.rank or 0) < 2 or (example.num_elements() or 0) < _LEAST_NUMBERS:
        return operation(large, small)
    *_, width, channels = example
    by_channel = [[*[1] * rank, channels] for rank in range(large.shape.rank)]
    if not (1 < channels <= _MOST_CHANNELS and small.shape in by_channel):
        return operation(large, small)
    line = tf.tile(tf.reshape(small, [-1]), [width])
    return tf.reshape(operation(tf.reshape(large, [-1, width * channels]), line), [-1, *example])
