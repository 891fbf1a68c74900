"""What Keras reads in place of the datasets that it makes for `fit`."""

import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from qnd.adapter import keras_data
from qnd.fit.context import FitContext
from qnd.fit.feeder import Feeder
from qnd.fit.partial_batches import partial_arrays, partial_dataset
from qnd.fit.reader import LazyDataset
from qnd.fit.resume import read_ahead
from qnd.inputs.tuning import tuned


class SharedDatasets:
    """For training or for validation."""

    def __init__(
        self,
        context: FitContext,
        feeder: Feeder,
        arguments: Mapping[str, Any],
        *,
        is_training: bool,
    ) -> None:
        self._context, self._feeder = context, feeder
        self._steps = arguments["steps_per_epoch" if is_training else "validation_steps"]
        own_rows = None if is_training else arguments["validation_batch_size"]
        self._rows = own_rows or arguments["batch_size"] or 32
        # By the dataset that Keras has made of arrays.
        self._arrays: dict[Any, Any] = {}
        self._for_replay = functools.lru_cache(1)(read_ahead.with_fixed_buffers)

    def in_place_of(
        self,
        dataset: Any,
        is_of_arrays: bool,
        py_batches: keras_data.PyDatasetSource | None,
        *,
        is_live: bool,
    ) -> Any:
        context, feeder = self._context, self._feeder
        if not isinstance(dataset, tf.data.Dataset):  # A strategy has distributed it.
            return dataset
        is_shared = context.group.is_shared and feeder.runner.is_traced_by_keras
        is_shared &= not context.shuffles.is_in_callback
        if is_of_arrays:
            return self._of_arrays(dataset, is_live=is_live, is_shared=is_shared)
        # Its iterator is dropped part way, and a later call goes on from how far it had read.
        if self._steps and not is_live:
            dataset = self._for_replay(dataset)
        if not is_shared or feeder.reader.is_own_share:
            return dataset
        if py_batches and is_live:
            return feeder.in_turns(py_batches, dataset)
        # Python may draw from a generator that the script uses too, so its pace must not change.
        if feeder.reader.runs_python:
            return dataset
        return partial_dataset(dataset, context.workspace.root) or dataset

    def _of_arrays(self, dataset: Any, *, is_live: bool, is_shared: bool) -> Any:
        # With the autotuner, an epoch can end with a wait of seconds.
        if not is_live:
            return LazyDataset(tuned(dataset))
        if not is_shared:
            return tuned(dataset)
        if dataset not in self._arrays:
            self._arrays[dataset] = partial_arrays(tuned(dataset), self._rows) or tuned(dataset)
        return self._arrays[dataset]
