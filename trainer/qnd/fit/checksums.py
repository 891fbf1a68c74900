"""Short numbers that are equal in all tasks, and after a restart, if what they stand for is."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_functions

_SAMPLED = 4096
# An eager operation for each variable would cost a ResNet a step's time in each epoch.
_VARIABLES_PER_CALL = 16


def of_value(value: Any) -> int:
    return _hash(repr(value).encode())


def of_tensors(tensors: Iterable[Any]) -> int:
    """Fast enough for each batch."""
    plain = [x for x in tensors if isinstance(x, tf.Tensor) and x.dtype != tf.variant]
    return _hash(b"".join(b"%a%s" % (x.shape, _fingerprint(x).numpy().tobytes()) for x in plain))


def of_each(variables: Iterable[Any]) -> list[int]:
    """Of all the values of each of these Keras variables that has any."""
    replicas = tf.distribute.get_strategy().experimental_local_results
    by_dtype = defaultdict[Any, list[Any]](list)
    for value in (each.value for each in variables):
        if value.shape.num_elements():
            by_dtype[value.dtype].append(replicas(value)[0].handle)
    found: list[int] = []
    with tf.init_scope():
        for dtype, handles in by_dtype.items():
            for start in range(0, len(handles), _VARIABLES_PER_CALL):
                some = handles[start : start + _VARIABLES_PER_CALL]
                rows = tf_functions.call_flat(_fingerprinting(dtype, len(some)), some).numpy()
                found += (_hash(each.tobytes()) for each in rows)
    return found


@functools.cache
def _fingerprinting(dtype: Any, count: int) -> Any:
    def read(*handles: Any) -> Any:
        values = (tf.raw_ops.ReadVariableOp(resource=each, dtype=dtype) for each in handles)
        return tf.concat([_fingerprint(tf.reshape(each, [1, -1])) for each in values], 0)

    specs = [tf.TensorSpec([], tf.resource)] * count
    return tf.function(read, autograph=False).get_concrete_function(*specs)


def sampling(variables: Sequence[Any]) -> Callable[[], int]:
    """A function for the variables' values. Of a large one it reads only evenly spaced elements."""

    def read() -> Any:
        by_dtype = defaultdict[Any, list[Any]](list, {tf.int32: [tf.constant([0])]})
        for variable in variables:
            flat = tf.reshape(variable.read_value(), [-1])
            stride = (variable.shape.num_elements() or 0) // _SAMPLED | 1
            by_dtype[flat.dtype].append(flat if stride == 1 else flat[::stride])
        return tf.concat([_fingerprint(tf.concat(x, 0)[None]) for x in by_dtype.values()], 0)

    function = tf.function(read, autograph=False).get_concrete_function()
    return lambda: _hash(tf_functions.call_flat(function, []).numpy().tobytes())


def _fingerprint(tensor: Any) -> Any:
    rows = tensor if tensor.shape.rank else tensor[None]
    return tf.raw_ops.Fingerprint(data=rows, method=_method())


@functools.cache
def _method() -> Any:
    """As text, it would send each eager call down a slow path."""
    with tf.init_scope(), tf.device("CPU:0"):
        return tf.constant("farmhash64")


def of_batch(batch: Any) -> int:
    """As a save records it."""
    leaves = [x for x in tf.nest.flatten(batch, expand_composites=True) if isinstance(x, tf.Tensor)]
    plain = [x for x in leaves if x.dtype != tf.variant]
    return _hash(b"".join(tf.io.serialize_tensor(x).numpy() for x in plain))


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest())
