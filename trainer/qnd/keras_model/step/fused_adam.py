"""Keras' Adam passes over a weight a dozen times. TensorFlow has one kernel for the same sums."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from qnd.adapter import keras_optimizers
from qnd.adapter.tf_variables import used_handle

_Adam = keras.optimizers.Adam


@contextmanager
def in_one_pass() -> Iterator[None]:
    """For a block that traces steps, or takes them eagerly."""
    # For the update under way, whose weights share them: most of its operations compute them.
    updates: list[dict[int, tuple[Any, dict[str, Any]]]] = []

    def update(original: Callable[..., Any], *given: Any) -> Any:
        updates.append({})
        try:
            return original(*given)
        finally:
            updates.pop()

    def step(original: Any, optimizer: Any, gradient: Any, variable: Any, rate: Any) -> None:
        fits = isinstance(gradient, tf.Tensor) and gradient.shape.is_compatible_with(variable.shape)
        if not (_is_plain(optimizer) and fits and variable.dtype == tf.float32):
            original(optimizer, gradient, variable, rate)
            return
        if id(rate) not in (by_rate := updates[-1] if updates else {}):
            by_rate[id(rate)] = rate, _coefficients(optimizer, rate)
        momentum, velocity = keras_optimizers.moments_of(optimizer, variable)
        tf.raw_ops.ResourceApplyAdam(
            var=used_handle(variable),
            m=used_handle(momentum),
            v=used_handle(velocity),
            grad=tf.cast(gradient, tf.float32),
            **by_rate[id(rate)][1],
        )

    with keras_optimizers.updating(update), keras_optimizers.stepping_adam(step):
        yield


def _is_plain(optimizer: Any) -> bool:
    if type(optimizer) not in (_Adam, keras.optimizers.AdamW) or optimizer.amsgrad:
        return False
    # Nearer to 1, single precision would leave a visible mark on the saved moments.
    return all(isinstance(b, float) and b <= 0.999 for b in (optimizer.beta_1, optimizer.beta_2))


def _correction(beta: float, step: Any) -> Any:
    """The kernel rounds beta before it takes it from 1, which changes how squares add up."""
    betas = tf.constant([float(np.float32(beta)), beta], tf.float64)
    rounded, exact = tf.unstack(1 - betas ** tf.cast(step, tf.float64))
    return tf.cast(tf.sqrt(rounded / exact), tf.float32)


def _coefficients(optimizer: Any, learning_rate: Any) -> dict[str, Any]:
    step = tf.cast(optimizer.iterations + 1, tf.float32)
    first, second = (tf.cast(beta, tf.float32) for beta in (optimizer.beta_1, optimizer.beta_2))
    return {
        "beta1_power": first**step,
        "beta2_power": second**step,
        "lr": tf.cast(learning_rate, tf.float32) * _correction(optimizer.beta_2, step),
        "beta1": first,
        "beta2": second,
        "epsilon": tf.cast(optimizer.epsilon, tf.float32),
    }
