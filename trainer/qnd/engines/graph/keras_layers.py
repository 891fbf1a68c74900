"""Makes Keras 3 layers behave inside a graph model function."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from qnd.adapter import keras_names, tf_graphs
from qnd.runtime.operations import ASSIGNMENTS, ancestors, in_order


@contextmanager
def tracked() -> Iterator[list[Any]]:
    """Give Keras a fresh start, and collect the variables that it makes."""
    variables: list[Any] = []

    def create(next_creator: Callable[..., Any], **options: Any) -> Any:
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        if not any(name.startswith("keras.") for name in callers):
            return next_creator(**options)
        with tf.compat.v1.name_scope(_layer_scope()):
            variables.append(next_creator(**options))
        return variables[-1]

    with keras_names.fresh_names(), tf.variable_creator_scope(create):
        yield variables


def _layer_scope() -> str:
    """The scope that the layers' own names spell, as in Keras 2.

    Keras 3 opens a layer's scope again for each call, and the graph numbers the repeats. So the
    second layer's kernel would be dense_1_1/kernel, and differ between modes that differ in calls.
    """
    layers = keras_names.open_layer_names()
    scopes = tf.compat.v1.get_default_graph().get_name_scope().split("/")
    users = scopes[: max(0, len(scopes) - len(layers))]
    return "".join(f"{name}/" for name in (*users, *layers) if name)


def state_updates(variables: list[Any]) -> list[Any]:
    """Keras expects assignments to run by themselves, so it leaves them in no collection.

    Without them batch normalisation's averages never move, and dropout repeats one mask. An
    update is told from an initialisation in that it builds on the variable's old value.
    """
    updates = []
    for variable in variables:
        uses = in_order(set(variable.handle.consumers()))
        own = [op for op in uses if _is_update(op, variable)]
        _keep_program_order(uses, own)
        updates += own
    return updates


def _is_update(op: Any, variable: Any) -> bool:
    return (
        op.type in ASSIGNMENTS
        and op is not variable.initializer
        and (op.type != "AssignVariableOp" or variable.handle.op in ancestors(op.inputs[1].op))
    )


def _keep_program_order(uses: list[Any], updates: list[Any]) -> None:
    """Or dropout would now and then read its seed after advancing it.

    Reads after the last update stay free: fetching one, as the saver does, must change nothing.
    """
    last: list[Any] = []
    reads: list[Any] = []
    for op in uses:
        if op.type == "ReadVariableOp":
            reads.append(op)
        elif op in updates:
            for read in reads:
                tf_graphs.add_control_inputs(read, last)
            tf_graphs.add_control_inputs(op, [*last, *reads])
            last, reads = [op], []
