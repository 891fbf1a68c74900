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
from qnd.inputs.widening import NotWidenableError

# Reading several files at once mixes data that was written in sorted order.
_FILES_AT_ONCE = 4
_PREFETCHED_BATCHES = 4
# Parsing many batches in one go spreads the cost of each operation.
_RECORDS_AT_ONCE = 1024
_BYTES_AT_ONCE = 8 * 1024 * 1024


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
        return _parse(source, lifted, _read(source, lifted))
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
    return _own_records(source, records)


def _parse(source: Source, lifted: Lifted, records: Any) -> Any:
    try:
        if not source.batch_inputs:
            raise NotWidenableError("makes its own batches")
        parse_batch = lifted.batch_parser()
    except NotWidenableError as error:
        if source.is_training:
            logs.say(f"the input function {error}, so it runs on each record by itself")
        return _batches(source, records.map(lifted.parser()))
    if source.is_training:
        logs.say("the input function runs on whole batches")
        records = records.shuffle(source.example_capacity).repeat()
    example_bytes = sum(t.shape.num_elements() * t.dtype.size for t in lifted.outputs)
    at_once = min(_RECORDS_AT_ONCE, _BYTES_AT_ONCE // max(example_bytes, 1))
    size = source.batch_size
    chunks = records.batch(size * max(1, at_once // size)).map(parse_batch)
    return chunks.prefetch(1).rebatch(size)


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
