"""Converts a queue-style input function to `tf.data`.

The function is traced once. Its reader becomes a dataset of records, and whatever it does to the
record that it read becomes a function to map over them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from qnd.inputs import remote_files
from qnd.inputs.source import Source
from qnd.inputs.tuning import unconverted
from qnd.inputs.vectorization import NotVectorizableError, vectorize

v1 = tf.compat.v1

_STATEFUL_COLLECTIONS = {
    v1.GraphKeys.QUEUE_RUNNERS: "starts queues of its own",
    v1.GraphKeys.TABLE_INITIALIZERS: "makes a lookup table",
    v1.GraphKeys.GLOBAL_VARIABLES: "makes a variable",
    v1.GraphKeys.LOCAL_VARIABLES: "makes a variable",
}


class NotConvertibleError(Exception):
    """The message completes "the input function ..."."""


@dataclass(frozen=True, kw_only=True)
class ConvertedReader:
    # From a file's name to the dataset of its records.
    records: Callable[[Any], Any]
    # The traced graph's record, and what the user's function returned for it.
    record: Any
    returned: Any
    function: Any

    @property
    def outputs(self) -> list[Any]:
        return list(tf.nest.flatten(self.returned, expand_composites=True))

    def parser(self) -> Callable[[Any], Any]:
        """From a record to its example."""
        pruned = self.function.prune(self.record, self.outputs)

        def parse(record: Any) -> Any:
            results = pruned(record)
            for result, output in zip(results, self.outputs, strict=True):
                result.set_shape(output.shape)  # Pruning forgets the user's own set_shape.
            return tf.nest.pack_sequence_as(self.returned, results, expand_composites=True)

        return unconverted(parse)

    def batch_parser(self) -> Callable[[Any], Any]:
        """From a vector of records to their batch. Raises NotVectorizableError."""
        if not all(isinstance(part, tf.Tensor) for part in tf.nest.flatten(self.returned)):
            raise NotVectorizableError("gives values of varying length")
        vectorized = vectorize(self.record, self.outputs)
        return unconverted(
            lambda records: tf.nest.pack_sequence_as(self.returned, vectorized(records))
        )


def convert(source: Source) -> ConvertedReader:
    traced: dict[str, Any] = {}

    def trace() -> None:
        # tf.queue.FIFOQueue would make its operation outside the traced graph.
        handle = tf.raw_ops.FIFOQueueV2(component_types=[tf.string], shapes=[[]])
        traced["queue"] = tf.queue.QueueBase([tf.string], [()], None, handle)
        traced["returned"] = source.call(traced["queue"])

    try:
        function = v1.wrap_function(trace, [])
    except Exception as error:
        # If the function itself is at fault, it raises again on real queues, with a plain trace.
        raise NotConvertibleError("cannot be traced") from error
    graph = function.graph
    for collection, reason in _STATEFUL_COLLECTIONS.items():
        if graph.get_collection(collection):
            raise NotConvertibleError(reason)
    reads = traced["queue"].queue_ref.consumers()
    if [op.type for op in reads] != ["ReaderReadV2"]:
        raise NotConvertibleError("does not make exactly one reader.read(filename_queue)")
    key, record = reads[0].outputs
    reader = reads[0].inputs[0]
    outputs = tf.nest.flatten(traced["returned"], expand_composites=True)
    if not all(isinstance(output, tf.Tensor) for output in outputs):
        raise NotConvertibleError("returns something other than tensors")
    if key.consumers() or any(output is key for output in outputs) or len(reader.consumers()) > 1:
        raise NotConvertibleError("uses its reader's key or state")
    if graph.external_captures:
        raise NotConvertibleError("uses tensors from outside")
    read = _records_of(reader.op)
    records = unconverted(
        (lambda name: read(remote_files.path_of(name))) if source.is_stored else read
    )
    return ConvertedReader(
        records=records, record=record, returned=traced["returned"], function=function
    )


def _records_of(reader: Any) -> Callable[[Any], Any]:
    attr = reader.get_attr

    def packing(name: Any, declared: Any = "") -> Any:
        return declared or tf.where(tf.strings.regex_full_match(name, r".*\.gz"), "GZIP", "")

    if reader.type == "TFRecordReaderV2":
        return lambda name: tf.data.TFRecordDataset(name, packing(name, attr("compression_type")))
    if reader.type == "TextLineReaderV2":
        return lambda name: tf.data.TextLineDataset(name, packing(name)).skip(
            attr("skip_header_lines")
        )
    if reader.type == "WholeFileReaderV2":
        return lambda name: tf.data.Dataset.from_tensors(tf.io.read_file(name))
    if reader.type == "FixedLengthRecordReaderV2" and not attr("hop_bytes"):
        return lambda name: tf.data.FixedLengthRecordDataset(
            name,
            attr("record_bytes"),
            attr("header_bytes"),
            attr("footer_bytes"),
            compression_type=packing(name, attr("encoding")),
        )
    raise NotConvertibleError(f"reads with a {reader.type.removesuffix('V2')} that tf.data lacks")
