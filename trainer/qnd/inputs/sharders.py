"""How each style of input is divided among its readers, and shuffled for an epoch."""

import dataclasses
import functools
import os
import pickle
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from qnd.adapter import tf_datasets
from qnd.inputs import in_memory, remote_files
from qnd.inputs.epochs import ShardFn, shuffled
from qnd.inputs.own_shuffles import OwnShuffles
from qnd.inputs.py_datasets import PyBatches
from qnd.inputs.queue_conversion import ConvertedReader
from qnd.inputs.source import Source
from qnd.inputs.tuning import unconverted
from qnd.runtime.seeding import seeded_python

Dataset = tf.data.Dataset

# Reading several files at once mixes data that was written in sorted order.
_FILES_AT_ONCE = 4
_MAY_NOT_END = re.compile("Repeat|Generator|Random|Counter|Scan")


class RecordSharder:
    """The unparsed records of a converted function's files."""

    may_be_endless = shuffles_itself = has_lost_order = False

    def __init__(self, source: Source, converted: ConvertedReader) -> None:
        self._source, self._converted = source, converted

    def among(self, readers: int, needed: Mapping[int, int], *, afresh: bool = False) -> ShardFn:
        source = self._source
        files = tf.constant([os.fsencode(file) for file in source.files or ()])
        by_record = source.shares_by_record(readers)

        def ahead(names: Any) -> Any:
            return remote_files.ahead(names) if source.is_stored else names

        def share(number: Any, epoch: Any, seed: Any) -> Any:
            names = Dataset.from_tensor_slices(files)
            if by_record:  # So all readers must see the records in one order.
                records = ahead(names).flat_map(self._converted.records).shard(readers, number)
            elif source.shuffles and seed is not None:
                names = shuffled(names.shard(readers, number), len(source.files or ()), seed)
                records = ahead(names).interleave(
                    self._converted.records, cycle_length=_FILES_AT_ONCE
                )
            else:
                records = ahead(names.shard(readers, number)).flat_map(self._converted.records)
            return _mixed(source, records, source.example_capacity, seed)

        return share


class ResultSharder:
    """What a function returns: a dataset's elements, or the numbers of arrays' rows."""

    def __init__(self, source: Source, seed: int) -> None:
        self._source, self._seed = source, seed
        self._results: dict[tuple[str, ...], Any] = {}
        self._shuffles = OwnShuffles(seed)
        self.may_be_endless = self.shuffles_itself = self.has_lost_order = False

    @property
    def results(self) -> list[Any]:
        return list(self._results.values())

    def result(self, share: int, readers: int) -> Any:
        """A dataset, `Arrays`, `PyBatches`, or else whatever the function gave."""
        files = tuple(self._source.files_of(share, readers))
        kept = self._source.kept_arrays if files == tuple(self._source.files or ()) else None
        if files not in self._results:
            self._results[files] = result = kept[files] if kept else self._call(files)
            if kept is not None and isinstance(result, in_memory.Arrays):
                kept[files] = result
        return self._results[files]

    def _call(self, files: Sequence[str]) -> Any:
        arguments = {"filenames": list(files)} if files else {}
        call = functools.partial(self._source.call, **arguments)
        drawn = _drawn()
        with (
            tf.init_scope() if self._source.gives_arrays else nullcontext(),
            self._shuffles.seeding(),
        ):
            returned = call()
        if isinstance(returned, keras.utils.PyDataset) and _drawn() != drawn:
            with seeded_python(self._seed):  # It shuffles as it is made, which all must do alike.
                returned = call()
        is_unbounded = self._source.epochs is None or self._source.is_plain
        if isinstance(returned, Iterator):
            self.may_be_endless |= is_unbounded
            return in_memory.from_generator(call, is_training=self._source.is_training)
        if isinstance(returned, Dataset):
            stages = " ".join(tf_datasets.stages_of(returned))
            self.may_be_endless |= is_unbounded and bool(_MAY_NOT_END.search(stages))
            self.shuffles_itself |= "Shuffle" in stages
            is_shared = self._source.shares_by_record(self._source.shards)
            return self._shuffles.as_in_all_tasks(returned) if is_shared else returned
        if isinstance(returned, keras.utils.PyDataset):
            return PyBatches(returned, self._seed)
        is_arrays = in_memory.is_arrays(returned) and not self._source.is_plain
        return in_memory.Arrays(returned) if is_arrays else returned

    def among(self, readers: int, needed: Mapping[int, int], *, afresh: bool = False) -> ShardFn:
        source = self._source
        is_one = source.shares_by_record(readers) or source.files is None
        # A reader that takes turns comes to each share's files once in so many epochs.
        period = readers if source.takes_turns(readers) and not is_one else 1
        results = {n: self.result(n, readers) for n in ([0] if is_one else sorted(needed))}
        if afresh and self.shuffles_itself:
            # Each pass over such a dataset changes the order of the next.
            results = {n: self._call(source.files_of(n, readers)) for n in sorted(needed)}
            is_one = False
        for n, result in results.items() if self.shuffles_itself else ():
            passes = (min(needed.values()) if is_one else needed[n]) // period
            self.has_lost_order |= not self._shuffles.pass_over(result, passes)

        def share(number: Any, epoch: Any, seed: Any) -> Any:
            parts = [
                self._elements(result).take(-tf.cast(is_one or tf.equal(number, n), tf.int64))
                for n, result in results.items()
            ]
            elements = functools.reduce(Dataset.concatenate, parts)
            if source.shares_by_record(readers):
                elements = elements.shard(readers, number)
            if isinstance(next(iter(results.values())), Dataset):
                return _mixed(source, elements, source.example_capacity, seed)
            whole = tf.maximum(elements.cardinality(), 1)
            if isinstance(self.results[0], PyBatches):  # `fit` shuffles its batches too.
                mixed = _mixed(
                    dataclasses.replace(source, batch_inputs=True), elements, whole, seed
                )
                return mixed.map(unconverted(lambda batch: tf.stack([epoch, batch])))
            return _mixed(source, elements, whole, seed)

        return share

    def _elements(self, result: Any) -> Any:
        if isinstance(result, Dataset):
            return result
        first = sum(each.rows for each in self.results[: self.results.index(result)])
        return Dataset.range(first, first + result.rows)


def _drawn() -> Any:
    return random.getstate(), pickle.dumps(np.random.get_state())


def _mixed(source: Source, dataset: Any, capacity: Any, seed: Any) -> Any:
    is_wanted = source.shuffles and source.batch_inputs and seed is not None
    return shuffled(dataset, capacity, seed) if is_wanted else dataset
