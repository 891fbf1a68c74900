"""Walking and copying a graph's operations."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_graphs

ASSIGNMENTS = frozenset({"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"})
# TensorFlow 1's reference variables and control flow. They cannot live in a function, and among
# them an operation may never run.
TF1_ONLY = frozenset({"VariableV2", "Switch", "RefSwitch", "Merge", "Enter"})
# Each element of their results depends on the same element of the inputs alone.
ELEMENTWISE = frozenset(
    {"Identity", "Add", "AddV2", "Sub", "Mul", "RealDiv", "Neg", "Sqrt", "Rsqrt"}
    | {"Square", "Cast", "Maximum", "Minimum"}
)


def ancestors(*ops: Any, until: Callable[[Any], bool] = lambda _: False) -> set[Any]:
    """The operations and all that run when they do, short of those for which `until` holds."""
    return _reached(ops, _waited_for, until)


def descendants(ops: Iterable[Any], among: Iterable[Any]) -> set[Any]:
    """The operations and all that wait for them."""
    followers = defaultdict(list)
    for op in among:
        for earlier in _waited_for(op):
            followers[earlier].append(op)
    return _reached(ops, lambda op: followers[op])


def _waited_for(op: Any) -> list[Any]:
    return [*(tensor.op for tensor in op.inputs), *op.control_inputs]


def _reached(
    ops: Iterable[Any],
    next_to: Callable[[Any], list[Any]],
    until: Callable[[Any], bool] = lambda _: False,
) -> set[Any]:
    found, pending = set(), list(ops)
    while pending:
        op = pending.pop()
        if op not in found and not until(op):
            found.add(op)
            pending += next_to(op)
    return found


def in_order(ops: set[Any]) -> list[Any]:
    """In the order in which they were made, and so each after its inputs."""
    return sorted(ops, key=tf_graphs.creation_number)


def topologically(ops: Iterable[Any]) -> list[Any]:
    """The same, even where a gradient has given a loop inputs that were made after it."""
    ordered: dict[Any, None] = {}
    pending = in_order(set(ops))[::-1]
    while pending:
        if missing := {each for each in _waited_for(pending[-1]) if each not in ordered}:
            pending += in_order(missing)[::-1]
        else:
            ordered[pending.pop()] = None
    return list(ordered)


def calls_function(op: Any) -> bool:
    return any(value.HasField("func") or value.list.func for value in op.node_def.attr.values())


def copy(op: Any, inputs: Iterable[Any]) -> Any:
    """The same operation on other inputs, in the default graph."""
    # `_class` names the operations that it must be placed with, which are not the copy's.
    attrs = {name: value for name, value in op.node_def.attr.items() if name != "_class"}
    return create(op.type, inputs, [tensor.dtype for tensor in op.outputs], attrs)


def create(kind: str, inputs: Iterable[Any], dtypes: list[Any], attrs: dict[str, Any]) -> Any:
    return tf.compat.v1.get_default_graph().create_op(kind, list(inputs), dtypes, attrs=attrs)
