"""What the steps of a model with `run_eagerly` change that no save would hold."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import tensorflow as tf

from qnd.adapter import keras_models, tf_variables
from qnd.fit.calls import guards


class EagerState:
    def __init__(self, model: Any, is_ours: Callable[[], bool]) -> None:
        """`is_ours` tells whether qnd itself is at work."""
        self._model, self._is_ours, self._thread = model, is_ours, threading.current_thread()
        self._steps, self._changes_python = 0, False
        # By id, the variables that the steps have used, and how they were first found.
        self._found: dict[int, tuple[Any, Any]] = {}
        self._saved: set[int] = set()

    @property
    def is_unknown(self) -> bool:
        """The first step builds the model, so only a second shows whether it keeps a state."""
        return self._steps == 1

    @contextmanager
    def in_step(self) -> Iterator[None]:
        before = self._python_state() if self._steps else None
        with tf_variables.before_each_use(self._note):
            yield
        self._changes_python |= bool(before) and before != self._python_state()
        self._steps += 1

    def hidden(self, saved: Callable[[], Sequence[Any]]) -> str | None:
        """Why a save of these variables could not bring the steps back, if so."""
        if self._changes_python:
            return "its eager step changes Python objects"
        if self._found:
            self._saved |= set(map(id, saved()))
            self._found = {key: x for key, x in self._found.items() if key not in self._saved}
        for variable, value in self._found.values():
            if not np.array_equal(variable.read_value(), value):
                return f"its eager step changes {variable.name}, which the model does not hold"
        return None

    def _note(self, variable: Any) -> None:
        if id(variable) in self._found or id(variable) in self._saved:
            return
        is_in_step = threading.current_thread() is self._thread and tf.executing_eagerly()
        if is_in_step and not self._is_ours():
            self._found[id(variable)] = variable, None
            try:
                # It is copied only if it changes.
                self._found[id(variable)] = variable, variable.read_value()
            except (AttributeError, tf.errors.OpError):  # It is still being made.
                del self._found[id(variable)]

    def _python_state(self) -> Any:
        with suppress(guards.OpaqueError):
            return guards.snapshot(self._model)
        layers = keras_models.layers_of(self._model)
        values = (x for each in layers for x in keras_models.settings_of(each).values())
        return [each for each in values if isinstance(each, int | float | str)]
