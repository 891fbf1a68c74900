"""Tells whether a callback has changed or made something that no save can hold."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from types import FunctionType, GeneratorType, MethodType
from typing import Any

import keras

from qnd.adapter import keras_models, tf_datasets
from qnd.fit.resume import callback_state, digests, iterators, object_graph

# Of these a restart brings back the variables, if it finds them made.
_HOLDERS = (keras.Layer, keras.Metric, keras.Optimizer, keras.callbacks.Callback)


class Unsaveable:
    def __init__(self) -> None:
        # By id: each object that a restart makes by itself, and how it is then.
        self._made: dict[int, tuple[Any, Any]] = {}
        # Those that it makes without `on_train_begin`, which a finished call does not repeat.
        self._lasting: set[int] = set()

    def note(self, objects: Iterable[Any], *, is_lasting: bool) -> None:
        for thing in objects:
            if is_lasting:
                self._lasting.add(id(thing))
            self._made[id(thing)] = thing, _state_of(thing)

    def changed(
        self, objects: Mapping[str, Any], is_whole: Callable[[Any], bool], *, has_ended: bool
    ) -> Iterator[tuple[str, Any]]:
        """With their keys."""
        needed = {
            id(x) for each in objects.values() if not is_whole(each) for x in _needed_by(each)
        }
        for key, thing in objects.items():
            if id(thing) not in self._made:
                if id(thing) in needed or _is_state(thing):
                    yield key, thing
            elif has_ended and id(thing) not in self._lasting:
                is_a_weight = id(thing) in needed and isinstance(thing, keras.Variable)
                has_changed = self._made[id(thing)][1] != _state_of(thing)
                if is_a_weight or has_changed:
                    yield key, thing
            elif iterators.place_of(thing) is None and self._made[id(thing)][1] != _state_of(thing):
                yield key, thing


def _needed_by(holder: Any) -> Iterable[Any]:
    """Those of its parts which a restart cannot make, and without which it would be wrong."""
    if isinstance(holder, keras.Layer | keras.Variable):
        settings = object_graph.attributes_of(holder).values()
        code = [x for x in settings if callable(x) and not isinstance(x, keras.Initializer)]
        weights = keras_models.own_variables(holder) if isinstance(holder, keras.Layer) else []
        return [*(x for x in code if not (_can_be_made(x) or isinstance(x, _HOLDERS))), *weights]
    if isinstance(holder, object_graph.MUTABLE):
        # An output, such as a file, is opened again by whoever misses it.
        items = object_graph.items_in(holder)
        return (x for x in items if not (_can_be_made(x) or hasattr(type(x), "flush")))
    return ()


def _can_be_made(thing: Any) -> bool:
    is_simple = isinstance(thing, (*object_graph.MUTABLE, *callback_state.VARIABLES))
    return is_simple or object_graph.can_be_made(type(thing))


def _is_state(thing: Any) -> bool:
    """Another library's objects are mostly outputs, or change as they cache."""
    if isinstance(thing, FunctionType):
        return object_graph.is_own(thing)
    if isinstance(thing, MethodType | functools.partial):
        return True
    if object_graph.is_own(type(thing)):
        return not (_can_be_made(thing) or isinstance(thing, _HOLDERS))
    return object_graph.is_watched_whole(thing) or object_graph.has_a_position(thing)


def _state_of(thing: Any) -> Any:
    if isinstance(thing, GeneratorType):
        frame = thing.gi_frame
        return frame and (frame.f_lasti, [_Same(each) for each in frame.f_locals.values()])
    if object_graph.is_a_table(thing):
        with suppress(TypeError):  # A cell may hold a list.
            rows = sys.modules["pandas"].util.hash_pandas_object(thing).to_numpy()
            return thing.shape, callback_state.checksum_of(rows)
        return digests.of(thing.to_numpy())
    if object_graph.is_watched_whole(thing):
        return digests.of(thing)
    if not object_graph.has_a_position(thing):
        return None
    return digests.of(thing) if (reads := tf_datasets.reads_of(thing)) is None else reads


class _Same:
    """Equal only for the very same object, which it keeps alive."""

    def __init__(self, thing: Any) -> None:
        self._thing = thing

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._thing is self._thing
