"""All that a layer's Python code could depend on, or change, besides its tensors.

A trace stands for an eager call only while this stays the same.
"""

import functools
import pickle
import random
import sys
from collections.abc import Hashable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from qnd.adapter import keras_models
from qnd.fit.closures import ClosureVariables, names_in

# What these hold changes no call's result, apart from the generators that `snapshot` reads.
_LIBRARIES = frozenset(
    {"keras", "tensorflow", "numpy", "math", "operator", "_operator", "builtins"}
)
_PLAIN = (type(None), bool, int, float, complex, str, bytes, slice, range, np.generic, np.dtype)
_MAX_ITEMS, _MAX_ARRAY_BYTES = 2_000, 1 << 20


class OpaqueError(Exception):
    """It can reach something whose state cannot be read, such as a file, a clock or an iterator."""


def snapshot(layer: Any, *others: Any) -> Hashable:
    walk = _Walk()
    try:
        return tuple(map(walk.of, (layer, *others)))
    except RecursionError:
        raise OpaqueError from None


def generators() -> Any:
    return random.getstate(), pickle.dumps(np.random.get_state())


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


class _Walk:
    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}

    def of(self, thing: Any, names: frozenset[str] = frozenset()) -> Hashable:
        """`names` are those that the code at hand may look up in a module."""
        if isinstance(thing, _PLAIN):
            return type(thing).__name__, repr(thing)
        if isinstance(thing, ModuleType):
            own = {} if _is_library(thing.__name__) else vars(thing)
            return tuple(self.of(own[name]) for name in sorted(names & own.keys()))
        if isinstance(thing, tf.Tensor):  # Another may come to lie at the same address.
            return thing.ref()  # type: ignore[no-any-return]
        if id(thing) in self._seen:
            return None
        self._seen[id(thing)] = thing
        return self._of_object(thing)

    def _of_object(self, thing: Any) -> Hashable:
        if isinstance(thing, list | tuple | set | frozenset | dict):
            if len(thing) > _MAX_ITEMS:
                raise OpaqueError
            return tuple(
                map(self.of, [*thing, *thing.values()] if isinstance(thing, dict) else thing)
            )
        if (
            isinstance(thing, np.ndarray)
            and thing.nbytes <= _MAX_ARRAY_BYTES
            and not thing.dtype.hasobject
        ):
            return thing.shape, thing.tobytes()
        if isinstance(thing, MethodType):
            return self.of((thing.__func__, thing.__self__))
        if isinstance(thing, functools.partial):
            return self.of((thing.func, thing.args, thing.keywords))
        if hasattr(thing, "python_function"):
            return id(thing)
        if isinstance(thing, FunctionType) and not _is_library(thing.__module__):
            names = names_in(thing.__code__)
            if names & {"open", "input", "print"}:
                raise OpaqueError
            around = [self.of(value, names) for _, value in ClosureVariables([thing])]
            return thing.__code__, self.of(thing.__defaults__), *around
        if isinstance(thing, type):
            own = [vars(each) for each in thing.__mro__ if not _is_library(each.__module__)]
            return thing, *(
                self.of(x)
                for each in own
                for name, x in each.items()
                if not name.startswith(("__", "_abc")) or name == "__call__"
            )
        if isinstance(thing, property | staticmethod | classmethod):
            return self.of(thing.fget if isinstance(thing, property) else thing.__func__)
        if isinstance(thing, keras.Layer):
            return self.of(type(thing)), self.of(keras_models.settings_of(thing))
        if isinstance(thing, keras.Regularizer | keras.Loss):
            return self.of(type(thing)), self.of(vars(thing))
        if isinstance(thing, keras.Variable):
            return id(thing), thing.trainable
        owner = thing if isinstance(thing, FunctionType | BuiltinFunctionType) else type(thing)
        module = getattr(owner, "__module__", None)
        is_generator = isinstance(thing, np.random.Generator | np.random.RandomState | np.ndarray)
        if (
            _is_library(module)
            and (module != "builtins" or owner is thing)
            and not is_generator
            and not hasattr(thing, "__next__")
        ):
            return id(thing)
        if (
            owner is thing
            or not hasattr(thing, "__dict__")
            or str(module).partition(".")[0] in sys.stdlib_module_names - {"argparse", "types"}
        ):
            raise OpaqueError
        return self.of(type(thing)), self.of(vars(thing))
