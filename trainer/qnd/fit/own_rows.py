"""Rewrites a `tf.data` pipeline so that a task decodes only its own rows of each batch.

A `map` with no state commutes with every stage that does not look at its elements. So it moves
behind `batch`, where a task knows which rows are its own. Each batch keeps its sources, such as the
names of its files, from which any task can still decode all of it.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from qnd.adapter import keras_data, tf_datasets, tf_functions, tf_pipelines
from qnd.inputs.tuning import unconverted
from qnd.keras_model.step import graph, partition, schedule
from qnd.keras_model.step.emitter import Emitter, Tensors, either
from qnd.keras_model.step.layouts import NotSplittableError
from qnd.keras_model.step.partition import ROWS, Batch, Reach
from qnd.keras_model.step.shards import LocalShares, Share

# From flat tensors to flat tensors.
Function = Callable[[Sequence[Any]], Sequence[Any]]

# Any other map costs less than moving it would.
_COSTLY = ("ReadFile", "Decode", "Parse", "Resize", "ScaleAndTranslate", "RFFT", "StringSplit")
_HARMLESS = ("ReadFile", "Assert")
_ROWS_AT_ONCE = 32


@dataclass(frozen=True)
class Deferred:
    """`decode` makes the pipeline's elements from those of `sources`."""

    sources: Any
    decode: Function = list
    is_costly: bool = False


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
        if not _is_dense(dataset):
            return None
        behind, *_ = tf_datasets.inputs_of(dataset) or [None]
        if batch := tf_pipelines.batching(dataset):
            return self._batched(behind, batch)
        function = _pure_map(dataset)
        stage = None if function else tf_pipelines.passing_on(dataset)
        if not (inner := (function or stage) and self.rewrite(behind)):
            return None
        if stage:
            return Rewritten(stage(inner.dataset), inner.decode, inner.whole)
        return self._mapped(inner, function)

    def _batched(self, rows: Any, batch: tf_pipelines.Stage) -> Rewritten | None:
        deferred = _deferred(rows)
        if not (deferred.is_costly and _has_one_shape(rows) and _has_one_shape(deferred.sources)):
            return None
        specs = tf.nest.flatten(rows.element_spec)

        def decode(sources: Sequence[Any]) -> Any:
            return tf.map_fn(
                unconverted(lambda row: list(deferred.decode(row))),
                list(sources),
                fn_output_signature=specs,
                parallel_iterations=_ROWS_AT_ONCE,
            )

        return self._by_shares(batch(deferred.sources), decode)

    def rewrite_arrays(self, dataset: Any) -> tuple[Rewritten, list[Any]]:
        """For Keras' dataset over arrays, whose sources are the rows' numbers. Also the arrays."""
        numbers, arrays, gather = keras_data.parts_of_arrays(dataset)
        made = self._by_shares(numbers, lambda sources: _called(gather, [*sources, *arrays]))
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
                Emitter(LocalShares([share]), None).emit(plan, steps.waves, tensors)
                return [tensors[each, ROWS][0] for each in loaded.outputs]

            is_all = tf.equal(share.count, share.rows)
            return sources, tuple(either(is_all, lambda: _called(function, rows), split)), first

        return Rewritten(
            inner.dataset.map(unconverted(on_own)),
            inner.decode,
            lambda sources: _called(function, inner.whole(sources)),
        )


def _deferred(dataset: Any) -> Deferred:
    """What has nothing costly to defer stays the very dataset that it is."""
    inputs = tf_datasets.inputs_of(dataset)
    if tf_pipelines.is_zip(dataset):
        return _zipped(dataset, list(map(_deferred, inputs)))
    if function := _pure_map(dataset):
        inner = _deferred(inputs[0])
        kinds = (node.op for node in tf_functions.operations_in(function))
        is_costly = inner.is_costly or any(each.startswith(_COSTLY) for each in kinds)
        if is_costly and _has_one_shape(inner.sources):
            return Deferred(inner.sources, lambda x: _called(function, inner.decode(x)), True)
    elif (stage := tf_pipelines.passing_on(dataset)) and (inner := _deferred(inputs[0])).is_costly:
        return Deferred(stage(inner.sources), inner.decode, True)
    return Deferred(dataset)


def _zipped(dataset: Any, parts: Sequence[Deferred]) -> Deferred:
    if not any(each.is_costly for each in parts):
        return Deferred(dataset)
    counts = [len(tf.nest.flatten(each.sources.element_spec)) for each in parts]

    def decode(sources: Sequence[Any]) -> list[Any]:
        left = iter(sources)
        pairs = zip(parts, counts, strict=True)
        return [x for part, n in pairs for x in part.decode([next(left) for _ in range(n)])]

    return Deferred(tf.data.Dataset.zip(tuple(each.sources for each in parts)), decode, True)


def _pure_map(dataset: Any) -> Any:
    """Its function, if that gives the same for an element whenever and however often it runs."""
    if not (function := tf_pipelines.map_function(dataset)):
        return None
    for node in graph.load(function).all_nodes():
        is_stateful = node.op.op_def.is_stateful and not node.bodies
        if "PyFunc" in node.type or (
            is_stateful and node.type not in (*_HARMLESS, "LookupTableFindV2")
        ):
            return None
    return function


def _called(function: Any, arguments: Sequence[Any]) -> list[Any]:
    return tf_functions.call_in_graph(function, [*arguments, *function.captured_inputs])


def _is_dense(dataset: Any) -> bool:
    return all(type(each) is tf.TensorSpec for each in tf.nest.flatten(dataset.element_spec))


def _has_one_shape(dataset: Any) -> bool:
    specs = tf.nest.flatten(dataset.element_spec)
    return _is_dense(dataset) and all(each.shape.is_fully_defined() for each in specs)
