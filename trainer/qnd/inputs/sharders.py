"""How each style of input is divided among its readers, and shuffled for an epoch."""

import dataclasses
import functools
import os
import pickle
import random
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from qnd.adapter import keras_seeds, tf_datasets, tf_pipelines
from qnd.inputs import in_memory, numbered_noise, remote_files
from qnd.inputs.deferred_maps import Deferred, deferred, fold_in, has_streams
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

    may_be_endless = shuffles_itself = has_lost_order = has_streams = False

    def __init__(self, source: Source, converted: ConvertedReader) -> None:
        self._source, self._converted = source, converted

    def among(self, readers: int, needed: Mapping[int, int], *, afresh: bool = False) -> ShardFn:
        source = self._source
        files = tf.constant([os.fsencode(file) for file in source.files or ()])
        by_record = source.shares_by_record(readers)

        def ahead(names: Any) -> Any:
            return remote_files.ahead(names) if source.is_stored else names

        def share(number: Any, epoch: Any, seed: Any, skipped: Any) -> Any:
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
            return _mixed(source, records, source.example_capacity, seed).skip(skipped)

        return share


class ResultSharder:
    """What a function returns: a dataset's elements, or the numbers of arrays' rows."""

    def __init__(self, source: Source, seed: int) -> None:
        self._source, self._seed = source, seed
        self._results: dict[tuple[str, ...], Any] = {}
        self._shuffles = OwnShuffles(seed)
        self.may_be_endless = self.shuffles_itself = self.has_lost_order = self.has_streams = False

    @property
    def results(self) -> list[Any]:
        return list(self._results.values())

    def result(self, share: int, readers: int) -> Any:
        """A dataset, `Arrays`, `PyBatches`, or else whatever the function gave."""
        files = tuple(self._source.files_of(share, readers))
        if files not in self._results:
            self._results[files] = self._open(files)
        return self._results[files]

    def _open(self, files: Sequence[str]) -> Any:
        result = self._kept_or_called(files)
        if not isinstance(result, Dataset):
            return result
        stages = " ".join(tf_datasets.stages_of(result))
        self.may_be_endless |= self._is_unbounded and bool(_MAY_NOT_END.search(stages))
        self.shuffles_itself |= bool(tf_datasets.shuffles_in(result))
        is_shared = self._source.shares_by_record(self._source.shards)
        return self._shuffles.as_in_all_tasks(result) if is_shared else result

    @property
    def _is_unbounded(self) -> bool:
        return self._source.epochs is None or self._source.is_plain

    def _kept_or_called(self, files: Sequence[str]) -> Any:
        source, seed = self._source, self._seed
        if source.kept is None or source.shares_itself or len(files) < len(source.files or ()):
            return self._call(files)
        result = source.kept.get(seed)
        if result is None or (isinstance(result, Dataset) and not tf.executing_eagerly()):
            result = self._call(files)
            is_dataset = isinstance(result, Dataset) and self._can_keep(result)
            if not (is_dataset or isinstance(result, in_memory.Arrays)):
                return result
            source.kept[seed] = result
        return self._shuffles.from_the_start(result) if isinstance(result, Dataset) else result

    def _can_keep(self, dataset: Any) -> bool:
        if not self._shuffles.can_keep(dataset):
            return False
        return not tf_datasets.has_other_state(self._decoding_last(dataset).sources)

    def _call(self, files: Sequence[str]) -> Any:
        arguments = {"filenames": list(files)} if files else {}
        call = functools.partial(self._source.call, **arguments)
        drawn = _drawn()
        with (
            tf.init_scope() if self._source.gives_arrays else nullcontext(),
            self._shuffles.seeding(),
            tf_pipelines.noting_stages(),
            keras_seeds.noting_unseeded() as seed_layers,
        ):
            returned = call()
        if isinstance(returned, Dataset):  # Alike in whichever task reads these files.
            seed_layers(self._seed + zlib.crc32(repr(list(map(os.path.basename, files))).encode()))
        if isinstance(returned, keras.utils.PyDataset) and _drawn() != drawn:
            with seeded_python(self._seed):  # It shuffles as it is made, which all must do alike.
                returned = call()
        if isinstance(returned, Iterator):
            self.may_be_endless |= self._is_unbounded
            return in_memory.from_generator(call, is_training=self._source.is_training)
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
            results = {n: self._open(source.files_of(n, readers)) for n in sorted(needed)}
            is_one = False
        for n, result in results.items() if self.shuffles_itself else ():
            passes = (min(needed.values()) if is_one else needed[n]) // period
            self.has_lost_order |= not self._shuffles.pass_over(result, passes)

        parts = {
            n: self._part(result, readers, None if is_one else n) for n, result in results.items()
        }

        def share(number: Any, epoch: Any, seed: Any, skipped: Any) -> Any:
            chosen = [
                part(number, epoch, seed, skipped).take(
                    -tf.cast(is_one or tf.equal(number, n), tf.int64)
                )
                for n, part in parts.items()
            ]
            return functools.reduce(Dataset.concatenate, chosen)

        return share

    def _part(self, result: Any, readers: int, share: int | None) -> ShardFn:
        """For that `share`, or for any."""
        source, pass_seed = self._source, None

        def own(elements: Any, number: Any) -> Any:
            return elements.shard(readers, number) if source.shares_by_record(readers) else elements

        def of_dataset(number: Any, epoch: Any, seed: Any, skipped: Any) -> Any:
            # Readers that share by record number the same elements.
            files = 0 if source.shares_by_record(readers) else number if share is None else share
            of_pass = fold_in(fold_in(0, epoch), files)
            if pass_seed is not None:
                pass_seed.assign(of_pass)
            sources = later.sources.enumerate() if later.takes_seeds else later.sources
            rest = _mixed(source, own(sources, number), source.example_capacity, seed).skip(skipped)

            def decode(flat: Sequence[Any]) -> Sequence[Any]:
                if not later.takes_seeds:
                    return later.decode(flat, None)
                return later.decode(flat[1:], fold_in(of_pass, flat[0]))

            return tf_pipelines.mapped(rest, decode, result) if later.has_maps else rest

        def of_rows(number: Any, epoch: Any, seed: Any, skipped: Any) -> Any:
            first = sum(each.rows for each in self.results[: self.results.index(result)])
            rows = own(Dataset.range(first, first + result.rows), number)
            whole = tf.maximum(rows.cardinality(), 1)
            if not isinstance(result, PyBatches):
                return _mixed(source, rows, whole, seed).skip(skipped)
            # `fit` shuffles its batches too.
            mixed = _mixed(dataclasses.replace(source, batch_inputs=True), rows, whole, seed)
            return mixed.skip(skipped).map(unconverted(lambda batch: tf.stack([epoch, batch])))

        if not isinstance(result, Dataset):
            return of_rows
        later = self._decoding_last(result)
        if source.stateless_maps and tf.executing_eagerly() and has_streams(later.sources):
            with suppress(Exception):  # As in `_decoding_last`.
                stateless, seed = source.stateless_maps(self._seed), numbered_noise.seed_variable()
                if (rebuilt := numbered_noise.numbered(result, stateless, seed)) is not None:
                    later, pass_seed = self._decoding_last(rebuilt, has_noise=False), seed
            self.has_streams |= pass_seed is None
        return of_dataset

    def _decoding_last(self, dataset: Any, *, has_noise: bool = True) -> Deferred:
        """So a reader decodes neither the rows of others, nor those that it skips."""
        source = self._source
        if tf.executing_eagerly() and tf_pipelines.is_dense(dataset):
            with suppress(Exception):  # What nobody foresaw must end slow and right.
                if source.stateless_maps and has_noise and has_streams(dataset):
                    stateless = source.stateless_maps(self._seed)
                    later = deferred(dataset, may_draw=True, stateless=stateless)
                    # All or none, since two streams may have to give the same numbers.
                    if not has_streams(later.sources):
                        return later
                if source.shards > 1:
                    return deferred(dataset, may_draw=True)
        return Deferred(dataset)


def _drawn() -> Any:
    return random.getstate(), pickle.dumps(np.random.get_state())


def _mixed(source: Source, dataset: Any, capacity: Any, seed: Any) -> Any:
    is_wanted = source.shuffles and source.batch_inputs and seed is not None
    return shuffled(dataset, capacity, seed) if is_wanted else dataset
