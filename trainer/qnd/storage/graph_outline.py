"""A graph as TensorBoard draws it: its operations and their shapes, with none of their data."""

from collections.abc import Collection
from typing import Any

import tensorflow as tf


def outline(ops: Collection[Any]) -> bytes:
    """A serialized `GraphDef`. A constant may hold all of the input, so no attribute is copied."""
    graph, names = tf.compat.v1.GraphDef(), {op.name for op in ops}
    for op in ops:
        node = graph.node.add(name=op.name, op=op.type, device=op.device)
        node.input.extend(x.name.removesuffix(":0") for x in op.inputs if x.op.name in names)
        node.input.extend(f"^{each.name}" for each in op.control_inputs if each.name in names)
        node.attr["_output_shapes"].list.shape.extend(x.shape.as_proto() for x in op.outputs)
    return bytes(graph.SerializeToString())
