"""The objects that a callback can reach, each under a path that is the same in any process."""

import argparse
import functools
import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from qnd.adapter import keras_models, tf_datasets
from qnd.fit.closures import ClosureVariables, names_in
from qnd.fit.resume import callback_state
from qnd.process import user_modules

# What is larger when `fit` begins is taken to be data and not state.
_LARGEST = 16 << 20
# What an item of a collection counts for, by the time that it takes to look at it.
_PLAIN_ITEM, _OTHER_ITEM = 64, 1024
_PLAIN = frozenset({type(None), bool, int, float, str, bytes})
_VALUES = (np.ndarray, np.generic, Path)
_COLLECTIONS = (list, tuple, set, frozenset, deque, dict)
_NAMESPACES = (SimpleNamespace, argparse.Namespace)
_KERAS_SETTINGS = (
    *(keras.Layer, keras.Metric, keras.Optimizer, keras.Loss, keras.Regularizer),
    *(keras.constraints.Constraint, keras.optimizers.schedules.LearningRateSchedule),
)
# What Keras gives each callback anew, and the contexts that TensorBoard has entered.
GIVEN = ("params", "_model", "_prev_summary_state")


def walk(
    roots: Iterable[tuple[str, Any]],
    name: Callable[[str, Any], str],
    is_left_whole: Callable[[Any, Any], bool],
) -> dict[str, Any]:
    """By the `name` for its first path, each object that is no plain value or collection.

    It does not look into what `is_left_whole`, given with its holder, and names that too.
    """
    found: dict[str, Any] = {}
    seen: dict[int, Any] = {}
    for root in roots:
        pending = deque([(*root, None)])
        while pending:
            path, thing, holder = pending.popleft()
            if id(thing) in seen:
                continue
            seen[id(thing)], is_whole = thing, is_left_whole(thing, holder)
            if is_whole or not _is_a_value(thing):
                found[path := name(path, thing)] = thing
            if not is_whole:
                parts = (each for each in _parts_of(thing) if type(each[1]) not in _PLAIN)
                pending += ((f"{path}/{key}", part, thing) for key, part in parts)
    return found


def attributes_of(thing: Any) -> dict[str, Any]:
    """Those that the script's code may change. A library's other objects have none."""
    if isinstance(thing, FunctionType):
        return dict(ClosureVariables([thing])) if is_own(thing) else {}
    if isinstance(thing, ClosureVariables):
        return dict(thing)
    if isinstance(thing, type | ModuleType):
        own = dict(vars(thing)) if is_own(thing) else {}
        return {k: x for k, x in own.items() if k[:2] != "__" or isinstance(x, FunctionType)}
    if isinstance(thing, keras.callbacks.Callback):
        # A file or a writer that is not open yet, or no longer, is no state.
        absent = [name for name in ("csv_file", "writer") if vars(thing).get(name) is None]
        return {k: x for k, x in vars(thing).items() if k not in (*GIVEN, *absent)}
    if isinstance(thing, keras.Variable):
        return {"trainable": thing.trainable}
    if isinstance(thing, _KERAS_SETTINGS):
        kind: type = type(thing)
        return keras_models.open_settings_of(thing, _names_used_by(kind))
    if isinstance(thing, (*_NAMESPACES, keras.utils.PyDataset)) or is_own(type(thing)):
        state: Any = object.__getstate__(thing)
        own, slots = state if isinstance(state, tuple) else (state, {})
        return {**(own or {}), **slots}
    return {}


def namespace_of(thing: Any) -> Any:
    """What takes its `attributes_of`."""
    return ClosureVariables([thing]) if isinstance(thing, FunctionType) else thing


def is_own(code: Any) -> bool:
    """Whether this module, class or function is the script's."""
    if isinstance(code, FunctionType):  # A wrapper claims the module of what it wraps.
        return user_modules.is_own(str(code.__globals__.get("__name__")))
    return user_modules.is_own(code.__name__ if isinstance(code, ModuleType) else code.__module__)


def can_be_made(kind: type) -> bool:
    """Whether an object of this class is no more than its attributes."""
    others = (each for each in kind.__mro__[:-1] if not is_own(each))
    return all(x in _NAMESPACES or x.__module__ in ("abc", "typing", "argparse") for x in others)


def is_large(thing: Any) -> bool:
    size, pending = 0, [thing]
    while pending and size <= _LARGEST:
        each = pending.pop()
        if isinstance(each, np.ndarray):
            size += each.size * (_PLAIN_ITEM if each.dtype.kind in "OU" else each.itemsize)
        elif isinstance(each, tf.Tensor):
            size += (each.shape.num_elements() or 0) * each.dtype.size
        elif isinstance(each, _COLLECTIONS) and (size := size + len(each) * _PLAIN_ITEM) < _LARGEST:
            items = list(each.values() if isinstance(each, dict) else each)
            pending += (others := [x for x in items if type(x) not in _PLAIN])
            size += len(others) * _OTHER_ITEM
    return size > _LARGEST


def has_a_position(thing: Any) -> bool:
    """Whether it is an iterator whose attributes do not say how far it has been read."""
    if isinstance(thing, io.IOBase):
        return not (thing.closed or thing.writable())
    kind = type(thing)
    is_open = is_own(kind) or isinstance(thing, keras.utils.PyDataset)
    return hasattr(kind, "__next__") and not (hasattr(kind, "write") or is_open)


def _is_a_value(thing: Any) -> bool:
    return isinstance(thing, (*_VALUES, *_COLLECTIONS, tf.__internal__.EagerTensor))


def _parts_of(thing: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(thing, Mapping if _is_a_value(thing) else ()):
        yield from enumerate([x for pair in list(thing.items()) for x in pair])
    elif isinstance(thing, _COLLECTIONS):
        yield from enumerate(list(thing))
    elif not _is_a_value(thing):
        yield from attributes_of(thing).items()
        yield from ((f"({at})", each) for at, each in enumerate(_unnamed_parts_of(thing)))
        if not isinstance(thing, type) and is_own(type(thing)):
            yield "(class)", type(thing)


def _unnamed_parts_of(thing: Any) -> Iterable[Any]:
    if isinstance(thing, keras.Layer):
        return keras_models.tracked_by(thing)
    if isinstance(thing, keras.Metric | keras.Optimizer):
        return thing.variables  # type: ignore[no-any-return]
    if isinstance(thing, keras.random.SeedGenerator | tf.random.Generator):
        return [thing.state]
    if isinstance(thing, type):
        return filter(is_own, thing.__bases__)
    if isinstance(thing, MethodType | staticmethod | classmethod):
        return thing.__func__, getattr(thing, "__self__", None)
    if isinstance(thing, property):
        return thing.fget, thing.fset
    if isinstance(thing, functools.partial):
        return thing.func, thing.args, thing.keywords
    if isinstance(thing, GeneratorType) and thing.gi_frame:
        return thing.gi_yieldfrom, *thing.gi_frame.f_locals.values()
    return [tf_datasets.python_within(thing)] if callable(thing) else []


@functools.cache
def _names_used_by(kind: type) -> frozenset[str]:
    members = (x for owner in filter(is_own, kind.__mro__) for x in vars(owner).values())
    functions = (y for x in members for y in (x, *_unnamed_parts_of(x)))
    return frozenset().union(*(names_in(x.__code__) for x in functions if type(x) is FunctionType))


def holds_numbers(thing: Any) -> bool:
    """Whether it is a variable or a random generator."""
    return isinstance(thing, callback_state.VARIABLES) or callback_state.is_a_generator(thing)
