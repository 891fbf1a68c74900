"""Gives a new Keras model its first weights, and what its layers had learnt with them."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np

from qnd.adapter import keras_models, keras_names
from qnd.adapter.keras_seeds import is_seed
from qnd.contracts.config import WarmStartSettings
from qnd.keras_model import building, state, variable_owners, vocabularies
from qnd.process import logs, supervisor_link
from qnd.process.errors import UserError
from qnd.storage import files, warm_start

_NUMBERED = re.compile(r"(.*?)(?:_([0-9]+))?")


class WarmStart:
    def __init__(self, settings: WarmStartSettings) -> None:
        self._settings, self._source = settings, warm_start.locate(settings)
        # None for a file that Keras must load itself, by the order of the layers.
        self._values: Mapping[str, Any] | None = None
        self._vocabularies: dict[str, Any] = {}
        self._changed: list[str] = []

    def prepare(self, model: Any) -> None:
        """Before the model has seen data, since a vocabulary can decide its shapes."""
        if not self._source.endswith(warm_start.KERAS_FILES):
            self._values = state.SavedValues(self._source)
        elif self._source.endswith(".keras"):
            self._values = self._read_model(model)
        for name in self._values or ():
            own = name.removeprefix(vocabularies.PREFIX)
            if self._values and own != name and self._settings.selects(own):
                self._vocabularies[name] = self._values[name]
        self._changed = vocabularies.load(model, self._vocabularies)

    def load(self, own: state.ModelState) -> None:
        weights = {name: v for name, v in own.weights.items() if not is_seed(name)}
        values = self._read_weights(own, weights) if self._values is None else self._values
        shapes = getattr(values, "shapes", None) or {n: np.shape(v) for n, v in values.items()}
        ours = {
            old: new for new, old in variable_owners.saved_names(own.model, weights, values).items()
        }
        # What is there, by the name that it has here. The rest must not pass for one of ours.
        names = {
            ours.get(
                name, f"{variable_owners.describe(name, values)} there" if name in weights else name
            ): name
            for name in shapes
        }
        shapes = {name: shapes[earlier] for name, earlier in names.items()}
        found = warm_start.match(
            self._settings,
            self._source,
            {name: tuple(variable.shape) for name, variable in weights.items()},
            shapes,
            unused=sorted(filter(state.is_weight, shapes)),
        )
        averages = own.averages_in(values) if isinstance(values, state.SavedValues) else {}
        for name, previous in found.items():
            source = averages.get(names[previous], names[previous])
            if isinstance(values, state.SavedValues):
                values.load(source, weights[name])
            else:
                weights[name].assign(values[source])
        vocabularies.settle(own.model, self._vocabularies)
        misfits = [
            n for n in weights if n in shapes and n not in found and self._settings.selects(n)
        ]
        self._report_vocabularies(own.model, misfits)

    def _report_vocabularies(self, model: Any, misfits: list[str]) -> None:
        tables = [name for name in misfits if name.endswith("/embeddings")]
        lookups = [
            n for n in self._changed if f"{vocabularies.PREFIX}{n}/vocabulary" in self._vocabularies
        ]
        if lookups and tables:
            raise UserError(
                f"{lookups[0]} takes its vocabulary from {self._source}, but {tables[0]} has "
                "another shape there: give the Embedding the size that it had, or give both "
                "layers new names so that they start fresh"
            )
        if self._changed:
            logs.say(f"{', '.join(self._changed)} now have what they had learnt there")
        if kept := [n for n in vocabularies.read(model) if n not in self._vocabularies]:
            names = ", ".join(name.removeprefix(vocabularies.PREFIX) for name in kept)
            logs.warn(f"not loaded, so as the script gives it: {names}")

    def _read_model(self, model: Any) -> Mapping[str, Any] | None:
        layers = [model, *keras_models.layers_of(model)]
        custom = {type(x).__name__: type(x) for x in layers if not _is_built_in(type(x))}
        with self._local_copy() as path, keras_names.fresh_names():
            try:
                other = keras.models.load_model(path, custom_objects=custom, compile=False)
            except Exception as error:  # Its layers' own code can raise anything.
                cause = building.gist(error)[:200]
                logs.warn(f"Keras cannot rebuild {self._source} ({cause}): taking only its weights")
                return None
        names = _renumbered(other, model)
        weights = state.named(other.variables)
        values = {name: variable.numpy() for name, variable in weights.items()}
        return {
            "/".join(names.get(part, part) for part in name.split("/")): value
            for name, value in (values | vocabularies.read(other)).items()
        } | variable_owners.record(other, weights, lambda name: names.get(name, name))

    def _read_weights(self, own: state.ModelState, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        """Keras does not say what it loaded, so see which of some impossible values it replaces."""
        if self._settings.var_name_to_prev_var_name:
            raise UserError(
                f"{self._source} is loaded by the order of its layers, not by name: "
                "leave out var_name_to_prev_var_name"
            )
        before = {name: variable.numpy() for name, variable in own.variables.items()}
        blanks = {name: _blank(before[name]) for name in weights}
        for name, blank in blanks.items():
            weights[name].assign(blank)
        with self._local_copy() as path, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                own.model.load_weights(path, skip_mismatch=True)
            except Exception as error:  # Each format's reader has errors of its own.
                raise UserError(
                    f"Keras cannot read {self._source} ({building.gist(error)[:200]}): "
                    "give a file that model.save or model.save_weights wrote"
                ) from None
        after = {name: variable.numpy() for name, variable in weights.items()}
        for name, value in before.items():
            own.variables[name].assign(value)
        return {n: value for n, value in after.items() if value.tobytes() != blanks[n].tobytes()}

    @contextmanager
    def _local_copy(self) -> Iterator[str]:
        """So that a fault of the storage is retried, and is not taken for one in the file."""
        folder, name = os.path.split(self._source)
        stem = name.removesuffix(".weights.json")
        # Such a file lists others, which lie beside it.
        shard = re.compile(rf"{re.escape(stem)}_[0-9]+\.weights\.h5")
        shards = filter(shard.fullmatch, files.names(folder)) if stem != name else ()
        with supervisor_link.temporary_folder() as scratch:
            for each in (name, *shards):
                files.download(os.path.join(folder, each), os.path.join(scratch, each))
            yield os.path.join(scratch, name)


def _is_built_in(kind: type) -> bool:
    return kind.__module__.startswith("keras.")


def _blank(like: Any) -> Any:
    kind = like.dtype.kind
    value = np.iinfo(like.dtype).max if kind in "iu" else np.nan
    return like if kind in "bOSU" else np.full_like(like, value)


def _renumbered(other: Any, model: Any) -> dict[str, str]:
    """A notebook that built other models first has called its first layer dense_7, not dense."""
    ours, names = _numbers(model), {}
    for base, numbers in _numbers(other).items():
        shift = min(numbers) - min(ours.get(base, numbers))
        for number in numbers if shift > 0 else ():
            names[f"{base}_{number}"] = f"{base}_{number - shift}" if number > shift else base
    return names


def _numbers(model: Any) -> dict[str, list[int]]:
    """Those in the names that Keras gave, by the kind of layer."""
    found: dict[str, list[int]] = {}
    for layer in keras_models.layers_of(model):
        parts = _NUMBERED.fullmatch(layer.name)
        if parts and parts[1].replace("_", "") == type(layer).__name__.lower():
            found.setdefault(parts[1], []).append(int(parts[2] or 0))
    return found
