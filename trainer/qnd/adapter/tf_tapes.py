"""What eager `GradientTape`s record."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from qnd.adapter.capability import needed_to

_needed = needed_to("split a call under a GradientTape")


def _record() -> Any:
    from tensorflow.python.eager import record

    return record


def _watch_variables(function: Any) -> None:
    from tensorflow.python.ops.resource_variable_ops import variable_accessed

    for variable in function.variables:
        variable_accessed(variable)


@_needed
def recorded_inputs(function: Any, inputs: Sequence[Any]) -> tuple[int, ...]:
    """The places of those that a tape would want a gradient for, if the function were called."""
    if not _record().could_possibly_record():
        return ()
    _watch_variables(function)
    return tuple(at for at, each in enumerate(inputs) if is_recording([each]))


@_needed
def is_recording(tensors: Sequence[Any]) -> bool:
    from tensorflow.python.ops import gradients_util

    kind = gradients_util.PossibleTapeGradientTypes(list(tensors))
    return bool(kind != gradients_util.POSSIBLE_GRADIENT_TYPES_NONE)


@_needed
def is_first_order(inputs: Sequence[Any], function: Any = None) -> bool:
    """Whether no gradient of a gradient can come of a call: at most one tape, not persistent."""
    from tensorflow.python.ops import gradients_util

    if function and _record().could_possibly_record():
        _watch_variables(function)
    kind = gradients_util.PossibleTapeGradientTypes(list(inputs))
    return bool(kind != gradients_util.POSSIBLE_GRADIENT_TYPES_HIGHER_ORDER)


@_needed
def paused() -> AbstractContextManager[None]:
    return _record().stop_recording()  # type: ignore[no-any-return]


@_needed
def record(outputs: Sequence[Any], inputs: Sequence[Any], backward: Callable[..., Any]) -> None:
    """`backward` gets each output's gradient, and gives each input's."""
    _record().record_operation("qnd", list(outputs), list(inputs), backward)


@_needed
def noting_gradient(tensor: Any, note: Callable[[], None]) -> Any:
    """The same numbers. `note` is called when a gradient passes back through them."""

    def backward(above: Any) -> list[Any]:
        note()
        return [above]

    with paused():
        same = tf.identity(tensor)
    record([same], [tensor], backward)
    return same
