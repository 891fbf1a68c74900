"""Restores a graph model to train on. The script may have changed, and what it says now wins."""

import dataclasses
from typing import Any

import tensorflow as tf

from qnd.adapter import tf1_variables
from qnd.engines.graph.model import GraphModel
from qnd.process import logs
from qnd.runtime import operations
from qnd.storage import checkpoints

v1 = tf.compat.v1


def resume(model: GraphModel, session: Any, checkpoint: str) -> None:
    if model.scaffolding.saver:  # Only that knows what it has saved, and by which names.
        model.restore(session, checkpoint)
        return
    variables = model.graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES)
    saved = checkpoints.shapes_in(checkpoint)
    forward = operations.ancestors(model.loss.op)
    fresh = [
        each
        for each in variables
        if tf1_variables.whole_of(each)[0] not in saved
        and each is not model.global_step
        and not each.trainable
        and (each.op not in forward or "seed_generator_state" in each.op.name)
    ]
    rates = [each for each in variables if each.op.name in saved and _is_fixed_rate(each, model)]
    slots = {n: t for n, t in model.tables.items() if n not in saved and t.is_slot}
    for slot in slots.values():
        slot.fill(session)
    checkpoints.report_fresh(list(slots))
    model = dataclasses.replace(
        model, tables={name: table for name, table in model.tables.items() if name not in slots}
    )
    if not (fresh or rates):
        model.restore(session, checkpoint)
        return
    left_out = {each.op for each in (*fresh, *rates)}
    with model.graph.as_default():
        kept = [each for each in variables if each.op not in left_out]
        others = model.graph.get_collection(v1.GraphKeys.SAVEABLE_OBJECTS)
        with v1.device(model.saver_device):
            saver = v1.train.Saver([*kept, *others], sharded=False, max_to_keep=None)
    dataclasses.replace(model, saver=saver).restore(session, checkpoint, kept)
    for each in (*fresh, *rates):
        session.run(each.initializer)
    checkpoints.report_fresh([each.op.name for each in fresh])
    for each in rates:
        now, before = session.run(each), checkpoints.value_of(checkpoint, each.op.name)
        if now != before:
            logs.say(f"using the script's learning rate of {now:g}, not the saved {before:g}")


def _is_fixed_rate(variable: Any, model: GraphModel) -> bool:
    """A learning rate that is a variable, though nothing but its initializer ever sets it."""
    if "learning_rate" not in variable.op.name or variable.trainable or variable.shape.rank:
        return False
    writers = [op for op in variable.op.outputs[0].consumers() if op.type.startswith("Assign")]
    restoring = operations.ancestors(
        model.graph.get_operation_by_name(model.saver.saver_def.restore_op_name)
    )
    return all(op is variable.initializer or op in restoring for op in writers)
