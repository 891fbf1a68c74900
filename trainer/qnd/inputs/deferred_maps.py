"""Takes the costly maps out of a `tf.data` pipeline, to run them on some of its elements only.

A `map` with no state commutes with every stage that does not look at its elements. So
does one that draws noise with no seed, since one draw of that is as good as another, and one that
is made to draw from a seed which each element is given.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_datasets, tf_functions, tf_pipelines
from qnd.adapter.tf_pipelines import called, is_dense
from qnd.inputs.tuning import unconverted

# Any other map costs less than moving it would.
_COSTLY = ("ReadFile", "Decode", "Parse", "Resize", "ScaleAndTranslate", "RFFT", "StringSplit")
_HARMLESS = {"ReadFile", "Assert", "LookupTableFindV2"}
_ROWS_AT_ONCE = 32
# 2**64 over the golden ratio, whose multiples lie as far from each other as any can.
_SPREAD = 0x9E3779B97F4A7C15 - 2**64

# From an element's flat tensors and its seed, which is None unless some map needs it.
Decode = Callable[[Sequence[Any], Any], Sequence[Any]]
# For a map's function that has a random stream: what stands for it, if anything can.
Stateless = Callable[[Any], Decode | None]


@dataclass(frozen=True)
class Deferred:
    """`decode` makes the pipeline's elements from those of `sources`."""

    sources: Any
    decode: Decode = lambda sources, _: sources
    has_maps: bool = False
    takes_seeds: bool = False


def fold_in(seed: Any, number: Any) -> Any:
    """Another seed for each number."""
    return (seed + tf.cast(number, tf.int64) + 1) * _SPREAD


def deferred(
    dataset: Any, *, may_draw: bool = False, stateless: Stateless | None = None
) -> Deferred:
    """What has nothing costly or `stateless` to defer stays the very dataset that it is.

    Unless it `may_draw`, decoding an element twice gives the same.
    """
    defer = functools.partial(deferred, may_draw=may_draw, stateless=stateless)
    inputs = tf_datasets.inputs_of(dataset)
    if tf_pipelines.is_zip(dataset):
        return _zipped(dataset, list(map(defer, inputs)))
    if batch := tf_pipelines.batching(dataset):
        return _batched(dataset, defer(inputs[0]), batch)
    if function := pure_map(dataset, may_draw=may_draw):
        inner = defer(inputs[0])
        kinds = (node.op for node in tf_functions.operations_in(function))
        is_costly = any(each.startswith(_COSTLY) for each in kinds)
        if inner.has_maps or (is_costly and _has_one_shape(inner.sources)):
            return _mapped(inner, lambda x, _: called(function, x), takes_seeds=inner.takes_seeds)
    elif stateless and (function := tf_pipelines.map_function(dataset)):
        if (decode := stateless(function)) and is_dense((inner := defer(inputs[0])).sources):
            return _mapped(inner, decode, takes_seeds=True)
    elif (stage := tf_pipelines.passing_on(dataset)) and (inner := defer(inputs[0])).has_maps:
        return dataclasses.replace(inner, sources=stage(inner.sources))
    return Deferred(dataset)


def _mapped(inner: Deferred, then: Decode, *, takes_seeds: bool) -> Deferred:
    return Deferred(
        inner.sources, lambda x, seed: then(inner.decode(x, seed), seed), True, takes_seeds
    )


def _batched(dataset: Any, inner: Deferred, batch: tf_pipelines.Stage) -> Deferred:
    (rows,) = tf_datasets.inputs_of(dataset)
    if not (inner.has_maps and _has_one_shape(rows) and _has_one_shape(inner.sources)):
        return Deferred(dataset)

    def decode(sources: Sequence[Any], seed: Any) -> Any:
        seeds = [fold_in(seed, tf.range(tf.shape(sources[0])[0]))] if inner.takes_seeds else []
        return tf.map_fn(
            unconverted(lambda row: list(inner.decode(row[0], next(iter(row[1]), None)))),
            (list(sources), seeds),
            fn_output_signature=tf.nest.flatten(rows.element_spec),
            parallel_iterations=_ROWS_AT_ONCE,
        )

    return dataclasses.replace(inner, sources=batch(inner.sources), decode=decode)


def _zipped(dataset: Any, parts: Sequence[Deferred]) -> Deferred:
    if not (any(x.has_maps for x in parts) and all(is_dense(x.sources) for x in parts)):
        return Deferred(dataset)
    counts = [len(tf.nest.flatten(each.sources.element_spec)) for each in parts]

    def decode(sources: Sequence[Any], seed: Any) -> list[Any]:
        left = iter(sources)
        pairs = zip(parts, counts, strict=True)
        return [x for part, n in pairs for x in part.decode([next(left) for _ in range(n)], seed)]

    sources = tf.data.Dataset.zip(tuple(each.sources for each in parts))
    return Deferred(sources, decode, True, any(each.takes_seeds for each in parts))


def pure_map(dataset: Any, *, may_draw: bool = False) -> Any:
    """Its function, if that gives the same for an element whenever and however often it runs."""
    function = tf_pipelines.map_function(dataset)
    stateful = tf_functions.stateful_in(function) if function else ()
    return function if all(is_harmless(each, may_draw=may_draw) for each in stateful) else None


def is_harmless(node: Any, *, may_draw: bool) -> bool:
    """Of a stateful operation."""
    return node.op in _HARMLESS or (may_draw and _seeds_of(node) == [0, 0])


def has_streams(dataset: Any, after: Any = None) -> bool:
    """Whether an element's noise, or anything else of it, may depend on the elements before."""
    nodes = tf_datasets.operations_in(dataset, after)
    return tf_datasets.writes(dataset, after) or any(any(_seeds_of(each)) for each in nodes)


def _seeds_of(node: Any) -> list[int]:
    return [node.attr[name].i for name in ("seed", "seed2") if name in node.attr]


def _has_one_shape(dataset: Any) -> bool:
    specs = tf.nest.flatten(dataset.element_spec)
    return is_dense(dataset) and all(each.shape.is_fully_defined() for each in specs)
