"""Times a part of a step from within its graph.

What follows must wait for the second look at the clock, or that could come after the whole step.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_graphs
from qnd.contracts.cluster import PS
from qnd.runtime import operations

_VARIABLE_READS = {"VarHandleOp", "ReadVariableOp", "ResourceGather", "VariableShape"}


def timed(run: Callable[[], Any], after: Sequence[Any] = ()) -> tuple[Any, Any]:
    """What `run` gives and its seconds. With `after`, only those from when all these are there."""
    with tf.device("CPU:0"), tf.control_dependencies(after):
        began = tf.timestamp()
    with tf.control_dependencies([] if after else [began]):
        result = run()
    with tf.device("CPU:0"), tf.control_dependencies(_tensors(result)):
        seconds = tf.timestamp() - began
    with tf.control_dependencies([seconds]):
        return tf.nest.map_structure(tf.identity, result, expand_composites=True), seconds


def time_to_read(batch: Any) -> Any:
    """In a finished graph: the seconds that a step waits for the reads behind these tensors."""
    own = {each.op for each in _tensors(batch) if isinstance(each, tf.Tensor)}
    derived = operations.ancestors(*own, until=_is_read)
    reads = list(filter(_is_read, own | {each.op for op in derived for each in op.inputs}))
    began = tf.timestamp()
    with tf.control_dependencies([began, *reads]):
        ended = tf.timestamp()
    for read in reads:
        tf_graphs.add_control_inputs(read, [began.op])
        for user in {op for output in read.outputs for op in output.consumers()}:
            if len(reads) == 1:  # One read may need what another has given.
                tf_graphs.add_control_inputs(user, [ended.op])
    return ended - began


def time_to_compute(step: Collection[Any], batch: Any = ()) -> Any:
    """For a step on ps: the seconds from having its batch and weights to having its updates.

    Nothing waits for these looks at the clock, so traffic and work overlap as they did.
    """
    remote = _on_ps(step)
    writes = [op for op in remote if op.op_def.is_stateful and op.type not in _VARIABLE_READS]
    early = set(step) - operations.descendants(writes, among=step)
    own = early - remote
    users = {
        x.name: (x, op) for op in operations.in_order(own) for x in op.inputs if x.op in remote
    }
    leaving = {x.op for op in remote for x in op.inputs if x.op in own}
    firsts = [tf.constant(0)]
    for arriving, user in users.values():
        if arriving.dtype.is_floating:
            with tf.device(user.device):
                firsts.append(tf.reshape(arriving, [-1])[:1])
    with tf.device("CPU:0"):
        # It needs their values. What only waits for them would be told as they leave the ps.
        arrived = tf.raw_ops.Assert(condition=True, data=firsts)
        with tf.control_dependencies([arrived, *_tensors(batch)]):
            began = tf.timestamp()
        with tf.control_dependencies([began, *operations.in_order(leaving)]):
            return tf.timestamp() - began


def _on_ps(ops: Collection[Any]) -> set[Any]:
    """Whatever uses a variable runs where that is, whichever device it has asked for."""
    captures = getattr(tf.compat.v1.get_default_graph(), "captures", ())
    devices = {inner.op: outer.device for outer, inner in captures if outer.dtype == tf.resource}
    placed = {op for op in ops if f"/job:{PS}/" in devices.get(op, op.device)}
    return placed | {
        op for op in ops for x in op.inputs if x.dtype == tf.resource and x.op in placed
    }


def _is_read(op: Any) -> bool:
    return bool(op.type.startswith(("IteratorGetNext", "QueueDequeue")))


def _tensors(result: Any) -> list[Any]:
    return list(tf.nest.flatten(result, expand_composites=True))
