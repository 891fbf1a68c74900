"""What a script's callbacks have changed in one call of `fit`: in themselves, in the model's
settings, and in any other object of the script's that they can reach.

A record has the changed attributes of each object, under the object's path. An object that was
there when the call began keeps its first path. A later one is known by where it is now, and is
made again if a restart does not find it there.
"""

import base64
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from qnd.adapter import keras_models
from qnd.fit.resume import callback_state, iterators, object_graph
from qnd.fit.resume.unsaveable import Unsaveable
from qnd.keras_model import metrics

Record = dict[str, dict[str, Any]]

MODEL = "model"
_LATER = " (later)"
# In place of attributes: a variable's value or a random generator's state, and an iterator's.
_CONTENTS, _PLACE = "(contents)", "(place)"
# Of a value that is kept for each trace.
_LARGEST_TRACED = 64 << 10


class _MissingError(Exception):
    pass


class ScriptState:
    def __init__(
        self,
        model: Any,
        callbacks: Mapping[str, Any],
        *,
        reporters: Sequence[Any],
        inputs: Sequence[Any],
    ) -> None:
        """Of `reporters` only the attributes count. The `inputs` keep their own state."""
        self._model, self._callbacks, self._inputs = model, callbacks, inputs
        self._reporters = set(map(id, reporters))
        self._known: dict[str, Any] = {}
        self._names: dict[int, str] = {}
        # By id, how long each piece of data was. It is state after all if that changes.
        self._lengths: dict[int, int | None] = {}
        self._unsaveable = Unsaveable(inputs)
        self._of_the_input: Record = {}
        self._hidden: str | None = None
        self._adopt(self._walk(finds_data=True))
        # What a restart has by itself, and what it has once it has repeated `on_train_begin`.
        self._given = self._look({})
        self._begun = {key: dict(own) for key, own in self._given.items()}

    def note_beginning(self) -> None:
        """After `on_train_begin`, which a finished call does not repeat."""
        self._unsaveable.note(self._walk().values(), self._lengths)
        self._begun = self._look({})
        for key, own in _changes(self._begun, self._given).items():
            for name in own:
                self._given.get(key, {}).pop(name, None)

    @contextmanager
    def building(self) -> Iterator[None]:
        """For a block that builds the model, as a restart does too."""
        before, old = self._look({}), {id(each): each for each in self._walk().values()}
        yield
        made = {k: x for k, x in self._walk().items() if _is_in_model(k) and id(x) not in old}
        self._adopt(made)
        for key, own in _changes(self._look({}), before).items():
            for record in (self._given, self._begun) if _is_in_model(key) else ():
                for name, value in own.items():
                    if record.setdefault(key, {}).get(name, ...) == before.get(key, {}).get(
                        name, ...
                    ):
                        record[key][name] = value

    def note_replay(self) -> None:
        """At its end. It has run no callback, so what has changed has followed the input."""
        changed = _changes(self._look({}), self._begun)
        self._of_the_input = {k: own for k, own in changed.items() if k not in self._callbacks}

    def read(self, arrays: MutableMapping[str, Any]) -> Record:
        """As JSON that refers to what it adds to `arrays`."""
        everything: dict[str, Any] = {}
        changed = _changes(self._look(everything), self._given)
        text = str(changed)
        arrays.update({name: content for name, content in everything.items() if name in text})
        return {key: {} for key in (MODEL, *self._callbacks)} | changed

    def load(self, saved: Record, arrays: Mapping[str, Any]) -> list[str]:
        """Returns the names of the variables and the random generators that do not exist yet."""
        objects, now = self._known | self._walk(), self._look({})
        pending = [key for key in saved if key in objects]

        def find(key: str, kind: str) -> Any:
            if key not in objects or callback_state.name_of(type(objects[key])) != kind:
                objects[key], now[key] = _make(kind, saved.get(key, {}), arrays), {}
                pending.append(key)
            return objects[key]

        for key in pending:
            for name, record in saved.get(key, {}).items():
                is_there = now.get(key, {}).get(name, ...) == record
                if not (is_there or name in self._of_the_input.get(key, ())):
                    with suppress(_MissingError):
                        _put(objects[key], name, callback_state.decode(record, arrays, find))
        missing = (key for key, own in saved.items() if _CONTENTS in own and key not in objects)
        return list(dict.fromkeys(map(_in_words, missing)))

    @contextmanager
    def keeping_all_but(self, saved: Record) -> Iterator[None]:
        """For a block that repeats an event. What is not in the save had gone back to its start."""
        before = self._look(arrays := dict[str, Any]())
        yield
        changed = _changes(before, self._look({})) if MODEL in saved else {}  # Not in old formats.
        self.load(_only(changed, lambda key, name: name not in saved.get(key, ())), arrays)

    def for_a_trace(self) -> dict[str, Any]:
        """The values that a trace may take for constants, as JSON that stands by itself."""
        changed = self.read(arrays := dict[str, Any]())

        def is_kept(key: str, name: str) -> bool:
            text = json.dumps(changed[key][name])
            size = len(text) + sum(len(x) for each, x in arrays.items() if each in text)
            return name not in (_CONTENTS, _PLACE) and size <= _LARGEST_TRACED

        text = str(kept := _only(changed, is_kept))
        texts = {k: base64.b64encode(x).decode() for k, x in arrays.items() if k in text}
        return {"changed": kept, "arrays": texts}

    @contextmanager
    def as_for(self, trace: Mapping[str, Any]) -> Iterator[None]:
        """For a block that makes that trace again."""
        changed, before = trace["changed"], self._look(arrays := dict[str, Any]())
        self.load(changed, {k: base64.b64decode(x) for k, x in trace["arrays"].items()})
        yield
        self.load(_only(before, lambda key, name: name in changed.get(key, ())), arrays)
        for key in changed.keys() & self._known.keys():
            for name in changed[key].keys() - before.get(key, {}).keys():
                with suppress(AttributeError):
                    delattr(self._known[key], name)

    @property
    def has_changed_the_model(self) -> bool:
        return any(map(_is_in_model, _changes(self._look({}), self._begun)))

    def hidden(self) -> str | None:
        """Why no save could bring it back, if so."""
        if not self._hidden and (key := self._unsaveable.first_changed(self._objects())):
            self._hidden = f"a callback has changed {_in_words(key)}, which no save can hold"
        return self._hidden

    def _objects(self) -> dict[str, Any]:
        # Those that are no longer within reach may still be named by the script.
        return {k: x for k, x in self._known.items() if id(x) not in self._lengths} | self._walk()

    def _adopt(self, objects: Mapping[str, Any]) -> None:
        self._known |= objects
        self._names |= {id(thing): key for key, thing in objects.items()}
        self._unsaveable.note(objects.values(), self._lengths)

    def _walk(self, *, finds_data: bool = False) -> dict[str, Any]:
        closed = self._reporters | {id(x) for x in self._inputs if _is_a_reader(x)}

        def is_left_whole(thing: Any, holder: Any) -> bool:
            is_around = not isinstance(holder, keras.callbacks.Callback | list | tuple | dict)
            if finds_data and is_around and object_graph.is_large(thing):
                self._lengths[id(thing)] = _length_of(thing)
            is_data = id(thing) in self._lengths and self._lengths[id(thing)] == _length_of(thing)
            return is_data or id(thing) in closed

        def name(path: str, thing: Any) -> str:
            if known := self._names.get(id(thing)) or given.get(id(thing)):
                return known
            path += "" if finds_data else _LATER
            return path + _LATER if path in self._known else path

        roots = {MODEL: self._model, **self._callbacks}
        given = {id(thing): key for key, thing in roots.items()}
        return object_graph.walk(roots.items(), name, is_left_whole)

    def _look(self, arrays: MutableMapping[str, Any]) -> Record:
        objects = self._objects()
        names = {id(thing): key for key, thing in objects.items()}
        saved_elsewhere = {*map(id, self._inputs), *map(id, _variables_of(self._model))}
        encoded: dict[int, tuple[Any, Any]] = {}
        record: Record = {}
        for key, thing in objects.items():
            own = record[key] = {}
            is_an_input = id(thing) in saved_elsewhere and _is_a_reader(thing)
            for name, value in {} if is_an_input else object_graph.attributes_of(thing).items():
                # The last is for a collection that one of the input's threads is changing.
                with suppress(callback_state.NotSerializableError, RecursionError, RuntimeError):
                    if id(value) not in encoded:
                        found = callback_state.encode_attribute(value, arrays, names)
                        encoded[id(value)] = value, found
                    own[name] = encoded[id(value)][1]
            if object_graph.holds_numbers(thing) and id(thing) not in saved_elsewhere:
                with suppress(callback_state.NotSerializableError):
                    own[_CONTENTS] = callback_state.encode_attribute(thing, arrays)
            elif (place := iterators.place_of(thing)) is not None:
                own[_PLACE] = place
        return record


def without_iterators(record: Record) -> Record:
    """For a load that an event follows, since they could not go back from there."""
    return _only(record, lambda _, name: name != _PLACE)


def root_of(key: str) -> str:
    return key.partition("/")[0]


def _is_in_model(key: str) -> bool:
    return root_of(key) == MODEL


def _in_words(key: str) -> str:
    """The last name in its path."""
    parts = (each.replace(_LATER, "") for each in reversed(key.split("/")))
    return next((each for each in parts if each.isidentifier()), key)


def _changes(now: Record, before: Record) -> Record:
    return _only(now, lambda key, name: before.get(key, {}).get(name, ...) != now[key][name])


def _only(record: Record, is_wanted: Callable[[str, str], bool]) -> Record:
    chosen = {k: {x: own[x] for x in own if is_wanted(k, x)} for k, own in record.items()}
    return {key: own for key, own in chosen.items() if own}


def _put(thing: Any, name: str, value: Any) -> None:
    if name == _CONTENTS:
        callback_state.assign(SimpleNamespace(contents=thing), "contents", value)
    elif name == _PLACE:
        iterators.read_on(thing, value)
    elif name not in object_graph.GIVEN or not isinstance(thing, keras.callbacks.Callback):
        callback_state.assign(object_graph.namespace_of(thing), name, value)


def _make(kind_name: str, saved: Mapping[str, Any], arrays: Mapping[str, Any]) -> Any:
    """Without its attributes, and without running the script's code."""
    kind = callback_state.class_named(kind_name)
    if kind and issubclass(kind, callback_state.VARIABLES) and _CONTENTS in saved:
        value = callback_state.decode(saved[_CONTENTS], arrays)
        if issubclass(kind, keras.Variable):
            return keras.Variable(value, dtype=np.asarray(value).dtype.name)
        return tf.Variable(value)
    if not (kind and object_graph.can_be_made(kind)):
        raise _MissingError
    return (SimpleNamespace if issubclass(kind, SimpleNamespace) else object).__new__(kind)


def _variables_of(model: Any) -> Iterable[Any]:
    """Those that are saved with it."""
    held = (x for each in keras_models.layers_of(model) for x in vars(each).values())
    optimizers = (each for each in held if isinstance(each, keras.Optimizer))
    others = (variable for each in optimizers for variable in each.variables)
    return [*model.variables, *metrics.variables_of(model), *others]


def _is_a_reader(thing: Any) -> bool:
    return isinstance(thing, keras.utils.PyDataset) or hasattr(type(thing), "__next__")


def _length_of(thing: Any) -> int | None:
    return None if isinstance(thing, tf.Tensor | np.ndarray) else len(thing)
