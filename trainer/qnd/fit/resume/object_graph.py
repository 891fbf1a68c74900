"""The objects that a callback can reach, each under a path that is the same in any process."""

import argparse
import functools
import inspect
import io
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from qnd.adapter import keras_models, tf_datasets
from qnd.fit.closures import ClosureVariables, names_in
from qnd.fit.resume import callback_state
from qnd.process import user_modules

PLAIN = frozenset({type(None), bool, int, float, str, bytes})
MUTABLE = (list, set, deque, dict)
COLLECTIONS = (*MUTABLE, tuple, frozenset)
# Their objects are no more than their attributes.
_NAMESPACES = (
    *(SimpleNamespace, argparse.Namespace, keras.Regularizer, keras.constraints.Constraint),
    keras.optimizers.schedules.LearningRateSchedule,
)
_KERAS_SETTINGS = (keras.Layer, keras.Metric, keras.Optimizer, keras.Loss)
_IMAGE_GENERATOR: type = tf.keras.preprocessing.image.ImageDataGenerator
# A longer collection in an input is its data.
_MAX_HELPERS = 100
# What Keras gives each callback anew, and the contexts that TensorBoard has entered.
GIVEN = ("params", "_model", "_prev_summary_state")
OUTPUTS = ("csv_file", "writer")


def walk(
    roots: Iterable[tuple[str, Any]],
    name: Callable[[str, Any], str | None],
    is_whole: Callable[[Any], bool],
    *,
    to_helpers: bool = False,
) -> dict[str, Any]:
    """Each object that can change and has a `name` for its first path, by that name.

    It does not look into one that `is_whole` or a transform, unless it goes on `to_helpers`.
    """
    found: dict[str, Any] = {}
    seen: dict[int, Any] = {}
    for root in roots:
        pending = deque([root])
        while pending:
            path, thing = pending.popleft()
            if id(thing) in seen or callback_state.is_a_constant(thing):
                continue
            seen[id(thing)], is_closed = thing, is_whole(thing)
            is_fixed = isinstance(thing, tuple | frozenset | tf.Tensor)
            if (is_closed or not is_fixed) and (key := name(path, thing)):
                found[path := key] = thing
            if to_helpers or not (is_closed or is_a_transform(thing)):
                parts = helpers_of(thing).items() if is_closed else _parts_of(thing)
                pending += ((f"{path}/{key}", x) for key, x in parts if type(x) not in PLAIN)
    return found


class ReachedObjects(NamedTuple):
    ids: set[int]
    # Of the global and enclosing variables.
    names: set[str]

    def holds(self, owner: Any, name: str) -> bool:
        is_a_scope = isinstance(owner, FunctionType | ClosureVariables | ModuleType)
        return id(owner) in self.ids or (is_a_scope and name in self.names)


def reached_from(held: Iterable[Any], is_whole: Callable[[Any], bool]) -> ReachedObjects:
    """What the script's code and the transforms among these objects can come to."""
    roots = (
        ("", x)
        for x in held
        if is_own(x if type(x) is FunctionType else type(x)) or is_a_transform(x)
    )
    found = walk(
        roots,
        lambda _, x: str(id(x)),
        lambda x: is_whole(x) and not is_own(type(x)),
        to_helpers=True,
    )
    functions = (each for each in found.values() if isinstance(each, FunctionType))
    return ReachedObjects(
        set(map(int, found)), {name for x in functions for name in attributes_of(x)}
    )


def follow(thing: Any, steps: Iterable[str]) -> Any:
    """The object at the end of a path, or None."""
    for step in steps:
        thing = next((part for key, part in _parts_of(thing) if str(key) == step), None)
    return thing


def items_in(collection: Any) -> Iterator[Any]:
    """Those that are objects, also within its tuples."""
    for _, each in _parts_of(collection):
        if isinstance(each, tuple | frozenset):
            yield from items_in(each)
        elif not (type(each) in PLAIN or callback_state.is_a_constant(each)):
            yield each


def is_an_array(thing: Any) -> bool:
    return isinstance(thing, np.ndarray | tf.Tensor)


def attributes_of(thing: Any) -> dict[str, Any]:
    """Those that the script's code may change. Most objects of a library have none."""
    if isinstance(thing, FunctionType):
        return dict(ClosureVariables([thing])) if is_own(thing) else {}
    if isinstance(thing, ClosureVariables):
        return dict(thing)
    if isinstance(thing, type | ModuleType):
        own = dict(vars(thing)) if is_own(thing) else {}
        return {k: x for k, x in own.items() if k[:2] != "__" or isinstance(x, FunctionType)}
    if isinstance(thing, keras.callbacks.Callback):
        # A file or a writer that is not open yet, or no longer, is no state.
        absent = [name for name in OUTPUTS if vars(thing).get(name) is None]
        return {k: x for k, x in vars(thing).items() if k not in (*GIVEN, *absent)}
    if isinstance(thing, keras.Variable):
        return {name: vars(thing)[name] for name in ("_trainable", "_regularizer", "_constraint")}
    if isinstance(thing, defaultdict):
        return {"default_factory": thing.default_factory}
    if isinstance(thing, _KERAS_SETTINGS):
        kind: type = type(thing)
        return keras_models.open_settings_of(thing, _names_used_by(kind))
    is_open = isinstance(thing, (*_NAMESPACES, keras.utils.PyDataset, tf.train.CheckpointManager))
    if (is_open or is_own(type(thing))) and not isinstance(thing, tuple):
        state: Any = object.__getstate__(thing)
        own, slots = state if isinstance(state, tuple) else (state, {})
        return {**(own or {}), **slots}
    if is_a_transform(thing):  # The others are mostly caches.
        return {k: x for k, x in list(vars(thing).items()) if k[0] != "_"}
    return {}


def is_a_transform(thing: Any) -> bool:
    """Whether it is a library's function with settings, such as an augmentation or a schedule."""
    kind = type(thing)
    if isinstance(thing, _IMAGE_GENERATOR):
        return not is_own(kind)
    # First, since each walk asks this of every layer.
    if str(kind.__module__).partition(".")[0] in ("keras", "tensorflow", "qnd"):
        return False
    if not callable(thing) or isinstance(thing, type) or is_own(kind) or is_watched_whole(thing):
        return False
    is_written_in_python = isinstance(inspect.getattr_static(kind, "__call__", None), FunctionType)
    return is_written_in_python and bool(kind.__dictoffset__)


def helpers_of(reader: Any) -> dict[str, Any]:
    """A `PyDataset`'s attributes that hold objects, such as a transform. It saves the others."""
    own = attributes_of(reader) if isinstance(reader, keras.utils.PyDataset) else {}
    return {name: each for name, each in own.items() if _holds_helpers(each)}


def _holds_helpers(thing: Any, depth: int = 2) -> bool:
    if isinstance(thing, COLLECTIONS):
        is_few = depth > 0 and len(thing) <= _MAX_HELPERS
        return is_few and any(_holds_helpers(each, depth - 1) for _, each in _parts_of(thing))
    is_an_object = callable(thing) or is_watched_whole(thing) or bool(attributes_of(thing))
    return is_an_object and not holds_numbers(thing)


def is_a_table(thing: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return bool(pandas and isinstance(thing, pandas.DataFrame | pandas.Series))


def is_watched_whole(thing: Any) -> bool:
    """A table, an estimator of scikit-learn's, or a configuration."""
    base, package = sys.modules.get("sklearn.base"), str(type(thing).__module__).partition(".")[0]
    is_an_estimator = bool(base and isinstance(thing, base.BaseEstimator))
    return is_a_table(thing) or is_an_estimator or package in ("ml_collections", "omegaconf")


def is_own(code: Any) -> bool:
    """Whether this module, class or function is the script's."""
    if isinstance(code, FunctionType):  # A wrapper claims the module of what it wraps.
        return user_modules.is_own(str(code.__globals__.get("__name__")))
    return user_modules.is_own(code.__name__ if isinstance(code, ModuleType) else code.__module__)


def can_be_made(kind: type) -> bool:
    """Whether an object of this class is no more than its attributes."""
    return _has_plain_bases(kind)


@functools.cache
def _has_plain_bases(kind: type) -> bool:
    others = [each for each in kind.__mro__[:-1] if not is_own(each)]
    bases = (each for each in others if each.__module__ not in ("abc", "typing"))
    return kind is not object and (issubclass(kind, _NAMESPACES) or not any(bases))


def has_a_position(thing: Any) -> bool:
    """Whether it is an iterator whose attributes do not say how far it has been read."""
    if isinstance(thing, io.IOBase):
        return not (thing.closed or thing.writable())
    kind = type(thing)
    is_open = is_own(kind) or isinstance(thing, keras.utils.PyDataset)
    return hasattr(kind, "__next__") and not (hasattr(kind, "write") or is_open)


def _parts_of(thing: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(thing, dict):
        yield from enumerate([x for pair in list(thing.items()) for x in pair])
    elif isinstance(thing, COLLECTIONS):
        yield from enumerate(list(thing))
    if type(thing) not in COLLECTIONS and not is_an_array(thing):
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
    if isinstance(thing, tf.train.Checkpoint):
        return thing.save_counter, *(x for name, x in vars(thing).items() if name[0] != "_")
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
