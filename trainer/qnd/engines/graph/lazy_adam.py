"""Of TensorFlow 1's optimizers, only Adam moves the rows of a table that a batch does not name."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from qnd.adapter import tf1_adam
from qnd.contracts.config import RunConfig
from qnd.process import logs
from qnd.runtime import large_tables
from qnd.storage import tensor_slices


def if_asked_for(config: RunConfig) -> AbstractContextManager[Any]:
    """For the block that calls the model function. Otherwise the leader says what Adam costs."""

    def step(dense: Callable[..., Any], adam: Any, rows: Any, table: Any, ids: Any) -> Any:
        if tensor_slices.bytes_of(table) >= large_tables.LARGE_BYTES:
            if config.lazy_updates:
                return _step_by_rows(adam, rows, table, ids)
            if config.is_chief:
                flag = large_tables.LAZY_FLAG
                logs.say_once(large_tables.updated_whole(adam, table.op.name, table, 2, flag))
        return dense(adam, rows, table, ids)

    return tf1_adam.stepping_sparse_adam(step)


def _step_by_rows(adam: Any, gradient: Any, table: Any, ids: Any) -> Any:
    settings = (tf.cast(each, table.dtype) for each in tf1_adam.settings_of_adam(adam))
    rate, first, second, epsilon, first_power, second_power = settings
    momenta, velocities = (adam.get_slot(table, name) for name in ("m", "v"))
    momentum = first * tf.gather(momenta, ids) + (1 - first) * gradient
    velocity = second * tf.gather(velocities, ids) + (1 - second) * gradient**2
    rate *= tf.sqrt(1 - second_power) / (1 - first_power)
    change = rate * momentum / (tf.sqrt(velocity) + epsilon)
    return tf.group(
        tf.raw_ops.ResourceScatterUpdate(resource=momenta.handle, indices=ids, updates=momentum),
        tf.raw_ops.ResourceScatterUpdate(resource=velocities.handle, indices=ids, updates=velocity),
        tf.raw_ops.ResourceScatterSub(resource=table.handle, indices=ids, updates=change),
    )
