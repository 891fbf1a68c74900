"""Builds the `tf.data` pipeline: read, share, shuffle, repeat, parse, batch."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_datasets
from qnd.inputs import in_memory, queues
from qnd.inputs.epochs import Epochs, ReaderState
from qnd.inputs.py_datasets import PyBatches
from qnd.inputs.queue_conversion import ConvertedReader, NotConvertibleError, convert
from qnd.inputs.sharders import RecordSharder, ResultSharder
from qnd.inputs.source import Source
from qnd.inputs.tuning import unconverted
from qnd.inputs.vectorization import NotVectorizableError
from qnd.process import logs
from qnd.process.errors import UserError

_PREFETCHED_BATCHES = 4
# Parsing many batches in one go spreads the cost of each operation, while they fit in the cache.
_RECORDS_AT_ONCE = 1024
_BYTES_AT_ONCE = 1024 * 1024
# These leave a dataset's elements as batched as they were.
_KEEPS_BATCHES = ("Map", "Prefetch", "Options", "Cache", "Repeat", "Shuffle", "Take", "Skip")
_ALREADY_BATCHED = (
    "the input function's dataset is batched, and qnd batches it again: "
    "leave out its batch(), or use batch_inputs=False"
)


@dataclass(frozen=True)
class Stream:
    # Of (offsets, batch). Whoever has shown a batch has reached the largest of its offsets.
    dataset: Any
    # Whether it never ends and its batches all have one size.
    is_even: bool = False
    # What may be wrong, should the model not fit the batches.
    hint: str | None = None
    is_of_arrays: bool = False
    # Whether qnd makes the batches, and so pads with zeros what differs in length.
    is_padded: bool = False

    @property
    def batch_spec(self) -> Any:
        return self.dataset.element_spec[1]

    def without_offsets(self) -> Any:
        return self.dataset.map(unconverted(lambda _, batch: batch))


def build(source: Source, reader_state: ReaderState) -> Any:
    """A `Stream`, or one batch's tensors if the input takes real queues."""
    parameters = inspect.signature(source.function).parameters
    if source.files is None or "filenames" in parameters:
        return _from_result(source, reader_state)
    if not parameters.keys() - {"mode", "batch_size"}:
        raise UserError(
            "the input function must take filename_queue or filenames; "
            "if it finds its own data, use def_run(prepare_filename_queues=False)"
        )
    try:
        converted = convert(source)
    except NotConvertibleError as error:
        reason = str(error)
    else:
        records = Epochs(source, RecordSharder(source, converted), reader_state)
        return _stream(source, _parse(source, converted, records))
    _tell(source, f"{reason}, so it runs on queues, which is slower than tf.data")
    return queues.read(source)


def _tell(source: Source, what: str) -> None:
    if source.is_training:
        logs.say_once(f"the input function {what}")


def _stream(source: Source, dataset: Any, hint: str | None = None) -> Stream:
    is_even = source.batch_inputs and source.epochs is None
    return Stream(dataset, is_even=is_even, hint=hint, is_padded=source.batch_inputs)


def _from_result(source: Source, reader_state: ReaderState) -> Any:
    # Tasks that have different data must not agree on an order for it.
    sharder = ResultSharder(
        source, reader_state.position.seed + source.shard * source.shares_itself
    )
    epochs = Epochs(source, sharder, reader_state)
    result = sharder.result(epochs.first_share, len(reader_state.position.offsets))
    if isinstance(result, tf.data.Dataset):
        return _from_dataset(source, epochs.with_offsets(), result)
    if isinstance(result, PyBatches):
        source = dataclasses.replace(source, batch_inputs=False, threads=1)
    elif not isinstance(result, in_memory.Arrays):
        return result if source.is_plain else queues.batch(source, result)
    rows = epochs.with_offsets()
    rows = rows.batch(source.batch_size) if source.batch_inputs else rows
    take = type(result).taker(sharder.results)
    batches = _map(source, rows, lambda offsets, rows: (offsets, take(rows)))
    stream = _stream(source, batches.prefetch(_PREFETCHED_BATCHES))
    return dataclasses.replace(stream, is_of_arrays=isinstance(result, in_memory.Arrays))


def _from_dataset(source: Source, elements: Any, users: Any) -> Stream:
    stages = itertools.dropwhile(
        lambda stage: any(kind in stage for kind in _KEEPS_BATCHES), tf_datasets.stages_of(users)
    )
    hint = _ALREADY_BATCHED if source.batch_inputs and "Batch" in next(stages, "") else None
    if hint and source.is_training:
        logs.warn(hint)
    batches = _batches(source, elements).with_options(tf_datasets.options_of(users))
    return _stream(source, batches, hint)


def _parse(source: Source, converted: ConvertedReader, records: Epochs) -> Any:
    try:
        if not source.batch_inputs:
            raise NotVectorizableError("makes its own batches")
        parse_batch = converted.batch_parser()
    except NotVectorizableError as error:
        _tell(source, f"{error}, so it runs on each record by itself")
        parse = converted.parser()
        parsed = _map(source, records.with_offsets(), lambda offset, x: (offset, parse(x)))
        return _batches(source, parsed)
    _tell(source, "runs on whole batches")
    example_bytes = sum(t.shape.num_elements() * t.dtype.size for t in converted.outputs)
    at_once = min(_RECORDS_AT_ONCE, _BYTES_AT_ONCE // max(example_bytes, 1))
    size = source.batch_size
    chunks = records.with_offsets(size * max(1, at_once // size))
    parsed = _map(source, chunks, lambda offsets, chunk: (offsets, parse_batch(chunk)))
    # An endless input has no remainder. Saying so fixes the shapes, which makes each step cheaper.
    return parsed.prefetch(1).rebatch(size, drop_remainder=source.epochs is None)


def _map(source: Source, dataset: Any, function: Callable[[Any, Any], Any]) -> Any:
    threads = source.threads if source.threads > 1 else None
    return dataset.map(unconverted(function), num_parallel_calls=threads)


def _batches(source: Source, dataset: Any) -> Any:
    if source.batch_inputs:
        specs = tf.nest.flatten(dataset.element_spec)
        is_dense = all(isinstance(s, tf.TensorSpec) and s.shape.rank is not None for s in specs)
        if is_dense and not all(spec.shape.is_fully_defined() for spec in specs):
            dataset = dataset.padded_batch(source.batch_size)
        else:
            dataset = dataset.batch(source.batch_size)
    return dataset.prefetch(_PREFETCHED_BATCHES)
