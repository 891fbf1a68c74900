"""Takes a `tf.data` pipeline apart, and puts its stages on other elements."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_datasets
from qnd.adapter.capability import needed_to

_needed = needed_to("decode only a task's own rows")
_needed_to_share = needed_to("share a dataset that was shuffled outside its input function")
# A shuffle's state is found in its graph, which holds a copy of all data behind it.
_MAX_COPIED_BYTES = 256 << 20

Stage = Callable[[Any], Any]


def _is(dataset: Any, *kinds: str) -> bool:
    return type(dataset).__name__ in kinds


@_needed
def map_function(dataset: Any) -> Any:
    """Of a `map`: the concrete function from its input's flat tensors to its own."""
    is_map = _is(dataset, "_MapDataset", "_ParallelMapDataset")
    return dataset._map_func.function if is_map else None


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
    variant = tf.raw_ops.ShuffleDatasetV3(
        input_dataset=other._variant_tensor,
        buffer_size=shuffle._buffer_size,
        seed=shuffle._seed,
        seed2=shuffle._seed2,
        seed_generator=tf.io.parse_tensor(generator, tf.resource),
        reshuffle_each_iteration=last.attr["reshuffle_each_iteration"].b,
        **other._flat_structure,
    )
    return dataset_ops.UnaryUnchangedStructureDataset(other, variant)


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
    """A copy whose shuffles begin at their first order."""
    from tensorflow.python.data.ops import dataset_ops

    graph = tf_datasets.graph_of(dataset)
    generators = {node.input[-1] for node in graph.node if node.op == "ShuffleDatasetV3"}
    for node in (node for node in graph.node if node.name in generators):
        node.op = "DummySeedGenerator"
        node.ClearField("attr")
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
    return standing_for(dataset_ops._VariantDataset(variant, dataset.element_spec), dataset)
