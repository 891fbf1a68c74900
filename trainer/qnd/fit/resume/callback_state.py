"""Plain Python data, such as a callback's state, as JSON and arrays. Loading it runs no code."""

import hashlib
import random
from collections import deque
from collections.abc import Mapping, MutableMapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from qnd.process import logs

_PREFIX = "qnd/fit/"
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}
# A callback that picks one of these also turns its `min_delta` round, and must not do so twice.
_COMPARISONS = {"less": keras.ops.less, "greater": keras.ops.greater}
_HOLDERS = (keras.Layer, keras.Metric, keras.random.SeedGenerator, tf.random.Generator)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


class _Weights(list[Any]):
    """The values of a layer's or a metric's variables."""


class _Drawn(list[Any]):
    """Holds the state of one of Python's or NumPy's random generators."""


class NotSerializableError(Exception):
    pass


def encode(value: Any, arrays: MutableMapping[str, Any]) -> Any:
    """JSON that refers to what it adds to `arrays`. Equal values give equal JSON."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "OU":
        # A tensor would turn text into bytes.
        return {
            "objects": encode(np.ravel(value).tolist(), arrays),
            "as": [value.dtype.str, value.shape],
        }
    if isinstance(value, np.ndarray | np.generic | tf.Tensor | tf.Variable | keras.Variable):
        try:
            content = tf.make_tensor_proto(np.asarray(value)).SerializeToString()
        except (TypeError, ValueError, NotImplementedError):
            raise NotSerializableError from None
        name = _PREFIX + hashlib.blake2b(content, digest_size=12).hexdigest()
        arrays[name] = content
        return {"array": name, "is_tensor": isinstance(value, tf.Tensor)}
    if value is None or type(value) in (bool, int, float, str):
        return value
    for name, comparison in _COMPARISONS.items():
        if value is comparison:
            return {"comparison": name}
    if isinstance(value, dict):
        return {"dict": [[encode(k, arrays), encode(v, arrays)] for k, v in value.items()]}
    if isinstance(value, deque):
        return {"deque": [encode(each, arrays) for each in value], "maxlen": value.maxlen}
    if type(value) in _COLLECTIONS.values():
        return {type(value).__name__: [encode(each, arrays) for each in value]}
    raise NotSerializableError


def encode_attribute(value: Any, arrays: MutableMapping[str, Any]) -> Any:
    """Also of a layer, a metric or a random generator, which only `assign` can put back."""
    if isinstance(value, _HOLDERS):
        return {"weights": [encode(each, arrays) for each in _variables_of(value)]}
    if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
        return {"drawn": encode(_state_of(value), arrays)}
    return encode(value, arrays)


def decode(record: Any, arrays: Mapping[str, Any]) -> Any:
    if not isinstance(record, dict):
        return record
    if "array" in record:
        array = tf.make_ndarray(type(tf.make_tensor_proto(0)).FromString(arrays[record["array"]]))
        return tf.constant(array) if record["is_tensor"] else array[()]
    if "comparison" in record:
        return _COMPARISONS[record["comparison"]]
    if "weights" in record:
        return _Weights(decode(each, arrays) for each in record["weights"])
    if "drawn" in record:
        return _Drawn([decode(record["drawn"], arrays)])
    if "objects" in record:
        items, (dtype, shape) = decode(record["objects"], arrays), record["as"]
        return np.fromiter(items, dtype, len(items)).reshape(shape)[()]
    if "dict" in record:
        return {decode(k, arrays): decode(v, arrays) for k, v in record["dict"]}
    if "deque" in record:
        return deque((decode(each, arrays) for each in record["deque"]), record["maxlen"])
    ((kind, items),) = record.items()
    return _COLLECTIONS[kind](decode(each, arrays) for each in items)


def assign(owner: Any, name: str, value: Any) -> None:
    """In place where that is possible, since the script may hold the same list or variable."""
    old = getattr(owner, name, None)
    if isinstance(value, _Weights):
        variables = _variables_of(old) if isinstance(old, _HOLDERS) else []
        if [tuple(each.shape) for each in variables] == list(map(np.shape, value)):
            for variable, each in zip(variables, value, strict=True):
                variable.assign(each)
        else:
            logs.warn(f"a callback's {name} is not built yet, so it does not get its saved weights")
    elif isinstance(value, _Drawn):
        if not isinstance(old, _GENERATORS):
            logs.warn(f"the random generator {name} is not made yet, so it does not get its state")
        elif isinstance(old, np.random.Generator):
            old.bit_generator.state = value[0]
        else:
            (old.setstate if isinstance(old, random.Random) else old.set_state)(value[0])
    elif isinstance(old, tf.Variable | keras.Variable):
        old.assign(value)
    elif isinstance(old, list) and isinstance(value, list):
        old[:] = value
    elif isinstance(old, dict) and isinstance(value, dict):
        old.clear()
        old.update(value)
    else:
        setattr(owner, name, value)


def needs_a_holder(value: Any) -> bool:
    """Whether what `decode` gave is only the contents of an object."""
    return isinstance(value, _Weights | _Drawn)


def _variables_of(holder: Any) -> list[Any]:
    return (
        list(holder.variables) if isinstance(holder, keras.Layer | keras.Metric) else [holder.state]
    )


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return (
        generator.getstate()
        if isinstance(generator, random.Random)
        else generator.get_state(legacy=False)
    )
