"""What a Keras step reports: its logs, and the metrics behind them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import tensorflow as tf

from qnd.adapter import keras_models
from qnd.process.errors import UserError
from qnd.runtime import operations

# A larger array, such as a confusion matrix, makes no training curves.
_MAX_LOGGED_VALUES = 256


def variables_of(model: Any) -> list[Any]:
    unique = {id(variable): variable for metric in model.metrics for variable in metric.variables}
    return list(unique.values())


def results_of(model: Any) -> dict[str, Any]:
    results = {}
    for metric in model.metrics:
        with suppress(ValueError):  # One that the step never updates may not be built.
            results[metric.name] = metric.result()
    return as_tensors(results)


def as_tensors(logs: Any) -> dict[str, Any]:
    if not isinstance(logs, Mapping):
        raise UserError(f"a model's step must return a dict of metrics, not {type(logs).__name__}")
    tensors: dict[str, Any] = {}
    for name, value in logs.items():
        is_group = isinstance(value, Mapping)
        tensors |= as_tensors(value) if is_group else {name: tf.convert_to_tensor(value)}
    return {name: value for name, value in tensors.items() if value.dtype != tf.string}


def as_numbers(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Scalars by name. An array's values are `name_0`, `name_1` and so on."""
    numbers = {}
    for name, value in tensors.items():
        size = value.shape.num_elements()
        if value.shape.rank == 0:
            numbers[name] = tf.cast(value, tf.float32)
        elif size and size <= _MAX_LOGGED_VALUES:
            values = tf.unstack(tf.cast(tf.reshape(value, [size]), tf.float32))
            numbers |= {f"{name}_{number}": each for number, each in enumerate(values)}
    return numbers


def running(model: Any, tensors: Mapping[str, Any]) -> set[str]:
    """In a step's graph: the logs that cover all batches so far, and not just this one."""
    graph = tf.compat.v1.get_default_graph()

    def handles(variables: Any) -> set[Any]:
        return {graph.capture(variable.value.handle).op for variable in variables}

    assigned = {
        op.inputs[0].op for op in graph.get_operations() if op.type in operations.ASSIGNMENTS
    }
    trained = handles([*model.variables, *getattr(model.optimizer, "variables", ())])
    accumulators = (assigned - trained) | handles(variables_of(model))
    return {
        name for name, value in tensors.items() if accumulators & operations.ancestors(value.op)
    }


def is_keras_own(metric: Any) -> bool:
    inner = getattr(metric, "metrics", ())
    return type(metric).__module__.startswith("keras.") and all(map(is_keras_own, inner))


@contextmanager
def weighing_heads(model: Any, weight: Any) -> Iterator[None]:
    """Keras counts each batch the same in an output's loss, unless its size is fixed."""

    def update(original: Callable[..., Any], value: Any, sample_weight: Any = None) -> Any:
        return original(value, sample_weight=weight)

    with ExitStack() as stack:
        for metric in keras_models.head_losses(model):
            stack.enter_context(keras_models.updating_metric(metric, update))
        yield
