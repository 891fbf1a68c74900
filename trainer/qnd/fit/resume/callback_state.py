"""Plain Python data, such as a callback's state, as JSON and arrays. Loading it runs no code."""

import functools
import random
from collections import Counter, deque
from collections.abc import Callable, Mapping, MutableMapping
from datetime import date, datetime, timedelta
from pathlib import Path
from types import MappingProxyType
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from fastcrc import crc64

from qnd.process import logs

VARIABLES = (tf.Variable, keras.Variable)

# None where only the JSON is wanted.
_Arrays = MutableMapping[str, Any] | None

_PREFIX = "qnd/fit/"
_NONE: Mapping[int, str] = MappingProxyType({})
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
# A callback that picks one of these also turns its `min_delta` round, and must not do so twice.
_BY_NAME: dict[str, Any] = {"less": keras.ops.less, "greater": keras.ops.greater}
# The others make a `defaultdict`'s defaults.
_BY_NAME |= {each.__name__: each for each in (int, float, str, list, dict, set, Counter, deque)}
_NAMES = {id(value): name for name, value in _BY_NAME.items()}
# The class, and to its text and back.
_TEXTS: dict[str, tuple[type, Callable[[Any], str], Callable[[str], Any]]] = {
    "path": (type(Path()), str, Path),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "time": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "microseconds": (
        timedelta,
        lambda span: str(span // timedelta.resolution),
        lambda text: int(text) * timedelta.resolution,
    ),
}
_CONSTANTS = frozenset(kind for kind, _, _ in _TEXTS.values())
_HOLDERS = (keras.Layer, keras.Metric, keras.random.SeedGenerator, tf.random.Generator)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)

_classes: dict[str, type] = {}


class _Weights(list[Any]):
    """The values of a layer's or a metric's variables."""


class _Drawn(list[Any]):
    """Holds the state of one of Python's or NumPy's random generators."""


class NotSerializableError(Exception):
    pass


def encode(value: Any, arrays: _Arrays, names: Mapping[int, str] = _NONE) -> Any:
    """JSON that refers to what it adds to `arrays`. Equal values give equal JSON.

    An object with one of these `names`, by its id, is only referred to.
    """
    if value is None or type(value) in (bool, int, float, str):
        return value
    if id(value) in _NAMES:
        return {"named": _NAMES[id(value)]}
    if id(value) in names:
        return {"object": names[id(value)], "class": name_of(type(value))}
    if isinstance(value, np.generic) and value.dtype.char in "?bBhHiIlLqQefd":
        return {"number": value.item(), "as": value.dtype.str}
    for name, (kind, to_text, _) in _TEXTS.items():
        if type(value) is kind:
            return {name: to_text(value)}
    return encode_contents(value, arrays, names)


def encode_contents(value: Any, arrays: _Arrays, names: Mapping[int, str]) -> Any:
    """Of an array, a variable or a collection."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "OU":
        # A tensor would turn text into bytes.
        return {
            "objects": encode(np.ravel(value).tolist(), arrays),
            "as": [value.dtype.str, list(value.shape)],
        }
    if isinstance(value, (np.ndarray, np.generic, tf.Tensor, *VARIABLES)):
        try:
            return _encode_array(np.asarray(value), arrays) | {
                "is_tensor": isinstance(value, tf.Tensor)
            }
        except (TypeError, ValueError, NotImplementedError, tf.errors.OpError):
            raise NotSerializableError from None
    if isinstance(value, dict):
        pairs = list(value.items())
        return {"dict": [[encode(each, arrays, names) for each in pair] for pair in pairs]}
    for name, kind in (("deque", deque), *_COLLECTIONS.items()):
        if isinstance(value, kind):
            record: dict[str, Any] = {name: [encode(each, arrays, names) for each in list(value)]}
            if hasattr(type(value), "_fields"):
                record["class"] = name_of(type(value))
            return record | {"maxlen": value.maxlen} if kind is deque else record
    raise NotSerializableError


def _encode_array(array: Any, arrays: _Arrays) -> dict[str, Any]:
    is_text = tf.as_dtype(array.dtype) == tf.string
    checksum = crc64.xz(repr(array.tolist()).encode()) if is_text else checksum_of(array)
    name = f"{_PREFIX}{checksum:016x}"
    if arrays is not None and name not in arrays:
        arrays[name] = tf.make_tensor_proto(array).SerializeToString()
    return {"array": name, "size": array.nbytes}


def checksum_of(array: Any) -> int:
    checksum = crc64.xz(repr((array.dtype, array.shape)).encode())
    return crc64.xz(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, checksum)


def encode_attribute(value: Any, arrays: _Arrays, names: Mapping[int, str] = _NONE) -> Any:
    """Also of a layer, a metric or a random generator, which only `assign` can put back."""
    if id(value) in names:
        return encode(value, arrays, names)
    if isinstance(value, _HOLDERS):
        return {"weights": [encode(each, arrays) for each in _variables_of(value)]}
    if is_a_generator(value):
        return {"drawn": encode(_state_of(value), arrays)}
    return encode(value, arrays, names)


def decode(
    record: Any, arrays: Mapping[str, Any], find: Callable[[str, str], Any] | None = None
) -> Any:
    """`find` gives the object of a name and a class."""
    if not isinstance(record, dict):
        return record
    inner = functools.partial(decode, arrays=arrays, find=find)
    if "array" in record:
        array = tf.make_ndarray(type(tf.make_tensor_proto(0)).FromString(arrays[record["array"]]))
        return tf.constant(array) if record["is_tensor"] else array[()]
    if "object" in record and find:
        return find(record["object"], record["class"])
    if named := record.get("named") or record.get("comparison"):  # Older formats have the last.
        return _BY_NAME[named]
    if "number" in record:
        return np.dtype(record["as"]).type(record["number"])
    if name := next(iter(record.keys() & _TEXTS.keys()), None):
        return _TEXTS[name][2](record[name])
    if "weights" in record:
        return _Weights(map(inner, record["weights"]))
    if "drawn" in record:
        return _Drawn([inner(record["drawn"])])
    if "objects" in record:
        items, (dtype, shape) = inner(record["objects"]), record["as"]
        return np.fromiter(items, dtype, len(items)).reshape(shape)[()]
    if "dict" in record:
        return {inner(k): inner(v) for k, v in record["dict"]}
    if "deque" in record:
        return deque(map(inner, record["deque"]), record["maxlen"])
    if "class" in record:
        return tuple.__new__(class_named(record["class"]) or tuple, map(inner, record["tuple"]))
    ((kind, items),) = record.items()
    return _COLLECTIONS[kind](map(inner, items))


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
    elif isinstance(old, VARIABLES):
        old.assign(value)
    elif any(isinstance(old, kind) and isinstance(value, kind) for kind in (list, dict)):
        refill(old, value)
    else:
        setattr(owner, name, value)


def refill(old: Any, value: Any) -> None:
    """An array or a collection."""
    if isinstance(old, np.ndarray):
        if old.flags.writeable and old.shape == np.shape(value):
            old[...] = value
    elif isinstance(old, list):
        old[:] = value
    elif isinstance(old, dict):
        old.clear()
        for key, each in value.items():  # A Counter's `update` would add.
            old[key] = each
    else:
        old.clear()
        (old.extend if isinstance(old, deque) else old.update)(value)


def is_a_constant(value: Any) -> bool:
    """Whether it is saved as it is, wherever it comes from."""
    return id(value) in _NAMES or type(value) in _CONSTANTS or isinstance(value, np.generic)


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def class_named(name: str) -> type | None:
    """Among those that exist, also within a function. It imports nothing."""
    if found := _classes.get(name):
        return found
    pending: list[type] = [object]
    seen = set[int]()
    while pending:
        if name_of(kind := pending.pop()) == name:
            return _classes.setdefault(name, kind)
        if id(kind) not in seen:
            seen.add(id(kind))
            pending += type.__subclasses__(kind)
    return None


def is_a_generator(value: Any) -> bool:
    return isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom)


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
