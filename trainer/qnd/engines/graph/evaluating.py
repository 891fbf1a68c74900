"""Runs an evaluation graph over its input."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from qnd.contracts.engine import Merge
from qnd.engines.graph.hooks import HookRunner, run_batches
from qnd.engines.graph.model import GraphModel
from qnd.process.errors import UserError
from qnd.runtime.operations import ASSIGNMENTS, ancestors

v1 = tf.compat.v1


def evaluate(
    model: GraphModel,
    session: Any,
    hooks: HookRunner,
    steps: int | None,
    tick: Callable[[], None],
    merge: Merge | None = None,
) -> dict[str, Any]:
    # A metric is a (value, update) pair, an update alone, or a plain tensor about one batch.
    values, updates, plain = {}, {}, {"loss": model.loss}
    for name, metric in (model.spec.eval_metric_ops or {}).items():
        if name in ("loss", "global_step"):
            raise UserError(f"qnd reports {name} by itself: give your metric another name")
        if isinstance(metric, tuple | list) and len(metric) == 2:
            values[name], updates[name] = metric
        elif not isinstance(metric, tf.Tensor):
            raise UserError(f"the metric {name} must be a tensor or a (value, update_op) pair")
        elif _is_streaming(metric):
            updates[name] = metric
        else:
            plain[name] = metric

    examples = 0
    sums: dict[str, Any] = dict.fromkeys(plain, 0.0)
    running: dict[str, Any] = {}
    fetches = (model.batch_size, plain, updates)
    for size, means, latest in run_batches(model, session, fetches, hooks, steps):
        examples, running = examples + int(size), latest
        for name, mean in means.items():
            sums[name] += np.mean(mean, dtype=np.float64) * size
        tick()
    if merge:
        counters = _counters(model.graph, values, updates)
        now = session.run(counters or [])
        session.run([each.initializer for each in counters or ()])
        empty = session.run(counters or [])
        own = {"examples": examples} | {f"sum/{name}": total for name, total in sums.items()}
        own |= {f"counter/{n}": np.subtract(now[n], empty[n], dtype=float) for n in range(len(now))}
        totals = merge(None if counters is None else own) or own
        examples, sums = totals["examples"], {name: totals[f"sum/{name}"] for name in sums}
        for number, each in enumerate(counters or ()):
            total = (empty[number] + totals[f"counter/{number}"]).astype(empty[number].dtype)
            session.run(each.initializer, {each.initializer.inputs[1]: total})
    if examples == 0:
        raise UserError("the evaluation input holds no examples")
    averages = {name: total / examples for name, total in sums.items()}
    return averages | running | dict(session.run(values | {"global_step": model.global_step}))


def _counters(graph: Any, values: dict[str, Any], updates: dict[str, Any]) -> list[Any] | None:
    """The variables behind the metrics, if all that the updates do is add to them."""
    local = {v.op: v for v in graph.get_collection(v1.GraphKeys.LOCAL_VARIABLES)}
    ops = set().union(*(ancestors(getattr(u, "op", u)) for u in tf.nest.flatten(updates)))
    writes = [op for op in ops if op.type in ASSIGNMENTS or op.type.startswith("Assign")]
    written = {op.inputs[0].op for op in writes}
    adds = all(
        op.type.startswith("AssignAdd") and not written & ancestors(op.inputs[1].op)
        for op in writes
    )
    # A branch or a loop may write where it cannot be seen.
    touched = (op for each in ops & local.keys() for op in each.outputs[0].consumers())
    is_hidden = any(
        op in ops and op not in writes and op.type != "ReadVariableOp" for op in touched
    )
    has_state = all(written & ancestors(value.op) for value in tf.nest.flatten(values))
    if is_hidden or not (
        adds and has_state and written <= local.keys() and updates.keys() <= values.keys()
    ):
        return None
    return [variable for op, variable in local.items() if op in written]


def _is_streaming(tensor: Any) -> bool:
    """Whether running it adds to a local variable, as the updates of `v1.metrics` do."""
    local = {v.op for v in tensor.graph.get_collection(v1.GraphKeys.LOCAL_VARIABLES)}
    return any(
        (op.type in ASSIGNMENTS or op.type in ("Assign", "AssignAdd")) and op.inputs[0].op in local
        for op in ancestors(tensor.op)
    )
