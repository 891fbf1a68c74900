"""The script's large arrays and collections. Until one changes, it is data that no save needs."""

import pickle
from collections.abc import Callable, Container
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from fastcrc import crc64

from qnd.fit.resume import callback_state, object_graph

_LARGE, _HUGE = 1 << 20, 16 << 20
# What an item of a collection counts for, by the time that it takes to look at it.
_PLAIN_ITEM, _OTHER_ITEM = 64, 1024


class LargeValues:
    def __init__(self) -> None:
        self._unchanged: dict[int, tuple[Any, int]] = {}

    def __contains__(self, thing: Any) -> bool:
        return id(thing) in self._unchanged

    def add_if_large(self, thing: Any) -> None:
        if is_large(thing) and (checksum := _checksum(thing)) is not None:
            self._unchanged[id(thing)] = thing, checksum

    def discard(self, thing: Any) -> None:
        self._unchanged.pop(id(thing), None)

    def drop_changed(self, others: Callable[[], Container[int]] = tuple) -> None:
        """`others` gives the ids of those that are left as they are if they are huge."""
        for thing, checksum in list(self._unchanged.values()):
            if not (is_huge(thing) and id(thing) in others()) and _checksum(thing) != checksum:
                self.discard(thing)


def is_huge(thing: Any) -> bool:
    return isinstance(thing, np.ndarray) and thing.nbytes > _HUGE


def is_large(thing: Any) -> bool:
    size, pending = 0, [thing]
    while pending and size <= _LARGE:
        each = pending.pop()
        if isinstance(each, np.ndarray):
            size += each.size * (_PLAIN_ITEM if each.dtype.kind in "OU" else each.itemsize)
        elif isinstance(each, tf.Tensor):
            size += (each.shape.num_elements() or 0) * each.dtype.size
        elif isinstance(each, object_graph.COLLECTIONS):
            size += len(each) * _PLAIN_ITEM
            items = list(each.values() if isinstance(each, dict) else each) if size < _LARGE else []
            pending += (others := [x for x in items if type(x) not in object_graph.PLAIN])
            size += len(others) * _OTHER_ITEM
    return size > _LARGE


def _checksum(thing: Any) -> int | None:
    """None if it holds more than data."""
    pieces: list[int] = []
    file = SimpleNamespace(write=lambda piece: pieces.append(crc64.xz(piece)))
    try:
        _DataPickler(file).dump(thing)
    except (pickle.PickleError, RecursionError, RuntimeError):
        return None
    return hash(tuple(pieces))


class _DataPickler(pickle.Pickler):
    """What it writes is never loaded."""

    def reducer_override(self, value: Any) -> Any:
        if value is list:
            return NotImplemented
        # As a state, which is written after the object has been noted, so that cycles end.
        return list, (), [_contents(value)]


def _contents(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        if isinstance(value, np.memmap):  # It may be larger than memory, and its file holds it.
            return id(value)
        return value.tolist() if value.dtype.hasobject else callback_state.checksum_of(value)
    if isinstance(value, np.generic):
        return value.tobytes()
    if isinstance(value, object_graph.COLLECTIONS):
        return list(value.items() if isinstance(value, dict) else value)
    if object_graph.can_be_made(type(value)):
        return object.__getstate__(value)
    is_live = callable(value) or hasattr(type(value), "__next__")
    if is_live or object_graph.holds_numbers(value) or isinstance(value, keras.Optimizer):
        raise pickle.PicklingError
    return id(value)
