"""Builds the `tf.data` pipeline: read, shard, shuffle, repeat, batch."""

import inspect
import random
from typing import Any

import tensorflow as tf

from qnd import logs
from qnd.arguments import asked_for
from qnd.errors import UserError
from qnd.inputs import queues
from qnd.inputs.lifting import Lifted, NotLiftableError, lift
from qnd.inputs.source import Source

# Reading several files at once mixes data that was written in sorted order.
_FILES_AT_ONCE = 4
_PREFETCHED_BATCHES = 4


def build(source: Source) -> Any:
    if source.files is None:
        returned = source.call()
        if not isinstance(returned, tf.data.Dataset):
            return queues.batch(source, returned)
        return _batches(source, _own_records(source, returned))
    if by_name := asked_for(source.function, filenames=source.own_files):
        dataset = source.call(**by_name)
        if not isinstance(dataset, tf.data.Dataset):
            raise UserError("an input function that takes filenames must return a tf.data.Dataset")
        return _batches(source, _own_records(source, dataset))
    if not inspect.signature(source.function).parameters.keys() - {"mode", "batch_size"}:
        raise UserError(
            "the input function must take filename_queue or filenames; "
            "if it finds its own data, use def_run(prepare_filename_queues=False)"
        )
    try:
        lifted = lift(source)
    except NotLiftableError as error:
        reason = str(error)
    else:
        return _batches(source, _read(source, lifted))
    batch = queues.read(source)
    if source.is_training:
        logs.say(f"the input function {reason}, so it runs on queues, which is slower than tf.data")
    return batch


def _read(source: Source, lifted: Lifted) -> Any:
    files = source.own_files
    # Tasks that share files by record must all see the records in one order.
    mix = source.is_training and not source.shards_by_record
    names = tf.data.Dataset.from_tensor_slices(random.sample(files, len(files)) if mix else files)
    if mix:
        names = names.shuffle(source.filename_capacity)
    records = names.interleave(lifted.records, cycle_length=_FILES_AT_ONCE if mix else 1)
    return _own_records(source, records).map(lifted.parse)


def _own_records(source: Source, dataset: Any) -> Any:
    return dataset.shard(source.shards, source.shard) if source.shards_by_record else dataset


def _batches(source: Source, dataset: Any) -> Any:
    if source.is_training:
        if source.batch_inputs:
            dataset = dataset.shuffle(source.example_capacity)
        dataset = dataset.repeat()
    if source.batch_inputs:
        dataset = dataset.batch(source.batch_size)
    return dataset.prefetch(_PREFETCHED_BATCHES)
