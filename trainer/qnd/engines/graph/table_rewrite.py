"""Has what a graph does to a table done to rows that lie elsewhere, or else changes nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_graphs
from qnd.runtime import operations
from qnd.runtime.large_tables import OnDisk, Shards

v1 = tf.compat.v1

_BY_SHARD = {"ReadVariableOp", *operations.ASSIGNMENTS, *operations.ELEMENTWISE}
_BY_ROWS = ("ResourceScatter", "ResourceSparseApply")
_DRAWS = {
    "RandomUniform": tf.random.uniform,
    "RandomStandardNormal": tf.random.normal,
    "TruncatedNormal": tf.random.truncated_normal,
    "StatelessRandomUniformV2": tf.random.uniform,
    "StatelessRandomNormalV2": tf.random.normal,
    "StatelessTruncatedNormalV2": tf.random.truncated_normal,
}


def is_look_up(op: Any) -> bool:
    return bool(op.type == "ResourceGather" and not op.get_attr("batch_dims"))


def to_look_ups(handle: Any, store: OnDisk, used: set[Any]) -> bool:
    uses = [op for op in handle.outputs[0].consumers() if op in used]
    if not all(map(is_look_up, uses)):
        return False
    _apply([(op.outputs[0], store.gather(op.inputs[1])) for op in uses], {})
    return True


def to_shards(stores: Mapping[Any, Shards], step: set[Any], initializers: Sequence[Any]) -> bool:
    """`stores` are by the operations of the variables' handles. `step` is all that a step runs."""
    any_store = next(iter(stores.values()))
    # For each handle, and each tensor that is computed row by row from them: that of each shard.
    parts = {op.outputs[0]: [v.handle for v in store.variables] for op, store in stores.items()}
    tensors: list[tuple[Any, Any]] = []
    copies: dict[Any, list[Any]] = {}
    for op in operations.in_order(set(v1.get_default_graph().get_operations())):
        own = [each for each in op.inputs if each in parts]
        if not own or op in initializers or op.type == "VarIsInitializedOp":
            continue
        others = [each for each in op.inputs if each not in parts]
        with tf.control_dependencies(op.control_inputs):
            if op.type == "VariableShape":
                tensors.append(
                    (op.outputs[0], tf.constant([*any_store.spec.shape], op.outputs[0].dtype))
                )
            elif is_look_up(op):
                tensors.append((op.outputs[0], stores[own[0].op].gather(op.inputs[1])))
            elif op.type in _BY_SHARD and all(each.shape.rank == 0 for each in others):
                copies[op] = _for_each_shard(op, parts, any_store)
                if op.outputs:
                    parts[op.outputs[0]] = [each.outputs[0] for each in copies[op]]
            elif rows := _rows_given_to(op, parts, any_store):
                copies[op] = _for_each_shard(op, parts | rows, any_store)
            elif op in step or any(each.dtype == tf.resource for each in own):
                return False
    # A summary or a hook may still ask for a whole table.
    for op, store in stores.items():
        for read in op.outputs[0].consumers():
            if read.type == "ReadVariableOp":
                tensors.append((read.outputs[0], store.gather(tf.range(store.spec.shape[0]))))
    _apply(tensors, copies)
    return True


def _rows_given_to(op: Any, parts: Mapping[Any, Any], store: Shards) -> dict[Any, list[Any]]:
    """Each shard's share of the indices and values, if it updates some rows of split variables."""
    if not op.type.startswith(_BY_ROWS) or op.type.startswith("ResourceScatterNd"):
        return {}
    named = dict(zip((each.name for each in op.op_def.input_arg), op.inputs, strict=True))
    ids, values = named["indices"], named.get("grad", named.get("updates"))
    has_whole = any(each.dtype == tf.resource and each not in parts for each in op.inputs)
    if has_whole or values is None or values.shape.rank == 0:
        return {}
    return dict(
        zip((ids, values), map(list, zip(*store.split(ids, values), strict=True)), strict=True)
    )


def _for_each_shard(op: Any, parts: Mapping[Any, Any], store: Shards) -> list[Any]:
    copies = []
    for number, device in enumerate(store.devices):
        with tf.device(device):
            inputs = (parts[each][number] if each in parts else each for each in op.inputs)
            copies.append(operations.copy(op, inputs))
    return copies


def _apply(tensors: Sequence[tuple[Any, Any]], copies: Mapping[Any, list[Any]]) -> None:
    for old, new in tensors:
        for op in old.consumers():
            tf_graphs.replace_input(op, old, new)
    instead = {old.op: [new.op] for old, new in tensors} | dict(copies)
    for op in v1.get_default_graph().get_operations():
        if any(each in instead for each in op.control_inputs):
            earlier = [new for each in op.control_inputs for new in instead.get(each, [each])]
            tf_graphs.set_control_inputs(op, earlier)


def some_rows_of(initial: Any, count: Any) -> Any:
    """So many rows, drawn as all of this initial value are. None if it is made in another way."""
    op, shape = initial.op, [count, *initial.shape[1:]]
    if op.type in _DRAWS:
        return _DRAWS[op.type](shape, dtype=initial.dtype)
    if op.type == "Fill":
        return tf.fill(shape, op.inputs[1])
    if op.type == "Const":
        proto = op.get_attr("value")
        values = [*proto.float_val, *proto.double_val]
        return tf.fill(shape, tf.constant(values[0], initial.dtype)) if len(values) == 1 else None
    if op.type not in operations.ELEMENTWISE:
        return None
    inputs = [each if each.shape.rank == 0 else some_rows_of(each, count) for each in op.inputs]
    is_known = all(each is not None for each in inputs)
    is_alike = all(each.shape.rank == 0 or each.shape == initial.shape for each in op.inputs)
    return operations.copy(op, inputs).outputs[0] if is_known and is_alike else None
