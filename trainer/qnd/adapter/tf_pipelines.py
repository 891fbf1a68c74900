"""Takes a `tf.data` pipeline apart, and puts its stages on other elements."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_datasets, tf_functions
from qnd.adapter.capability import needed_to
from qnd.adapter.patching import Patch, intercepted, together

_needed = needed_to("decode only a task's own rows")
_needed_to_share = needed_to("read an input function's dataset from its first order")
# A shuffle's state is found in its graph, which holds a copy of all data behind it.
_MAX_COPIED_BYTES = 256 << 20
# These look at their elements, and keep nothing from one pass to the next.
_NOTED = (
    *("filter", "take_while", "ignore_errors", "flat_map", "interleave", "window", "unbatch"),
    *("padded_batch", "ragged_batch", "rebatch", "bucket_by_sequence_length", "group_by_window"),
)
_STAGE = "qnd_stage"

Stage = Callable[[Any], Any]
# From flat tensors to flat tensors.
Function = Callable[[Sequence[Any]], Sequence[Any]]


def _is(dataset: Any, *kinds: str) -> bool:
    return type(dataset).__name__ in kinds


@_needed
def map_function(dataset: Any) -> Any:
    """Of a `map`: the concrete function from its input's flat tensors to its own."""
    is_map = _is(dataset, "_MapDataset", "_ParallelMapDataset")
    return dataset._map_func.function if is_map else None


def called(function: Any, arguments: Sequence[Any]) -> list[Any]:
    return tf_functions.call_in_graph(function, [*arguments, *function.captured_inputs])


def mapped(dataset: Any, function: Function, like: Any) -> Any:
    """With the structure of `like`, and in parallel if that is. Both must be dense."""

    def call(*element: Any) -> Any:
        outputs = function(tf.nest.flatten(element))
        for output, spec in zip(outputs, tf.nest.flatten(like.element_spec), strict=True):
            output.set_shape(spec.shape)
        return tf.nest.pack_sequence_as(like.element_spec, list(outputs))

    is_parallel = "_ParallelMapDataset" in tf_datasets.stages_of(like)
    calls = tf.data.AUTOTUNE if is_parallel else None
    return dataset.map(tf.autograph.experimental.do_not_convert(call), num_parallel_calls=calls)


def is_dense(dataset: Any) -> bool:
    return all(type(each) is tf.TensorSpec for each in tf.nest.flatten(dataset.element_spec))


def is_zip(dataset: Any) -> bool:
    return _is(dataset, "_ZipDataset")


@_needed
def batching(dataset: Any) -> Stage | None:
    """Of a `batch`: what batches another dataset in the same way."""
    if _is(dataset, "_BatchDataset", "_ParallelBatchDataset"):
        return lambda other: other.batch(dataset._batch_size, dataset._drop_remainder)
    return None


@_needed
def passing_on(dataset: Any) -> Stage | None:
    """Likewise, of a stage that hands its elements on without looking at them."""
    if _is(dataset, "_OptionsDataset", "_AssertCardinalityDataset"):
        return lambda other: other
    if _is(dataset, "_PrefetchDataset"):
        return lambda other: other.prefetch(int(dataset._buffer_size))
    for name in ("repeat", "take", "skip"):
        if _is(dataset, f"_{name.title()}Dataset"):
            return lambda other: getattr(other, name)(dataset._count)
    if _is(dataset, "_ShuffleDataset") and bytes_behind(dataset) <= _MAX_COPIED_BYTES:
        return lambda other: _shuffled_like(dataset, other)
    return None


@_needed
def zipped_like(original: Any, parts: Sequence[Any]) -> Any:
    from tensorflow.python.data.util import nest

    return tf.data.Dataset.zip(nest.pack_sequence_as(original._datasets, parts))


@_needed
def noting_stages() -> Patch:
    """For `taken_off`, of the stages that are made within it."""

    def call(method: Callable[..., Any], dataset: Any, *positional: Any, **named: Any) -> Any:
        made = method(dataset, *positional, **named)
        vars(made)[_STAGE] = dataset, lambda other: method(other, *positional, **named)
        return made

    return together(intercepted(tf.data.Dataset, name, call) for name in _NOTED)


@_needed
def taken_off(dataset: Any) -> tuple[Any, Stage] | None:
    """What its last stage reads, and what puts that stage on another dataset."""
    if noted := vars(dataset).get(_STAGE):
        return noted  # type: ignore[no-any-return]
    stage = _last_stage(dataset)
    return stage and (tf_datasets.inputs_of(dataset)[0], stage)


def _last_stage(dataset: Any) -> Stage | None:
    """If it can be put on another dataset with no new trace of the script's code."""
    if map_function(dataset):
        return lambda other: _put_on(other, dataset, _mapped(dataset, other))
    return batching(dataset) or passing_on(dataset)


def bytes_behind(dataset: Any) -> int:
    def size(tensor: Any) -> Any:
        if tensor.dtype == tf.string:
            return tf.reduce_sum(tf.cast(tf.strings.length(tensor), tf.int64))
        return tensor.shape.num_elements() * tensor.dtype.size

    return sum(int(size(each)) for each in tf_datasets.tensors_in(dataset))


@_needed
def _shuffled_like(shuffle: Any, other: Any) -> Any:
    """The two share their generator, so an iterator of either moves both on to the next order."""
    from tensorflow.python.data.ops import dataset_ops

    nodes = {node.name: node for node in tf_datasets.graph_of(shuffle).node}
    (last,) = (nodes[node.input[0]] for node in nodes.values() if node.op == "_Retval")
    generator = nodes[last.input[-1]].attr["value"].tensor.SerializeToString()
    variant = _shuffled(shuffle, other, tf.io.parse_tensor(generator, tf.resource))
    return dataset_ops.UnaryUnchangedStructureDataset(other, variant)


def _shuffled(shuffle: Any, other: Any, generator: Any) -> Any:
    return tf.raw_ops.ShuffleDatasetV3(
        input_dataset=other._variant_tensor,
        buffer_size=shuffle._buffer_size,
        seed=shuffle._seed,
        seed2=shuffle._seed2,
        seed_generator=generator,
        reshuffle_each_iteration=shuffle._reshuffle_each_iteration,
        **other._flat_structure,
    )


@_needed
def standing_for(dataset: Any, original: Any) -> Any:
    """It reads as `dataset` does, and to those who look into it, it is made of `original`."""
    from tensorflow.python.data.ops import dataset_ops

    dataset = dataset.with_options(original.options())
    made = dataset_ops._VariantDataset(dataset._variant_tensor, dataset.element_spec)
    made._inputs, made._kept = lambda: [original], dataset
    return made


@_needed_to_share
def has_seed(shuffle: Any) -> bool:
    return bool(shuffle._seed or shuffle._seed2)


@_needed_to_share
def with_new_shuffles(dataset: Any) -> Any:
    """The same stages on the same data, whose shuffles begin at their first order.

    None if a stage that follows a shuffle is of a kind that cannot be put on another.
    """
    if not tf_datasets.shuffles_in(dataset):
        return dataset
    behind, *others = tf_datasets.inputs_of(dataset)
    if others or (other := with_new_shuffles(behind)) is None:
        return None
    if _is(dataset, "_ShuffleDataset"):
        return _put_on(other, dataset, _shuffled(dataset, other, tf.raw_ops.DummySeedGenerator()))
    if _is(dataset, "_OptionsDataset"):
        return other.with_options(dataset.options())
    stage = _last_stage(dataset)
    return stage and stage(other)


def _put_on(other: Any, stage: Any, variant: Any) -> Any:
    made = copy.copy(stage)
    made._input_dataset = other
    tf.data.Dataset.__init__(made, variant)
    return made


def _mapped(stage: Any, other: Any) -> Any:
    """By the very same function, since tracing it again might give another."""
    function = map_function(stage)
    named = {
        "input_dataset": other._variant_tensor,
        "other_arguments": function.captured_inputs,
        "f": function,
        "preserve_cardinality": True,
        **stage._flat_structure,
    }
    if _is(stage, "_MapDataset"):
        return tf.raw_ops.MapDataset(**named)
    return tf.raw_ops.ParallelMapDatasetV2(
        num_parallel_calls=stage._num_parallel_calls, deterministic=stage._deterministic, **named
    )


@_needed_to_share
def copy_with_new_shuffles(dataset: Any) -> Any:
    """For any stages, at the cost of a copy of all data behind them."""
    from tensorflow.python.data.ops import dataset_ops

    graph = tf_datasets.graph_of(dataset)
    generators = {node.input[-1] for node in graph.node if node.op == "ShuffleDatasetV3"}
    for node in (node for node in graph.node if node.name in generators):
        node.op = "DummySeedGenerator"
        node.ClearField("attr")
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return standing_for(dataset_ops._VariantDataset(variant, dataset.element_spec), dataset)
