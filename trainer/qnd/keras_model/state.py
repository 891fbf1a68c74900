"""A Keras model's state as named values: for a checkpoint, and for the other replicas.

Values pass through the leader's memory and are written by it alone. TensorFlow's own saving has
each ps write its variables, and under all-reduce needs every worker to take part.
"""

import functools
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from qnd.adapter import keras_optimizers
from qnd.adapter.keras_seeds import SEED, is_seed
from qnd.contracts.data_position import DataPosition
from qnd.contracts.engine import Snapshot
from qnd.keras_model import variable_owners, vocabularies
from qnd.keras_model.embeddings import sharded
from qnd.process import logs
from qnd.process.errors import UserError
from qnd.storage import checkpoints, integrity, tensor_slices

Values = Mapping[str, Any]

STEP = "global_step"
MORE = "qnd/more/"
# JSON: the name of each variable's moving average.
_AVERAGES = "qnd/averages"
# Before a learning rate's name: the one that the script gave, whatever became of it since.
_GIVEN = "qnd/given/"


class SavedValues(Mapping[str, Any]):
    """A checkpoint's values, each read when it is asked for."""

    def __init__(self, checkpoint: str) -> None:
        checkpoints.check_fit(checkpoint, {STEP: ()})
        self.checkpoint = checkpoint
        self._reader = integrity.read(checkpoint, tf.train.load_checkpoint)
        self.shapes: dict[str, list[int]] = self._reader.get_variable_to_shape_map()

    def __getitem__(self, name: str) -> Any:
        if name not in self.shapes:
            raise KeyError(name)

        def read_anew(prefix: str) -> Any:
            # A reader holds on to a file that it has failed on.
            self._reader = tf.train.load_checkpoint(prefix)
            return self._reader.get_tensor(name)

        try:
            return self._reader.get_tensor(name)
        except (tf.errors.OpError, IndexError, ValueError):
            return integrity.read(self.checkpoint, read_anew)

    def largest_bytes(self) -> int:
        dtypes = self._reader.get_variable_to_dtype_map()
        return max(
            tensor_slices.bytes_of(tf.TensorSpec(s, dtypes[n])) for n, s in self.shapes.items()
        )

    def load(self, name: str, variable: Any) -> None:
        if (table := sharded.of(variable)) is not None:
            integrity.read(self.checkpoint, lambda prefix: tensor_slices.load(prefix, name, table))
        elif tensor_slices.bytes_of(variable.value) > tensor_slices.SLICE_BYTES:
            dtype = self._reader.get_variable_to_dtype_map()[name]
            restore = functools.partial(tensor_slices.restore, name=name, dtype=dtype)
            variable.assign(integrity.read(self.checkpoint, restore))
        else:
            variable.assign(self[name])

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


def write(values: Values, checkpoint: str) -> None:
    with tf.device("CPU:0"):
        tf.raw_ops.SaveV2(
            prefix=checkpoint,
            tensor_names=list(values),
            shape_and_slices=[""] * len(values),
            tensors=[tf.convert_to_tensor(value) for value in values.values()],
        )


def on_host(variable: Any) -> Any:
    value = variable.read_value()
    with tf.device("CPU:0"):
        return tf.identity(value)


def _first_nan(values: Values) -> str | None:
    return next((name for name, value in values.items() if tensor_slices.has_nan(value)), None)


def size_of(values: Iterable[Any]) -> int:
    """Of TensorFlow's tensors or variables, in bytes."""
    return sum(map(tensor_slices.bytes_of, values))


def named(variables: Sequence[Any], prefix: str = "") -> dict[str, Any]:
    """By a name that is the same in every process and on every shape of cluster."""
    found: dict[str, Any] = {}
    seen: Counter[str] = Counter()
    for variable in variables:
        # The layer's name alone: whether the model's precedes it depends on what built it.
        name = prefix + "/".join(variable.path.split("/")[-2:])
        found[f"{name}:{seen[name]}" if seen[name] else name] = variable
        seen[name] += 1
    return found


def _numbered(variables: Sequence[Any], prefix: str = "") -> dict[str, Any]:
    return {f"{prefix}{n}{f'/{SEED}' * is_seed(v.name)}": v for n, v in enumerate(variables)}


def is_weight(name: str) -> bool:
    """Whether a saved value is one that the model computes with."""
    return not (is_seed(name) or re.match(rf"{STEP}$|qnd/|optimizer(_[0-9]+)?/", name))


class ModelState:
    def __init__(
        self,
        model: Any,
        optimizers: Sequence[Any] = (),
        *,
        by_position: bool = False,
        more: Sequence[Any] = (),
    ) -> None:
        """`by_position` is for a script that builds many models, and so has no fixed names."""
        self.model, self._optimizers = model, optimizers
        name = _numbered if by_position else named
        self.weights = name(model.variables) | name(more, MORE)
        self.slots: dict[str, Any] = {}
        for number, optimizer in enumerate(optimizers):
            self.slots |= name(optimizer.variables, f"optimizer{f'_{number}' * bool(number)}/")
        self.variables = self.weights | self.slots
        found = ((name, sharded.of(variable)) for name, variable in self.variables.items())
        # Their rows lie on the ps, or on a disk.
        self.tables = {name: table for name, table in found if table is not None}
        rates = (name for name in self.slots if name.endswith("/learning_rate"))
        self._given_rates = {name: self.slots[name].numpy() for name in rates}

    def read(self) -> dict[str, Any]:
        """All but the `tables`. A variable of this task is copied only by its next update."""
        values = {n: on_host(v.value) for n, v in self.variables.items() if n not in self.tables}
        values |= {_GIVEN + name: rate for name, rate in self._given_rates.items()}
        if averages := self._averages():
            values[_AVERAGES] = json.dumps(averages).encode()
        return (
            values
            | vocabularies.read(self.model)
            | variable_owners.record(self.model, self.weights)
        )

    def snapshot(
        self, step: int, position: DataPosition, earlier: Values | None = None
    ) -> Snapshot:
        values = {**self.read(), **(earlier or {}), STEP: np.int64(step)}
        own = {name: values[name] for name in self.variables if name not in self.tables}
        poisoned: list[str | None] = [None]

        def write_all(checkpoint: str) -> None:
            poisoned[0] = tensor_slices.write(
                checkpoint, functools.partial(write, values), self.tables
            )

        return Snapshot(
            write=write_all,
            nan_variable=lambda: poisoned[0] or _first_nan(own),
            position=position,
            values={} if self.tables else values,
        )

    def snapshot_bytes(self) -> int:
        return 0 if self.tables else size_of(each.value for each in self.variables.values())

    def nan_variable(self) -> str | None:
        return _first_nan({name: variable.value for name, variable in self.variables.items()})

    def adopt(self, values: Values) -> None:
        """Become the same as another replica."""
        for name, variable in self.variables.items():
            if name not in values or np.shape(values[name]) != tuple(variable.shape):
                raise UserError(
                    f"the tasks have built different models ({name} differs from the leader's): "
                    "have the model's function give the same in each"
                )
            variable.assign(values[name])
        vocabularies.settle(self.model, values)

    def resume(self, saved: SavedValues) -> None:
        """Go on training. The script may have changed since, and what it says now wins."""
        self._load_weights(saved, {})
        fresh = []
        for name, slot in self.slots.items():
            if saved.shapes.get(name) != list(slot.shape):
                fresh.append(name)
            elif not self._has_new_rate(name, saved):
                saved.load(name, slot)
        for name, average in self._averages().items():
            if average in fresh:
                self.slots[average].assign(self.weights[name])
        checkpoints.report_fresh(fresh)

    def load_result(self, saved: SavedValues) -> None:
        """The model as `fit` would leave it: with `use_ema`, its moving averages."""
        self._load_weights(saved, self.averages_in(saved))
        for name, slot in self.slots.items():
            if saved.shapes.get(name) == list(slot.shape):
                saved.load(name, slot)

    def averages_in(self, saved: SavedValues) -> dict[str, str]:
        """The name of each weight's moving average."""
        return dict(json.loads(saved[_AVERAGES])) if _AVERAGES in saved else self._guess(saved)

    def _load_weights(self, saved: SavedValues, instead: Mapping[str, str]) -> None:
        """`instead` names the saved values that take the place of some saved weights."""
        names = variable_owners.saved_names(self.model, self.weights, saved)
        # A layer that draws random numbers may be new, and has nothing to forget.
        wanted = {n: v for n, v in self.weights.items() if n in names or not is_seed(n)}
        shapes = {names.get(n, n): tuple(v.shape) for n, v in wanted.items()}
        checkpoints.check_fit(saved.checkpoint, shapes)
        if missing := wanted.keys() - names.keys():
            raise UserError(
                f"{saved.checkpoint} does not fit the model, whose {min(missing)} belongs to "
                "another layer there: use another output folder"
            )
        for name, variable in wanted.items():
            saved.load(instead.get(names[name], names[name]), variable)
        vocabularies.settle(self.model, saved)

    def _has_new_rate(self, name: str, saved: SavedValues) -> bool:
        if name not in self._given_rates:
            return False
        before, now = saved.get(_GIVEN + name, saved[name]), self._given_rates[name]
        if before != now:
            logs.say(f"using the script's learning rate of {now:g}, not the saved {saved[name]:g}")
        return bool(before != now)

    def _averages(self) -> dict[str, str]:
        """`fit` applies only those of the model's own optimizer."""
        names = {id(variable): name for name, variable in self.variables.items()}
        own = self.model.optimizer
        pairs = keras_optimizers.averages_of(own) if own in self._optimizers else []
        return {names[id(v)]: names[id(average)] for v, average in pairs if id(v) in names}

    def _guess(self, saved: SavedValues) -> dict[str, str]:
        """The first format of checkpoint does not list its averages."""
        slots = {name.rpartition("/")[2]: name for name in saved if name.startswith("optimizer/")}
        guesses = {n: f"{v.path.replace('/', '_')}_average" for n, v in self.weights.items()}
        return {name: slots[guess] for name, guess in guesses.items() if guess in slots}
