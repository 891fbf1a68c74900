"""Makes sure that all tasks step on the same batches, whatever each has read."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from qnd.fit import checksums
from qnd.fit.partial_batches import PartialBatch, whole_of
from qnd.fit.reader import usable
from qnd.fit.worker_group import SyncPoint, WorkerGroup, first_to_differ
from qnd.keras_model.step import batches
from qnd.process.errors import UserError

# Where each task decodes its own rows, all decode one row in common for so many calls.
_CALLS_PER_ROW = 8


class BatchSync:
    """Tasks compare whole batches until one has shown that their sources are enough to go by."""

    def __init__(self, group: WorkerGroup) -> None:
        self._group, self._calls = group, 0
        self.has_differed = self.by_sources = False
        # Whether this task's own rows have been found right. None until it has had some.
        self._is_right: bool | None = None

    def checksums(self, own: Sequence[Any]) -> tuple[int, int]:
        """Of the batches' sources and of their content."""
        partial = [each for each in own if isinstance(each, PartialBatch)]
        sources = checksums.of_value([x.checksum_of_sources() for x in partial]) if partial else 0
        if not (self.by_sources and partial):
            return sources, _checksum(own)
        self._calls += 1
        return sources, 0 if self._calls % _CALLS_PER_ROW else partial[0].checksum_of_a_row()

    def agreed(
        self, own: Sequence[Any], sources: Sequence[int], contents: Sequence[int]
    ) -> list[Any]:
        """The batches to step on, given each task's `checksums`. It raises as a sum does."""
        group = self._group
        if self.by_sources and first_to_differ(sources):
            (contents,) = group.try_to_gather(SyncPoint.BATCH, _checksum(own))
        elif self.by_sources and (odd := first_to_differ(contents)):
            raise UserError(
                f"{group.name(odd)} has decoded another row than {group.name(0)} from the same "
                "source: give all tasks the same files, and start again with --fresh"
            )
        odd = first_to_differ(contents)
        self.has_differed |= bool(odd)
        if own:
            has_sources = bool(sources[0]) and not first_to_differ(sources)
            self.by_sources = has_sources and not self.has_differed
        if odd:
            return _leaders(group, [usable(whole_of(each)) for each in own], odd)
        return [each if self._may_stay_partial(each) else whole_of(each) for each in own]

    def wants_own_rows(self) -> bool:
        return self.by_sources and self._is_right is not False

    def _may_stay_partial(self, batch: Any) -> bool:
        if self._is_right is None and self.by_sources and not batch.has_all:
            self._is_right = batch.is_right()
        return self.wants_own_rows()


def _checksum(own: Sequence[Any]) -> int:
    return checksums.of_tensors(tf.nest.flatten(list(map(whole_of, own)), True))


def _leaders(group: WorkerGroup, own: Sequence[Any], odd: int) -> list[Any]:
    group.say_once(
        f"{group.name(odd)} has read other data than the leader, so the leader sends its batches "
        "to all tasks. If the data's order and augmentation had a seed, that would not be needed"
    )
    return batches.from_all_tasks(group.tasks, [] if group.rank else own, _spec_of(own[0]))


def pooled(group: WorkerGroup, own: Sequence[Any]) -> list[Any]:
    """For input of which each task reads its own part: each step's batch, from the tasks' parts."""
    every = batches.from_all_tasks(group.tasks, own, _spec_of(own[0]))
    steps = [every[at :: len(own)] for at in range(len(own))]
    if all(map(batches.can_join, steps)):
        return list(map(batches.joined, steps))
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
