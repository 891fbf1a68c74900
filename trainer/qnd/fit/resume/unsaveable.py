"""Tells whether a callback has changed something that no save can hold."""

import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from types import FunctionType, GeneratorType, MethodType
from typing import Any

import keras
import tensorflow as tf

from qnd.adapter import tf_datasets
from qnd.fit.resume import digests, iterators, object_graph

# Their objects are data. Another library's are mostly outputs, or change as they cache.
_DATA_PACKAGES = ("pandas", "scipy", "sklearn")


class Unsaveable:
    def __init__(self, inputs: Sequence[Any]) -> None:
        """What `fit`'s `inputs` hold is brought back by reading them again."""
        self._inputs = inputs
        # By id: each that a restart makes by itself, and how it is then.
        self._made: dict[int, tuple[Any, Any]] = {}

    def note(self, objects: Iterable[Any], data: Container[int]) -> None:
        """A restart has these as they are now. `data` are the ids of those too large to save."""
        for thing in objects:
            is_an_array = id(thing) in data and hasattr(thing, "flat")
            if is_an_array or callable(thing) or _is_state(thing):
                self._made[id(thing)] = thing, _state_of(thing)

    def first_changed(self, objects: Mapping[str, Any]) -> str | None:
        """Its key."""
        layers = (each for each in objects.values() if isinstance(each, keras.Layer))
        settings = (x for each in layers for x in object_graph.attributes_of(each).values())
        functions = set(map(id, filter(_is_code, settings)))
        of_the_input = functools.cache(self._held_by_the_input)
        for key, thing in objects.items():
            if id(thing) in self._made:
                is_saved = iterators.place_of(thing) is not None
                has_changed = not is_saved and self._made[id(thing)][1] != _state_of(thing)
            else:
                has_changed = _is_state(thing) or id(thing) in functions
            if has_changed and id(thing) not in of_the_input():
                return key
        return None

    def _held_by_the_input(self) -> Mapping[int, Any]:
        datasets = (each for each in self._inputs if isinstance(each, tf.data.Dataset))
        return digests.held_by([*self._inputs, *map(tf_datasets.python_functions_in, datasets)])


def _is_code(thing: Any) -> bool:
    has_parts = isinstance(thing, keras.Layer | keras.Metric)
    return callable(thing) and not (has_parts or object_graph.can_be_made(type(thing)))


def _is_state(thing: Any) -> bool:
    if isinstance(thing, FunctionType):
        return object_graph.is_own(thing)
    if isinstance(thing, MethodType | functools.partial):
        return True
    package = str(type(thing).__module__).partition(".")[0]
    return package in _DATA_PACKAGES or object_graph.has_a_position(thing)


def _state_of(thing: Any) -> Any:
    if isinstance(thing, GeneratorType):
        frame = thing.gi_frame
        return frame and (frame.f_lasti, [_Same(each) for each in frame.f_locals.values()])
    if (reads := tf_datasets.reads_of(thing)) is not None:
        return reads
    return None if callable(thing) else digests.of(thing)


class _Same:
    """Equal only for the very same object, which it keeps alive."""

    def __init__(self, thing: Any) -> None:
        self._thing = thing

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._thing is self._thing
