"""Takes the costly maps out of a `tf.data` pipeline, to run them on some of its elements only.

A `map` with no state commutes with every stage that does not look at its elements. So
does one that draws noise with no seed, since one draw of that is as good as another.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_datasets, tf_functions, tf_pipelines
from qnd.adapter.tf_pipelines import Function, called, is_dense
from qnd.inputs.tuning import unconverted

# Any other map costs less than moving it would.
_COSTLY = ("ReadFile", "Decode", "Parse", "Resize", "ScaleAndTranslate", "RFFT", "StringSplit")
_HARMLESS = {"ReadFile", "Assert", "LookupTableFindV2"}
_ROWS_AT_ONCE = 32


@dataclass(frozen=True)
class Deferred:
    """`decode` makes the pipeline's elements from those of `sources`."""

    sources: Any
    decode: Function = list
    is_costly: bool = False


def deferred(dataset: Any, *, may_draw: bool = False) -> Deferred:
    """What has nothing costly to defer stays the very dataset that it is.

    Unless it `may_draw`, decoding an element twice gives the same.
    """
    defer = functools.partial(deferred, may_draw=may_draw)
    inputs = tf_datasets.inputs_of(dataset)
    if tf_pipelines.is_zip(dataset):
        return _zipped(dataset, list(map(defer, inputs)))
    if batch := tf_pipelines.batching(dataset):
        return _batched(dataset, defer(inputs[0]), batch)
    if function := pure_map(dataset, may_draw=may_draw):
        inner = defer(inputs[0])
        kinds = (node.op for node in tf_functions.operations_in(function))
        is_costly = any(each.startswith(_COSTLY) for each in kinds)
        if inner.is_costly or (is_costly and _has_one_shape(inner.sources)):
            return Deferred(inner.sources, lambda x: called(function, inner.decode(x)), True)
    elif (stage := tf_pipelines.passing_on(dataset)) and (inner := defer(inputs[0])).is_costly:
        return Deferred(stage(inner.sources), inner.decode, True)
    return Deferred(dataset)


def _batched(dataset: Any, inner: Deferred, batch: tf_pipelines.Stage) -> Deferred:
    (rows,) = tf_datasets.inputs_of(dataset)
    if not (inner.is_costly and _has_one_shape(rows) and _has_one_shape(inner.sources)):
        return Deferred(dataset)

    def decode(sources: Sequence[Any]) -> Any:
        return tf.map_fn(
            unconverted(lambda row: list(inner.decode(row))),
            list(sources),
            fn_output_signature=tf.nest.flatten(rows.element_spec),
            parallel_iterations=_ROWS_AT_ONCE,
        )

    return Deferred(batch(inner.sources), decode, True)


def _zipped(dataset: Any, parts: Sequence[Deferred]) -> Deferred:
    if not (any(x.is_costly for x in parts) and all(is_dense(x.sources) for x in parts)):
        return Deferred(dataset)
    counts = [len(tf.nest.flatten(each.sources.element_spec)) for each in parts]

    def decode(sources: Sequence[Any]) -> list[Any]:
        left = iter(sources)
        pairs = zip(parts, counts, strict=True)
        return [x for part, n in pairs for x in part.decode([next(left) for _ in range(n)])]

    return Deferred(tf.data.Dataset.zip(tuple(each.sources for each in parts)), decode, True)


def pure_map(dataset: Any, *, may_draw: bool = False) -> Any:
    """Its function, if that gives the same for an element whenever and however often it runs."""
    function = tf_pipelines.map_function(dataset)
    for node in tf_functions.stateful_in(function) if function else ():
        if node.op not in _HARMLESS and not (may_draw and _draws_with_no_seed(node)):
            return None
    return function


def _draws_with_no_seed(node: Any) -> bool:
    return all(name in node.attr and not node.attr[name].i for name in ("seed", "seed2"))


def _has_one_shape(dataset: Any) -> bool:
    specs = tf.nest.flatten(dataset.element_spec)
    return is_dense(dataset) and all(each.shape.is_fully_defined() for each in specs)
