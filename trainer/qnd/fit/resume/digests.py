"""Tells whether a Python object, or anything that it holds, has changed within this process."""

import hashlib
import io
import logging
import pickle
import warnings
from contextlib import suppress
from types import FunctionType, GeneratorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from qnd.adapter import tf_datasets
from qnd.fit.closures import ClosureVariables

# The elements of arrays that are read in full. Of the rest, only a few evenly spaced ones are.
_IN_FULL, _SAMPLED = 1 << 20, 256
# A model is saved by itself, and the others are no state of an input.
_PASSED_OVER = (type, ModuleType, logging.Logger, keras.Model, tf.Graph, tf.data.Dataset)


def of(value: Any, *, within: Any = None) -> object:
    """Equal for an object that has not changed. One that cannot be read equals no other.

    `within` is the object that holds it, which it may refer back to.
    """
    digest = hashlib.blake2b()
    pickler = _Pickler(SimpleNamespace(write=digest.update), within)
    try:
        with warnings.catch_warnings(action="ignore"):
            pickler.dump(value)
    except Exception:  # An object's own way of being pickled may raise anything.
        return object()
    return digest.digest()


def held_by(value: Any) -> dict[int, Any]:
    """By their ids, the objects that it holds, as far as it can be read."""
    pickler = _Pickler(SimpleNamespace(write=len), None)
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        pickler.dump(value)
    return {key: each for key, (_, each) in pickler.memo.copy().items()}


class _Pickler(pickle.Pickler):
    """What it writes is never loaded."""

    def __init__(self, file: Any, within: Any) -> None:
        super().__init__(file)
        self._within, self._room = within, _IN_FULL

    def reducer_override(self, value: Any) -> Any:
        if value is list:
            return NotImplemented
        if isinstance(value, np.ndarray):
            contents = self._elements(value)
        else:
            contents = None if value is self._within else _contents(value)
        # As a state, which is written after the object has been noted, so that cycles end.
        return list, (), [contents]

    def _elements(self, array: Any) -> Any:
        stride = 1 if array.size <= self._room else array.size // _SAMPLED | 1
        sample = np.asarray(array).flat[::stride]
        self._room -= sample.size
        return array.shape, sample.tolist() if array.dtype.hasobject else sample.tobytes()


def _contents(value: Any) -> Any:
    if isinstance(value, keras.Model) and not value.compiled:
        return value.non_trainable_variables  # It may be a row of layers for augmentation.
    if isinstance(value, _PASSED_OVER):
        return id(value)
    if isinstance(value, keras.Layer):
        return value.variables
    if isinstance(value, tf.Variable | keras.Variable):
        return value.numpy()
    return _frame(value) if callable(value) or isinstance(value, GeneratorType) else _state(value)


def _frame(value: Any) -> Any:
    if isinstance(value, GeneratorType):
        return value.gi_frame and (value.gi_frame.f_lasti, dict(value.gi_frame.f_locals))
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, FunctionType):
        return value.__defaults__, dict(ClosureVariables([value], of_libraries=True))
    return _state(value)


def _state(value: Any) -> Any:
    if isinstance(value, io.IOBase):
        return value.closed or not value.readable() or value.tell()
    if (wrapped := tf_datasets.python_within(value)) is not None:
        return wrapped
    members = vars(type(value)).values() if type(value).__module__ == "__main__" else ()
    methods = [each for each in members if isinstance(each, FunctionType)]
    try:
        reduced = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    except TypeError:  # A lock, say, or a handle of some library's.
        return id(value)
    if isinstance(reduced, str):
        return reduced
    return methods, reduced[1:3], [list(items or ()) for items in reduced[3:5]]
