"""The sparse step of TensorFlow 1's Adam."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from qnd.adapter.capability import needed_to
from qnd.adapter.patching import Patch, intercepted

_needed = needed_to("update tables lazily with AdamOptimizer")


@_needed
def stepping_sparse_adam(instead: Callable[..., Any]) -> Patch:
    """`AdamOptimizer` calls `instead(step, optimizer, rows, variable, ids)`, with distinct ids."""
    return intercepted(tf.compat.v1.train.AdamOptimizer, "_resource_apply_sparse", instead)


@_needed
def settings_of_adam(adam: Any) -> list[Any]:
    """As an `AdamOptimizer` steps: its rate, betas and epsilon, and the betas' powers."""
    own = adam._lr_t, adam._beta1_t, adam._beta2_t, adam._epsilon_t
    return [*own, *adam._get_beta_accumulators()]
