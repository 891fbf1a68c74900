"""The values behind Keras variables."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from qnd.adapter.capability import needed_to
from qnd.adapter.patching import Patch, intercepted, replaced

_needed = needed_to("keep a Keras variable's value elsewhere")


@_needed
def new_handle(like: Any) -> Any:
    from tensorflow.python.eager import context

    name = context.anonymous_name()
    return tf.raw_ops.VarHandleOp(shape=like.shape, dtype=like.dtype, shared_name=name)


@_needed
def held_locally(variable: Any, value: Any) -> Patch:
    """In a function: give a Keras variable this value, which lives only for each call."""
    handle = new_handle(value)
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return held_at(variable, handle, value.shape)


@_needed
def held_at(variable: Any, handle: Any, shape: Any) -> Patch:
    """Give a Keras variable the value behind another's handle."""
    from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

    real = variable.value
    # By these an optimizer knows a variable.
    names = {"unique_id": real._unique_id, "handle_name": real.name.rpartition(":")[0]}
    own = BaseResourceVariable(False, shape, real.dtype, handle, **names)
    return replaced(variable, "_value", own)


@_needed
def making_values(value_for: Callable[[Any, Any], Any]) -> Patch:
    """A new Keras variable holds `value_for(variable, initializer)`, unless that is None."""
    from keras.src.backend import Variable as BackendVariable

    @_needed
    def initialize(original: Callable[..., None], variable: Any, initializer: Any) -> None:
        if (value := value_for(variable, initializer)) is None:
            original(variable, initializer)
        else:
            variable._initialize(value)

    return intercepted(BackendVariable, "_initialize_with_initializer", initialize)


@_needed
def plain_variables() -> Patch:
    """No variable creator has a say in those that are made meanwhile."""
    return replaced(tf.compat.v1.get_default_graph(), "_variable_creator_stack", [])
