"""When a `tf.Variable` is used, and one that lasts for a call."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from qnd.adapter.capability import needed_to

_needed = needed_to("tell which variables a script uses")
_watchers: list[Callable[[Any], None]] = []


@contextmanager
def before_each_use(note: Callable[[Any], None]) -> Iterator[None]:
    """A read or a write of any variable, also by TensorFlow's C++, first calls this."""
    _watch_handles()
    _watchers.append(note)
    try:
        yield
    finally:
        _watchers.remove(note)


@functools.cache
@_needed
def _watch_handles() -> None:
    from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

    def get(variable: Any, watchers: list[Callable[[Any], None]] = _watchers) -> Any:
        if "_handle" not in vars(variable):
            raise AttributeError("_handle")
        for note in watchers:
            note(variable)
        return vars(variable)["_handle"]

    def set_(variable: Any, handle: Any) -> None:
        vars(variable)["_handle"] = handle

    BaseResourceVariable._handle = property(get, set_)


@needed_to("draw a pipeline's noise from each element's seed")
def local(value: Any) -> Any:
    """In a function: a variable that each call makes anew, which `tf.Variable` refuses to be."""
    from tensorflow.python.eager.context import anonymous_name
    from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

    like = {"shape": value.shape, "dtype": value.dtype}
    handle = tf.raw_ops.VarHandleOp(shared_name=anonymous_name(), **like)
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return BaseResourceVariable(handle=handle, trainable=False, **like)


@_needed
def used_handle(variable: Any) -> Any:
    """For a raw operation. Otherwise its function would not list the variable among its own."""
    from tensorflow.python.ops.resource_variable_ops import variable_accessed

    variable_accessed(variable := getattr(variable, "_value", variable))
    return variable.handle
