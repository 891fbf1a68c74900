"""An object's own state as JSON, in which other objects stand only by their names, and back."""

import collections
import json
import random
from collections.abc import Container, Iterable, Mapping, MutableMapping
from contextlib import suppress
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from qnd.fit.closures import ClosureVariables
from qnd.fit.resume import callback_state, iterators, object_graph

# By an object's name and an attribute's.
Record = dict[str, dict[str, Any]]

# Ends the name of an object that a restart may have to make.
LATER = " (later)"
# In place of attributes: the value of a variable or a random generator, the items of a collection
# or an array, and how far an iterator has been read.
CONTENTS, ITEMS, PLACE = "(contents)", "(items)", "(place)"
# A dict that a restart makes by itself is saved by entry, since some may be each process's own.
_KEYS, _ENTRY, _MAX_ENTRIES = "(keys)", "(entry) ", 1000
# In place of values.
DELETED, UNKNOWN = {"deleted": True}, {"unknown": True}
_COLLECTIONS = (collections.defaultdict, collections.OrderedDict, collections.Counter)


class _NotMadeError(Exception):
    pass


class ObjectReader:
    def __init__(
        self,
        objects: Mapping[str, Any],
        known: Container[int],
        skipped: Iterable[Any],
        saved: Iterable[Any],
    ) -> None:
        """It reads only the helpers of the `skipped`, and not the values of `saved` variables."""
        self._known = known
        self._names = {id(thing): key for key, thing in objects.items()}
        self._skipped, self._saved = set(map(id, skipped)), set(map(id, saved))

    def read(
        self,
        thing: Any,
        arrays: MutableMapping[str, Any] | None = None,
        wanted: Container[str] | None = None,
    ) -> dict[str, Any]:
        record: dict[str, Any] = {}
        for name, value in self._parts(thing).items():
            if wanted is None or name in wanted:
                record[name] = UNKNOWN
                # The last is for a collection that one of the input's threads is changing.
                with suppress(callback_state.NotSerializableError, RecursionError, RuntimeError):
                    record[name] = self._encode(name, value, arrays)
        return record

    def _encode(self, name: str, value: Any, arrays: MutableMapping[str, Any] | None) -> Any:
        if name == CONTENTS:
            return callback_state.encode_attribute(value, arrays)
        if name == ITEMS:
            return callback_state.encode_contents(value, arrays, self._names)
        return callback_state.encode_attribute(value, arrays, self._names)

    def _parts(self, thing: Any) -> dict[str, Any]:
        if id(thing) in self._skipped:
            return object_graph.helpers_of(thing)
        parts = object_graph.attributes_of(thing)
        if isinstance(thing, dict) and id(thing) in self._known and len(thing) <= _MAX_ENTRIES:
            entries = dict(list(thing.items()))
            if all(type(key) in (str, int) for key in entries):
                parts |= {_ENTRY + json.dumps(key): each for key, each in entries.items()}
                return parts | {_KEYS: tuple(entries)}
        if isinstance(thing, (np.ndarray, *object_graph.MUTABLE)):
            return {ITEMS: thing} | parts
        if object_graph.holds_numbers(thing):
            return parts if id(thing) in self._saved else parts | {CONTENTS: thing}
        return parts if (place := iterators.place_of(thing)) is None else {PLACE: place}


def load(wanted: Record, objects: dict[str, Any], whole: Record, arrays: Mapping[str, Any]) -> None:
    """It adds to the `objects` those that it makes, from the `whole` record."""
    made = set[str]()

    def find(key: str, kind: str) -> Any:
        if key not in objects or callback_state.name_of(type(objects[key])) != kind:
            if key in made:
                return objects[key]
            if not key.endswith(LATER):
                raise _NotMadeError
            objects[key] = _make(kind, whole.get(key, {}), arrays)
            made.add(key)
            # At once, since a layer keeps only a copy of a list that it is given.
            fill(key, whole.get(key, {}))
        return objects[key]

    def fill(key: str, record: Mapping[str, Any]) -> None:
        for name, value in record.items():
            if value in (DELETED, UNKNOWN):
                if value == DELETED:
                    _delete(objects[key], name)
                continue
            with suppress(_NotMadeError):
                decoded = callback_state.decode(value, arrays, find)
                if _is_a_copy(value) and name not in (CONTENTS, ITEMS, *object_graph.GIVEN):
                    callback_state.assign(objects[key], name, decoded)
                else:
                    _put(objects[key], name, decoded)

    for key, record in wanted.items():
        if key in objects and key not in made:
            fill(key, record)


def size_of(record: Any) -> int:
    """In bytes, with its arrays."""
    return len(json.dumps(record)) + _array_bytes_in(record)


def _array_bytes_in(record: Any) -> int:
    if isinstance(record, dict):
        return record["size"] if "array" in record else _array_bytes_in(list(record.values()))
    return sum(map(_array_bytes_in, record)) if isinstance(record, list) else 0


def _delete(thing: Any, name: str) -> None:
    is_an_output = isinstance(thing, keras.callbacks.Callback) and name in object_graph.OUTPUTS
    # An input's attribute may only have ceased to be a helper.
    if name.isidentifier() and not (is_an_output or isinstance(thing, keras.utils.PyDataset)):
        with suppress(AttributeError):
            delattr(ClosureVariables([thing]) if isinstance(thing, FunctionType) else thing, name)


def _is_a_copy(record: Any) -> bool:
    """Of something that is to be filled. Older formats hold those, and so do reporters."""
    is_old_array = isinstance(record, dict) and "array" in record and "size" not in record
    kinds = ("dict", "list", "weights", "drawn")
    return is_old_array or (isinstance(record, dict) and any(each in record for each in kinds))


def _put(thing: Any, name: str, value: Any) -> None:
    if name == CONTENTS:
        callback_state.assign(SimpleNamespace(contents=thing), "contents", value)
    elif name == ITEMS:
        callback_state.refill(thing, value)
    elif name.startswith(_ENTRY):
        thing[json.loads(name.removeprefix(_ENTRY))] = value
    elif name == _KEYS:
        callback_state.refill(thing, {key: thing[key] for key in value if key in thing})
    elif name == PLACE:
        iterators.read_on(thing, value)
    elif isinstance(thing, FunctionType):
        setattr(ClosureVariables([thing]), name, value)
    elif isinstance(thing, keras.callbacks.Callback) and name in object_graph.GIVEN:
        return
    elif isinstance(thing, type | ModuleType | ClosureVariables | keras.Layer):
        setattr(thing, name, value)
    else:  # It may be frozen, or lack what its own way of setting needs.
        object.__setattr__(thing, name, value)


def _make(kind_name: str, saved: Mapping[str, Any], arrays: Mapping[str, Any]) -> Any:
    """Without its attributes, and without running the script's code."""
    kind: Any = callback_state.class_named(kind_name)
    if kind and issubclass(kind, callback_state.VARIABLES) and CONTENTS in saved:
        value = callback_state.decode(saved[CONTENTS], arrays)
        if issubclass(kind, keras.Variable):
            return keras.Variable(value, dtype=np.asarray(value).dtype.name)
        return tf.Variable(value)
    if "drawn" in saved.get(CONTENTS, ()):
        return _generator(kind, callback_state.decode(saved[CONTENTS]["drawn"], arrays))
    if ITEMS in saved:
        if "deque" in saved[ITEMS]:
            return collections.deque(maxlen=saved[ITEMS]["maxlen"])
        base: Any = next(each for each in (dict, list, set) if each.__name__ in saved[ITEMS])
        if kind in _COLLECTIONS:
            return kind()
        return base.__new__(kind if kind and object_graph.is_own(kind) else base)
    if not (kind and object_graph.can_be_made(kind)):
        raise _NotMadeError
    return (SimpleNamespace if issubclass(kind, SimpleNamespace) else object).__new__(kind)


def _generator(kind: Any, state: Any) -> Any:
    if kind is np.random.Generator:
        return kind(getattr(np.random, state["bit_generator"])(0))
    if kind not in (random.Random, np.random.RandomState):
        raise _NotMadeError
    return kind(0)
