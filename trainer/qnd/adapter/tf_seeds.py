"""Where TensorFlow's eager random operations get their seeds."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from qnd.adapter.capability import needed_to
from qnd.adapter.patching import Patch, intercepted

_needed = needed_to("resume TensorFlow's random operations")


@_needed
def operation_seeds() -> Any:
    """The `random.Random` that seeds each operation which is given no seed, if there is one."""
    from tensorflow.python.eager import context

    return getattr(context.context(), "_rng", None)


@_needed
def drawing_with_a_seed(then: Callable[[], None]) -> Patch:
    """An eager operation that is given a seed calls this. Its kernel keeps a stream for it."""
    from tensorflow.python.framework import random_seed

    def get_seed(original: Callable[[Any], Any], op_seed: Any) -> Any:
        if op_seed is not None and tf.executing_eagerly():
            then()
        return original(op_seed)

    return intercepted(random_seed, "get_seed", get_seed)
