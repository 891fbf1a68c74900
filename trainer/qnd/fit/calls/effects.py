"""What a call of a traced function changes."""

from typing import Any

import tensorflow as tf

from qnd.fit.calls.shared import SharedFunction
from qnd.keras_model.step import random_ops

_HARMLESS = ("Assert", "PrintV2")
_HANDLES = (tf.resource, tf.variant)


def variables_written(shared: SharedFunction) -> list[Any] | None:
    """In an order that each process has alike. None if it changes anything but variables."""
    function, graph = shared.function, shared.split.graph
    given = len(graph.inputs) - len(function.captured_inputs)
    if any(each.dtype in _HANDLES for each in (*graph.inputs[:given], *graph.outputs)):
        return None
    harmless = (*_HARMLESS, *[random_ops.RESERVE] * shared.keeps_streams)
    for node in graph.all_nodes():
        is_on_variables = any(x.dtype == tf.resource for x in node.inputs) and not node.calls
        if node.has_effect and not (node.bodies or is_on_variables or node.type in harmless):
            return None
    handles = {x for node in graph.nodes if node.has_effect for x in node.inputs}
    by_handle = {id(each.handle): each for each in function.variables}
    captured = zip(graph.inputs[given:], function.captured_inputs, strict=True)
    written = [
        by_handle.get(id(x)) for at, x in captured if at in handles and x.dtype == tf.resource
    ]
    is_made_within = any(each.node and each.dtype == tf.resource for each in handles)
    if is_made_within or any(each is None for each in written):
        return None
    return [*written, *[shared.split.counters] * shared.keeps_streams]
