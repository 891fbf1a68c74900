"""Gives a new graph model its first weights, from another model's checkpoint."""

import re
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from qnd.adapter import tf1_variables
from qnd.contracts.config import WarmStartSettings
from qnd.engines.graph.model import GraphModel
from qnd.process.errors import UserError
from qnd.storage import checkpoints, integrity, warm_start

v1 = tf.compat.v1

# What training keeps about itself, apart from an optimizer's slots.
_COUNTERS = re.compile(
    r"(^|/)(global_step|beta[12]_power|current_loss_scale|good_steps|seed_generator_state)(_\d+)?$"
)
# It is named like a slot, but a model may predict with it.
_AVERAGE = "ExponentialMovingAverage"


def load(settings: WarmStartSettings, model: GraphModel, session: Any) -> None:
    """The variables must have their initial values already."""
    source = warm_start.locate(settings)
    if source.endswith(warm_start.KERAS_FILES):
        raise UserError(
            f"a graph model cannot start from the Keras file {source}: give a checkpoint"
        )
    variables = model.graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES)
    parts = [(variable, *tf1_variables.whole_of(variable)) for variable in variables]
    shapes = {name: shape for _, name, shape, _ in parts}
    trained = {name for variable, name, _, _ in parts if variable.trainable}
    own = {n: shape for n, shape in shapes.items() if n in trained or _is_weight(n, trained)}
    own |= {name: table.spec.shape for name, table in model.tables.items() if not table.is_slot}
    saved = checkpoints.shapes_in(source)
    weights = [name for name in saved if _is_weight(name, saved)]
    found = warm_start.match(settings, source, own, saved, unused=weights)

    def assign(prefix: str) -> None:
        reader = tf.train.load_checkpoint(prefix)
        for variable, name, _, region in parts:
            if name in found:
                initializer = variable.initializer
                value = reader.get_tensor(found[name])
                session.run(
                    initializer, {initializer.inputs[1]: value[region] if region else value}
                )

    integrity.read(source, assign)
    for name in model.tables.keys() & found.keys():
        model.tables[name].load(session, source, found[name])


def _is_weight(name: str, owners: Collection[str]) -> bool:
    """A slot is named after its variable, as `dense/kernel/Adam` is."""
    owner, _, last = name.rpartition("/")
    return not _COUNTERS.search(name) and (owner not in owners or last == _AVERAGE)
