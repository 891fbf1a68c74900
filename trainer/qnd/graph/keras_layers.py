"""Makes Keras 3 layers behave inside a graph model function."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from keras.src.backend.common import global_state

from qnd.graph.dependencies import ASSIGNMENTS, ancestors

# Name counters would call a second graph's layer dense_1, and the seed is a variable of one graph.
_PER_GRAPH_STATE = ("object_name_uids", "global_seed_generator")


@contextmanager
def tracked() -> Iterator[list[Any]]:
    """Give Keras a fresh start, and collect the variables that it makes."""
    variables: list[Any] = []

    def create(next_creator: Callable[..., Any], **options: Any) -> Any:
        variable = next_creator(**options)
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        if any(name.startswith("keras.") for name in callers):
            variables.append(variable)
        return variable

    previous = {name: global_state.get_global_attribute(name) for name in _PER_GRAPH_STATE}
    for name in previous:
        global_state.set_global_attribute(name, None)
    try:
        with tf.variable_creator_scope(create):
            yield variables
    finally:
        for name, value in previous.items():
            global_state.set_global_attribute(name, value)


def state_updates(variables: list[Any]) -> list[Any]:
    """Keras expects assignments to run by themselves, so it leaves them in no collection.

    Without them batch normalisation's averages never move, and dropout repeats one mask. An
    update is told from an initialisation in that it builds on the variable's old value.
    """
    return [
        op
        for variable in variables
        for op in variable.handle.consumers()
        if op.type in ASSIGNMENTS
        and op is not variable.initializer
        and (op.type != "AssignVariableOp" or variable.handle.op in ancestors(op.inputs[1].op))
    ]
