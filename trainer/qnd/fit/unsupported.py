"""What a script may ask for that a shared `fit` cannot give."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from qnd.adapter import tf_strategies
from qnd.fit.worker_group import WorkerGroup
from qnd.keras_model import building
from qnd.process import main_module
from qnd.process.errors import UserError

_BACKEND, _LEGACY = "KERAS_BACKEND", "TF_USE_LEGACY_KERAS"
_KERAS_2 = "qnd needs Keras 3, and the script uses Keras 2 ({}): import keras, and leave that out"


def check_keras() -> None:
    _check_variable(_BACKEND, keras.backend.backend())
    _check_variable(_LEGACY, os.environ.get(_LEGACY, ""))


def _check_variable(name: str, value: str) -> None:
    if name == _BACKEND and value not in ("", "tensorflow"):
        raise UserError(
            f"qnd needs Keras on TensorFlow, and this is Keras on {value}: set {name}=tensorflow"
        )
    if name == _LEGACY and value.lower() in ("1", "true"):
        raise UserError(_KERAS_2.format(_LEGACY))


def check_model(model: Any, group: WorkerGroup) -> None:
    if not group.is_shared:
        return
    if building.has_strategy(model):
        raise UserError(_own_strategy(type(model.distribute_strategy).__name__))


def _own_strategy(name: str) -> str:
    return f"qnd shares fit among the tasks by itself, so the script cannot use {name}: remove it"


@contextmanager
def watching(group: WorkerGroup) -> Iterator[None]:
    """Keras is loaded already, so a script's choice of another would be ignored in silence."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.putenv":
            _check_variable(*map(os.fsdecode, arguments))
        elif event == "import" and arguments[0] == "tf_keras":
            raise UserError(_KERAS_2.format("tf_keras"))

    main_module.add_audit_hook(audit)

    def class_for(name: str) -> type | None:
        return _stand_in(name) if group.is_shared or name.startswith("ParameterServer") else None

    with tf_strategies.replacing_strategies(class_for):
        yield


def _stand_in(name: str) -> type:
    """For a strategy's class. Those that would have one replica here give TensorFlow's default."""

    def make(_: type, devices: Any = None, *__: Any, **___: Any) -> Any:
        is_mirrored = name == "MirroredStrategy"
        if is_mirrored and len(devices or ()) > 1:
            raise UserError(_own_strategy(f"a {name} over several devices"))
        if not is_mirrored and not name.startswith(("MultiWorkerMirrored", "OneDevice")):
            raise UserError(_own_strategy(name))
        return _DefaultStrategy()

    return type(name, (), {"__new__": make})


class _DefaultStrategy:
    """TensorFlow's default strategy, with a scope that Keras notices."""

    def __getattr__(self, name: str) -> Any:
        return getattr(tf.distribute.get_strategy(), name)

    def scope(self) -> Any:
        # In a scope Keras reads a batch to build the model, which moves a shuffle on.
        return tf_strategies.seeming_in_scope()
