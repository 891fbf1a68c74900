"""What a script's callbacks have changed in one call of `fit`: in themselves, in the model's
settings, and in any other object of the script's that they can reach.

A record has the changed attributes of each object, under the object's path. An object that was
there when the call began keeps its first path. A later one is known by where it is now, and is
made again if a restart does not find it there.
"""

import base64
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from qnd.adapter import keras_models, tf_datasets
from qnd.fit.resume import digests, object_graph, object_records, read_ahead
from qnd.fit.resume.input_data import InputData, data_among
from qnd.fit.resume.input_helpers import InputHelpers
from qnd.fit.resume.large_values import LargeValues
from qnd.fit.resume.object_records import CONTENTS, DELETED, LATER, PLACE, UNKNOWN, Record
from qnd.fit.resume.unsaveable import Unsaveable
from qnd.keras_model import metrics

MODEL = "model"
# Each save repeats these for each trace.
_MAX_TRACED_BYTES = 256 << 10
# And these for all passes over the input together.
_MAX_REPLAYED_BYTES = 16 << 20


class ScriptState:
    def __init__(
        self,
        model: Any,
        callbacks: Mapping[str, Any],
        *,
        reporters: Sequence[Any],
        inputs: Sequence[Any],
    ) -> None:
        """Of `reporters` only the attributes count. The first of the `inputs` is trained on."""
        self._model, self._roots = model, {MODEL: model, **callbacks}
        self._inputs, self._readers = inputs, list(filter(_is_a_reader, inputs))
        self._helpers = InputHelpers(self._readers)
        self._closed = set(map(id, [*reporters, *self._readers]))
        self._known: dict[str, Any] = {}
        self._names = {id(thing): key for key, thing in self._roots.items()}
        self._data, self._unsaveable = LargeValues(), Unsaveable()
        self._of_the_input: Record = {}
        self._hidden: str | None = None
        self._hidden_at_end: str | None = None
        self._adopt(self._walk(is_first=True))
        # What a restart has by itself, and what it has once it has repeated `on_train_begin`.
        self._given = self._look(self._known)
        self._begun = {key: dict(own) for key, own in self._given.items()}
        # What a replay has at the last pass over the input, and the room for further changes.
        self._at_pass = {key: dict(own) for key, own in self._given.items()}
        self._room = _MAX_REPLAYED_BYTES

    def note_beginning(self) -> None:
        """After `on_train_begin`, which a finished call does not repeat."""
        objects = self._objects()
        self._unsaveable.note(self._helpers.without(objects).values(), is_lasting=False)
        self._begun = self._look(objects)
        for key, own in _changes(self._begun, self._given).items():
            self._given.setdefault(key, {}).update(dict.fromkeys(own, UNKNOWN))

    @contextmanager
    def building(self) -> Iterator[None]:
        """For a block that builds the model, as a restart does too."""
        before = self._look(old := self._objects(), only=_is_in_model)
        yield
        ids = set(map(id, old.values()))
        self._adopt({k: x for k, x in self._walk().items() if _is_in_model(k) and id(x) not in ids})
        for key, own in _changes(self._look(only=_is_in_model), before).items():
            was = before.get(key, {})
            for record in (self._given.setdefault(key, {}), self._begun.setdefault(key, {})):
                record |= {k: x for k, x in own.items() if record.get(k, ...) == was.get(k, ...)}

    @contextmanager
    def between_epochs(self, *, is_repeated: bool) -> Iterator[None]:
        """For the callbacks' turn. One that `is_repeated` is lost only with a finished call."""
        helpers, objects = self._helpers, self._objects()
        if helpers.keys or data_among(objects, helpers.bulk):
            read_ahead.wait()
            objects = self._objects()
        data, before = InputData(objects, helpers.bulk), self._look(objects, helpers.has)
        yield
        objects = self._objects()
        helpers.note_changes(self._changes_since(before, objects, helpers.has))
        held = functools.cache(self._held_by_the_input)
        trained_on = functools.cache(lambda: _held_by(self._inputs[:1]))
        if key := data.changed(objects, helpers.bulk, held=held, trained_on=trained_on):
            self._hidden_at_end = _no_save_holds(key)
            self._hidden = self._hidden or (None if is_repeated else self._hidden_at_end)

    def note_replay(self) -> None:
        """At its end. It has run no callback, so what has changed has followed the input."""
        self._data.drop_changed()
        changed = self._differences(self._objects(), self._begun)
        self._of_the_input = {key: own for key, own in changed.items() if key not in self._roots}

    def read(self, arrays: MutableMapping[str, Any]) -> Record:
        """As JSON that refers to what it adds to `arrays`."""
        self._data.drop_changed(functools.cache(self._held_by_the_input))
        changed = self._differences(objects := self._objects(), self._given)
        return {key: {} for key in self._roots} | self._again(changed, objects, arrays)

    def load(self, saved: Record, arrays: Mapping[str, Any]) -> list[str]:
        """Returns the names of the variables and the random generators that do not exist yet."""
        # Where only some tasks have a callback, another may have come to an object first.
        followed = {key: self._follow(key) for key in saved.keys() - self._known.keys()}
        found = self._known | {key: x for key, x in followed.items() if x is not None}
        for key in saved.keys() & found.keys():
            self._data.discard(found[key])
        objects = self._objects()
        self._helpers.note_changes(saved)
        wanted = _changes(saved, self._look(objects, only=saved.__contains__))
        wanted = _only(wanted, lambda key, name: name not in self._of_the_input.get(key, ()))
        object_records.load(wanted, objects := found | objects, saved, arrays)
        missing = (key for key, own in saved.items() if CONTENTS in own and key not in objects)
        return list(dict.fromkeys(map(_in_words, missing)))

    @contextmanager
    def keeping_all_but(self, saved: Record) -> Iterator[None]:
        """For a block that repeats an event. What is not in the save had gone back to its start."""
        # Older formats lack all but the callbacks' own attributes.
        with self._undone(lambda key, name: MODEL in saved and name not in saved.get(key, ())):
            yield

    def for_a_trace(self) -> dict[str, Any]:
        """The values that a trace may take for constants, as JSON that stands by itself."""
        changed = self._differences(objects := self._objects(), self._given)
        return self._standing_alone(_within(_MAX_TRACED_BYTES, _constants(changed)), objects)

    def for_the_input(self, *, may_skip: bool) -> dict[str, Any] | None:
        """Likewise, those that the input may read and that have changed since the last call.

        It `may_skip` large ones for an input that saves them itself.
        """
        self._data.drop_changed(held := functools.cache(self._held_by_the_input))
        if not (
            changed := _constants(self._differences(objects := self._objects(), self._at_pass))
        ):
            return None
        reached = object_graph.reached_from(held().values(), self._is_whole)
        read = _only(changed, lambda key, name: reached.holds(objects[key], name))
        kept = _within(min(self._room, _MAX_TRACED_BYTES) if may_skip else self._room, read)
        if (skipped := read.keys() - kept.keys()) and not may_skip:
            self._hidden = (
                f"its input reads {_in_words(min(skipped))}, which changes too much to save"
            )
        self._note_pass(kept)
        return self._standing_alone(kept, objects) if kept else None

    def replay_for_the_input(self, settings: Mapping[str, Any]) -> None:
        """Not those that the input has changed by itself, since it may have been further ahead."""
        changed, arrays = _apart(settings)
        own = _changes(self._look(only=changed.__contains__), self._begun)
        self.load(wanted := _only(changed, lambda k, name: name not in own.get(k, ())), arrays)
        for key, values in wanted.items():
            self._begun.setdefault(key, {}).update(values)
        self._note_pass(changed)

    def _note_pass(self, changed: Record) -> None:
        self._room -= sum(map(object_records.size_of, changed.values()))
        for key, values in changed.items():
            self._at_pass.setdefault(key, {}).update(values)
            # A replay leaves them so, even if they go back to their start.
            self._given.setdefault(key, {}).update(dict.fromkeys(values, UNKNOWN))

    def _standing_alone(self, wanted: Record, objects: Mapping[str, Any]) -> dict[str, Any]:
        changed = self._again(wanted, objects, arrays := dict[str, bytes]())
        texts = {name: base64.b64encode(content).decode() for name, content in arrays.items()}
        return {"changed": changed, "arrays": texts}

    @contextmanager
    def as_for(self, trace: Mapping[str, Any]) -> Iterator[None]:
        """For a block that makes that trace again."""
        changed, arrays = _apart(trace)
        with self._undone(lambda key, name: name in changed.get(key, ())):
            self.load(changed, arrays)
            yield

    @property
    def has_changed_the_model(self) -> bool:
        changed = _changes(self._look(only=_is_in_model), self._begun)
        return bool(_only(changed, self._helpers.is_the_scripts))

    def hidden(self, *, has_ended: bool) -> str | None:
        """Why no save could bring it back, if so."""
        if not self._hidden:
            self._data.drop_changed(of_the_input := functools.cache(self._held_by_the_input))
            objects = self._helpers.without(self._objects())
            changed = self._unsaveable.changed(objects, self._is_whole, has_ended=has_ended)
            for key, thing in changed:
                if id(thing) not in of_the_input():
                    self._hidden = _no_save_holds(key)
                    break
        return self._hidden or (self._hidden_at_end if has_ended else None)

    @contextmanager
    def _undone(self, is_wanted: Callable[[str, str], bool]) -> Iterator[None]:
        look = self._look(objects := self._objects())
        before = self._again(_only(look, is_wanted), objects, arrays := dict[str, Any]())
        yield
        now = self._look(only=look.__contains__)
        made = _only(now, lambda key, name: name not in look[key] and key in self._known)
        changed = _changes(before, now)
        for key, own in _only(made, is_wanted).items():
            changed.setdefault(key, {}).update(dict.fromkeys(own, DELETED))
        object_records.load(_only(changed, self._helpers.is_the_scripts), objects, before, arrays)

    def _differences(self, objects: Mapping[str, Any], before: Record) -> Record:
        return _only(self._changes_since(before, objects), self._helpers.is_the_scripts)

    def _changes_since(
        self, before: Record, objects: Mapping[str, Any], only: Callable[[str], bool] = bool
    ) -> Record:
        now = self._look(objects, only)
        for key in now.keys() & before.keys():
            now[key] |= dict.fromkeys(before[key].keys() - now[key].keys(), DELETED)
        return _changes(now, before)

    def _held_by_the_input(self) -> Mapping[int, Any]:
        """That is brought back by reading it again."""
        return _held_by(self._inputs)

    def _adopt(self, objects: Mapping[str, Any]) -> None:
        self._known |= objects
        self._names |= {id(thing): key for key, thing in objects.items()}
        self._unsaveable.note(self._helpers.without(objects).values(), is_lasting=True)

    def _is_whole(self, thing: Any) -> bool:
        return thing in self._data or id(thing) in self._closed

    def _objects(self) -> dict[str, Any]:
        # Those that are no longer within reach may still be named by the script.
        found = self._walk()
        return found | {key: thing for key, thing in self._known.items() if key not in found}

    def _walk(self, *, is_first: bool = False) -> dict[str, Any]:
        def is_whole(thing: Any) -> bool:
            if is_first:
                self._data.add_if_large(thing)
            return self._is_whole(thing)

        def name(path: str, thing: Any) -> str | None:
            if is_first or id(thing) in self._names:
                return self._names.get(id(thing), path)
            if object_graph.is_an_array(thing):  # A later one is saved as a value.
                return None
            return path + LATER * (1 + (path + LATER in self._known))

        found = object_graph.walk(self._roots.items(), name, is_whole)
        return found | self._helpers.walk(found, name)

    def _follow(self, key: str) -> Any:
        root, *steps = key.split("/")
        is_lasting = root in self._roots and LATER not in key
        return object_graph.follow(self._roots[root], steps) if is_lasting else None

    def _look(
        self, objects: Mapping[str, Any] | None = None, only: Callable[[str], bool] = bool
    ) -> Record:
        """Without the contents of its arrays."""
        objects = self._objects() if objects is None else objects
        reader = self._reader(objects)
        return {key: reader.read(thing) for key, thing in objects.items() if only(key)}

    def _again(
        self, wanted: Record, objects: Mapping[str, Any], arrays: MutableMapping[str, Any]
    ) -> Record:
        """Those parts of a look, with the contents of their arrays."""
        reader = self._reader(objects)
        return {key: own | reader.read(objects[key], arrays, own) for key, own in wanted.items()}

    def _reader(self, objects: Mapping[str, Any]) -> object_records.ObjectReader:
        bulk = (x for k, x in objects.items() if self._helpers.is_bulk(k, x))
        large = [*bulk, *(each for each in objects.values() if each in self._data)]
        skipped = [*self._readers, *large]
        return object_records.ObjectReader(
            objects, self._names, skipped, _variables_of(self._model)
        )


def without_iterators(record: Record) -> Record:
    """For a load that an event follows, since they could not go back from there."""
    return _only(record, lambda _, name: name != PLACE)


def root_of(key: str) -> str:
    return key.partition("/")[0]


def _is_in_model(key: str) -> bool:
    return root_of(key) == MODEL


def _in_words(key: str) -> str:
    """The last names in its path."""
    names = list(filter(str.isidentifier, key.replace(LATER, "").split("/")))
    return ".".join(names[-2:]) or key


def _no_save_holds(key: str) -> str:
    return f"no save can hold what a callback has done to {_in_words(key)}"


def _changes(now: Record, before: Record) -> Record:
    return _only(now, lambda key, name: before.get(key, {}).get(name, ...) != now[key][name])


def _only(record: Record, is_wanted: Callable[[str, str], bool]) -> Record:
    chosen = {k: {x: own[x] for x in own if is_wanted(k, x)} for k, own in record.items()}
    return {key: own for key, own in chosen.items() if own}


def _constants(record: Record) -> Record:
    return _only(record, lambda _, name: name not in (CONTENTS, PLACE))


def _within(room: int, record: Record) -> Record:
    kept = {}
    for key, own in record.items():
        if (size := object_records.size_of(own)) <= room:
            kept[key], room = own, room - size
    return kept


def _apart(alone: Mapping[str, Any]) -> tuple[Record, dict[str, bytes]]:
    return alone["changed"], {name: base64.b64decode(x) for name, x in alone["arrays"].items()}


def _variables_of(model: Any) -> Iterable[Any]:
    """Those that are saved with it."""
    held = (x for each in keras_models.layers_of(model) for x in vars(each).values())
    optimizers = (each for each in held if isinstance(each, keras.Optimizer))
    others = (variable for each in optimizers for variable in each.variables)
    return [*model.variables, *metrics.variables_of(model), *others]


def _held_by(inputs: Sequence[Any]) -> Mapping[int, Any]:
    datasets = (each for each in inputs if isinstance(each, tf.data.Dataset))
    functions = map(tf_datasets.python_functions_in, datasets)
    return digests.held_by([*filter(_is_a_reader, inputs), *functions])


def _is_a_reader(thing: Any) -> bool:
    return isinstance(thing, keras.utils.PyDataset) or hasattr(type(thing), "__next__")
