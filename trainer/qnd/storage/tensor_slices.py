"""Writes and reads a checkpoint's large tables a few rows at a time.

Each piece is a slice in TensorFlow's own format, so any reader sees one tensor under one name.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import tensorflow as tf

from qnd.storage.tensor_bundle import DATA_SUFFIX

SLICE_BYTES = 64 << 20


class Rows(Protocol):
    """A table that no task need hold whole."""

    @property
    def spec(self) -> Any:
        """The `tf.TensorSpec` of the whole."""

    def read(self, span: range) -> Any: ...

    def write(self, span: range, rows: Any) -> None: ...


def bytes_of(spec: Any) -> int:
    """Of a spec, a tensor or a variable. 0 if its shape is not known."""
    return int((spec.shape.num_elements() or 0) * spec.dtype.size)


def spans(spec: Any) -> list[range]:
    count = spec.shape[0]
    most = max(1, SLICE_BYTES * count // max(1, bytes_of(spec)))
    return [range(at, min(at + most, count)) for at in range(0, count, most)]


def write(
    checkpoint: str, write_others: Callable[[str], None], tables: Mapping[str, Rows]
) -> str | None:
    """Returns the name of a table that holds a NaN, if any does."""
    if not tables:
        write_others(checkpoint)
        return None
    prefixes, poisoned = [f"{checkpoint}.piece-0"], None
    write_others(prefixes[0])
    for name, table in tables.items():
        for span in spans(table.spec):
            prefixes.append(f"{checkpoint}.piece-{len(prefixes)}")
            rows = table.read(span)
            with tf.device("CPU:0"):
                tf.raw_ops.SaveV2(
                    prefix=prefixes[-1],
                    tensor_names=[name],
                    shape_and_slices=[_slice(table.spec.shape, span)],
                    tensors=[rows := tf.convert_to_tensor(rows)],
                )
                poisoned = poisoned or (name if has_nan(rows) else None)
    with tf.device("CPU:0"):
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=prefixes, destination_prefix=checkpoint, delete_old_dirs=False
        )
    return poisoned


def has_nan(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating and tf.reduce_any(tf.math.is_nan(tensor)))


def is_sliced(prefix: str) -> bool:
    """Without pieces, qnd writes one data file."""
    return not tf.io.gfile.exists(prefix + DATA_SUFFIX)


def restore(prefix: str, name: str, dtype: Any, region: str = "") -> Any:
    """A tensor that a variable can take over, where a reader's array would be copied twice."""
    with tf.device("CPU:0"):
        return tf.raw_ops.RestoreV2(
            prefix=prefix, tensor_names=[name], shape_and_slices=[region], dtypes=[dtype]
        )[0]


def read(prefix: str, name: str, spec: Any) -> Iterator[tuple[range, Any]]:
    restored = functools.partial(restore, prefix, name, spec.dtype)

    # For each slice of a tensor that is stored whole, TensorFlow would read all of it.
    whole = None if is_sliced(prefix) else restored("")
    for span in spans(spec):
        yield span, restored(_slice(spec.shape, span)) if whole is None else _rows(whole, span)


def load(prefix: str, name: str, table: Rows) -> None:
    for span, rows in read(prefix, name, table.spec):
        table.write(span, rows)


def assign(table: Rows, whole: Any) -> None:
    for span in spans(table.spec):
        table.write(span, _rows(whole, span))


def _rows(whole: Any, span: range) -> Any:
    return whole[span.start : span.stop]


def _slice(shape: Sequence[int], span: range) -> str:
    return f"{' '.join(map(str, shape))} {span.start},{len(span)}{':-' * (len(shape) - 1)}"
