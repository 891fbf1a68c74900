"""Gives all tasks the same batches, where they have read different ones."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from qnd.fit.worker_group import WorkerGroup
from qnd.keras_model.step import batches


def leaders(group: WorkerGroup, own: Sequence[Any], odd: int) -> list[Any]:
    group.say_once(
        f"{group.name(odd)} has read other data than the leader, so the leader sends its batches "
        "to all tasks. If the data's order and augmentation had a seed, that would not be needed"
    )
    return group.batches_of_all(own if group.is_leader else [], _spec_of(own[0])) or list(own)


def pooled(group: WorkerGroup, own: Sequence[Any]) -> list[Any]:
    """For input of which each task reads its own part: each step's batch, from the tasks' parts."""
    every = group.batches_of_all(own, _spec_of(own[0]))
    steps = [every[at :: len(own)] for at in range(len(own))]
    if all(map(batches.can_join, steps)):
        return list(map(batches.joined, steps)) if every else list(own)
    group.say_once(batches.IN_TURN)
    return [batch for parts in steps for batch in parts]


def _spec_of(batch: Any) -> Any:
    """Another task's may have any other sizes."""

    def spec(x: Any) -> Any:
        if isinstance(x, tf.RaggedTensor):
            unknown = [None] * x.shape.rank
            return tf.RaggedTensorSpec(unknown, x.dtype, x.ragged_rank, x.row_splits.dtype)
        if isinstance(x, tf.SparseTensor):
            return tf.SparseTensorSpec([None] * x.shape.rank, x.dtype)
        return None if x is None else tf.type_spec_from_value(x)

    return tf.nest.map_structure(spec, batch)
