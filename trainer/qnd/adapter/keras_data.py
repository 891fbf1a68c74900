"""How Keras' `fit` reads arrays, generators and PyDatasets."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from qnd.adapter.capability import needed_to
from qnd.adapter.patching import Patch, intercepted

_needed = needed_to("resume the input of fit")


@_needed
def dropping_unread_batches(when: Callable[[], bool]) -> Patch:
    """What a finite PyDataset's workers have read ahead would be the next epoch's first batches."""
    from keras.src.trainers.data_adapters import py_dataset_adapter

    @_needed
    def stop(original: Callable[..., None], enqueuer: Any, *more: Any, **named: Any) -> None:
        original(enqueuer, *more, **named)
        if when() and enqueuer.py_dataset.num_batches is not None:
            enqueuer.ready_queue.queue.clear()

    return intercepted(py_dataset_adapter.PyDatasetEnqueuer, "stop", stop)


class PyDatasetSource(NamedTuple):
    dataset: Any
    # Of the batches of a pass that begins now, in Keras' order.
    numbers: Callable[[], list[int]]
    load: Callable[[int], Any]


class _Numbers(list[int]):
    num_batches = property(len)


def _py_batches(epochs: Any) -> PyDatasetSource | None:
    """None unless each epoch loads all of a `PyDataset`, one batch after another."""
    adapter = epochs.data_adapter
    if not hasattr(adapter, "py_dataset") or adapter.enqueuer or not adapter.num_batches:
        return None
    if epochs.steps_per_epoch not in (None, adapter.num_batches):
        return None

    @_needed
    def numbers() -> list[int]:
        counting = copy.copy(adapter)
        counting.py_dataset = _Numbers(range(adapter.py_dataset.num_batches))
        counting._standardize_batch = int
        return list(counting._get_iterator())

    standardized = adapter._standardize_batch
    return PyDatasetSource(
        adapter.py_dataset, numbers, lambda at: standardized(adapter.py_dataset[at])
    )


@_needed
def wrapping_datasets(wrap: Callable[[Any, bool, PyDatasetSource | None], Any]) -> Patch:
    """Keras iterates over `wrap(dataset, is_of_arrays, py_batches)` in place of its dataset."""
    from keras.src.backend.tensorflow.trainer import TFEpochIterator
    from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

    @_needed
    def dataset_of(original: Callable[[Any], Any], epochs: Any) -> Any:
        is_of_arrays = isinstance(epochs.data_adapter, ArrayDataAdapter)
        return wrap(original(epochs), is_of_arrays, _py_batches(epochs))

    return intercepted(TFEpochIterator, "_get_iterator", dataset_of)


@_needed
def parts_of_arrays(dataset: Any) -> tuple[Any, list[Any], Any]:
    """Of Keras' dataset over arrays: its batches of row numbers, the arrays, and the concrete
    function that takes those rows from them.
    """
    while not hasattr(dataset, "_map_func"):
        (dataset,) = dataset._inputs()
    numbers, repeated = dataset._input_dataset._inputs()
    return numbers, list(repeated._input_dataset._tensors), dataset._map_func.function


@_needed
def reading_generators_ahead(is_wanted: bool) -> Patch:
    """Whether Keras reads from a Python generator before a step asks for the batch."""
    from keras.src.trainers.data_adapters import generator_data_adapter

    @_needed
    def dataset_of(original: Callable[[Any], Any], adapter: Any) -> Any:
        if is_wanted:
            return original(adapter)
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False
        return original(adapter)._input_dataset.with_options(options)

    return intercepted(generator_data_adapter.GeneratorDataAdapter, "get_tf_dataset", dataset_of)


@_needed
def first_epoch_of(model: Any) -> int | None:
    """Where `BackupAndRestore` has told `fit` to begin, in this call and all later ones."""
    return model._initial_epoch  # type: ignore[no-any-return]


@_needed
def set_first_epoch(model: Any, epoch: int | None) -> None:
    model._initial_epoch = epoch
