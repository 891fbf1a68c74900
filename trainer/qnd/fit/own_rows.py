"""Rewrites a `tf.data` pipeline so that a task decodes only its own rows of each batch.

Its costly maps move behind `batch`, where a task knows which rows are its own. Each batch keeps its
sources, such as the names of its files, from which any task can still decode all of it.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from qnd.adapter import keras_data, tf_datasets, tf_pipelines
from qnd.adapter.tf_pipelines import Function, called
from qnd.inputs.deferred_maps import deferred, pure_map
from qnd.inputs.tuning import unconverted
from qnd.keras_model.step import graph, partition, schedule
from qnd.keras_model.step.emitter import Emitter, Tensors, either
from qnd.keras_model.step.layouts import NotSplittableError
from qnd.keras_model.step.partition import ROWS, Batch, Reach
from qnd.keras_model.step.shards import LocalShares, Share


@dataclass(frozen=True)
class Rewritten:
    # Its elements are a batch's sources, some of its rows, and the number of the first of those.
    dataset: Any
    # From sources: the rows as they are batched, and the batch after all later maps.
    decode: Function
    whole: Function


class Rewriter:
    def __init__(self, place: Any) -> None:
        """The variable holds the rank and the size that the next batches are decoded for."""
        self._place = place

    def rewrite(self, dataset: Any) -> Rewritten | None:
        """None if that could change the batches, or would save nothing."""
        if not tf_pipelines.is_dense(dataset):
            return None
        behind, *_ = tf_datasets.inputs_of(dataset) or [None]
        if tf_pipelines.batching(dataset):
            batches = deferred(dataset)
            if not batches.has_maps:
                return None
            return self._by_shares(batches.sources, lambda sources: batches.decode(sources, None))
        function = pure_map(dataset)
        stage = None if function else tf_pipelines.passing_on(dataset)
        if not (inner := (function or stage) and self.rewrite(behind)):
            return None
        if stage:
            return Rewritten(stage(inner.dataset), inner.decode, inner.whole)
        return self._mapped(inner, function)

    def rewrite_arrays(self, dataset: Any) -> tuple[Rewritten, list[Any]]:
        """For Keras' dataset over arrays, whose sources are the rows' numbers. Also the arrays."""
        numbers, arrays, gather = keras_data.parts_of_arrays(dataset)
        made = self._by_shares(numbers, lambda sources: called(gather, [*sources, *arrays]))
        return dataclasses.replace(made, dataset=made.dataset.prefetch(1)), arrays

    def _by_shares(self, batches: Any, decode: Function) -> Rewritten:
        """`batches` are of sources."""

        def decode_own(*element: Any) -> Any:
            sources = tf.nest.flatten(element)
            rows, (rank, size) = tf.shape(sources[0])[0], tf.unstack(self._place.read_value())
            # With fewer rows than tasks, each takes all. A size of 0 asks for one row.
            is_split = (size > 0) & (size <= rows)
            share = Share.even(rows, tf.where(is_split, rank, 0), tf.where(is_split, size, 1))
            first, count = share.first, tf.where(tf.equal(size, 0), 1, share.count)
            return tuple(sources), tuple(decode([x[first : first + count] for x in sources])), first

        return Rewritten(batches.map(unconverted(decode_own)), decode, decode)

    def _mapped(self, inner: Rewritten, function: Any) -> Rewritten | None:
        """A map over batches is split as a step is, if it needs no other task's rows."""
        loaded = graph.load(function)
        given = loaded.inputs[: len(loaded.inputs) - len(function.captured_inputs)]
        try:
            plan = partition.plan_for(loaded, Batch(inputs=given, is_split=True), Reach(0))
            steps = schedule.schedule(plan, [(x, ROWS) for x in loaded.outputs], with_effects=True)
        except NotSplittableError:
            return None
        facts = [plan.facts[each] for each in loaded.outputs]
        if steps.exchanged() or not all(
            x.layout == ROWS and x.dims and x.dims[0] == plan.premises.rows for x in facts
        ):
            return None

        def on_own(sources: Any, rows: Any, first: Any) -> Any:
            share = Share(first, tf.shape(rows[0])[0], tf.shape(sources[0])[0])
            tensors: Tensors = {(x, ROWS): [y] for x, y in zip(given, rows, strict=True)}
            captured = zip(loaded.inputs[len(given) :], function.captured_inputs, strict=True)
            tensors |= {(x, None): tf.identity(y) for x, y in captured}

            def split() -> list[Any]:
                Emitter(LocalShares([share]), None, is_exact=True).emit(plan, steps.waves, tensors)
                return [tensors[each, ROWS][0] for each in loaded.outputs]

            is_all = tf.equal(share.count, share.rows)
            return sources, tuple(either(is_all, lambda: called(function, rows), split)), first

        return Rewritten(
            inner.dataset.map(unconverted(on_own)),
            inner.decode,
            lambda sources: called(function, inner.whole(sources)),
        )
