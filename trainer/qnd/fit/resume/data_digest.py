"""A digest of the arrays and files behind `fit`'s input, taken without iterating over it."""

import os
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from qnd.adapter import tf_datasets
from qnd.fit import checksums
from qnd.fit.resume import files_read

# Of a larger array, only evenly spaced rows count.
_ARRAY_BYTES = 256 << 20
# What a text is reckoned at.
_TEXT_BYTES = 256
_STARTED = time.time()


def of(data: Any) -> str:
    """Input that runs Python, such as a generator, has no part in it."""
    digests = files_read.Digests()
    parts = [
        _of_array(each, digests) for leaf in keras.tree.flatten(data) for each in _arrays(leaf)
    ]
    return f"{checksums.of_value(parts):x}"


def files_named_by(dataset: Any) -> list[str]:
    texts = (each for each in tf_datasets.tensors_in(dataset) if each.dtype == tf.string)
    return [os.fsdecode(name) for each in texts for name in _paths_in(np.ravel(each))]


def _arrays(leaf: Any) -> Iterator[Any]:
    if isinstance(leaf, tf.data.Dataset):
        yield from tf_datasets.tensors_in(leaf)
        yield from tf_datasets.constants_in(leaf)
    elif isinstance(leaf, tf.RaggedTensor | tf.SparseTensor):
        yield from tf.nest.flatten(leaf, expand_composites=True)
    elif hasattr(leaf, "columns"):
        yield from (column for _, column in leaf.items())
    elif isinstance(leaf, np.ndarray | tf.Tensor) or hasattr(leaf, "to_numpy"):
        yield leaf


def _of_array(given: Any, digests: files_read.Digests) -> Any:
    # A tensor's own memory is read where it lies.
    is_numeric = isinstance(given, tf.Tensor) and (
        given.dtype.is_integer or given.dtype.is_floating
    )
    array = np.atleast_1d(tf_datasets.without_a_copy(given) if is_numeric else np.asarray(given))
    cost = array.size * _TEXT_BYTES if array.dtype.hasobject else array.nbytes
    rows = array[:: cost // _ARRAY_BYTES + 1]
    if not array.dtype.hasobject:
        return array.shape, zlib.crc32(np.ascontiguousarray(rows).view(np.uint8).data)
    if not len(paths := _paths_in(rows.ravel())):
        return array.shape, checksums.of_value(rows.tolist())
    # Their names may hold a temporary folder's.
    chosen = paths[:: len(paths) // files_read.MAX_FILES + 1]
    return array.shape, [_of_file(os.fsdecode(each), digests) for each in chosen]


def _paths_in(texts: Any) -> Any:
    is_text = len(texts) and isinstance(texts[0], str | bytes)
    return texts if is_text and os.path.isfile(texts[0]) else ()


def _of_file(path: str, digests: files_read.Digests) -> str | None:
    with suppress(OSError):
        # One that the script has just written need not have the same bytes each time.
        if os.path.getmtime(path) < _STARTED:
            return digests.of(path)
    return None
