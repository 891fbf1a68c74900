"""Has a step traced before it is taken, and notes what its trace has taken from Python.

It is the very trace that the step will use. One more would move Python's and NumPy's generators on,
since a step may draw from them as it is traced: `keras.backend.random_normal` takes its seed so.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from qnd.adapter import keras_models, tf_functions
from qnd.fit.resume import rng

_DRAWN_FROM, _SETTINGS = "qnd_drawn_from", "qnd_settings"


class _Reached(BaseException):
    """The step is about to compute."""


class Tracer:
    def __init__(self) -> None:
        self._thread, self._depth = threading.current_thread(), 0
        self._called: list[Any] | None = None
        # Within `noting_draws`: the generators before the block's first trace, once there is one.
        self._before: list[Any] | None = None
        # Within `fit`: gives what its callbacks have changed, which a trace takes for constants.
        self.read_settings: Callable[[], Any] = dict
        self._settings: Any = None

    def patch(self) -> AbstractContextManager[Any]:
        return tf_functions.tracing(self._trace)

    def ahead(self, step: Callable[[], object]) -> Any:
        """The concrete function that `step` would run. None if it computes eagerly."""
        self._called = called = list[Any]()
        try:
            with suppress(_Reached), self.noting_draws(), keras_models.calling_layers(self._layer):
                step()
        finally:
            self._called = None
        return called[-1] if called else None

    @contextmanager
    def noting_draws(self) -> Iterator[None]:
        self._before = []
        try:
            yield
        finally:
            self._before = None

    def before_call(self, function: Any, arguments: Any) -> None:
        if self._called is not None and threading.current_thread() is self._thread:
            self._called.append(function)
            if arguments and function.variables and not self._depth:
                raise _Reached

    def _layer(self, call: Callable[..., Any], *positional: Any, **named: Any) -> Any:
        if threading.current_thread() is self._thread and not self._depth:
            self._called[:] = []  # type: ignore[index]
            raise _Reached
        return call(*positional, **named)

    def _trace(self, trace: Callable[..., Any], *positional: Any, **named: Any) -> Any:
        if self._before is None or threading.current_thread() is not self._thread:
            return trace(*positional, **named)
        if not self._before:
            self._before, self._settings = rng.read_python(), self.read_settings()
        before = self._before
        self._depth += 1
        try:
            function = trace(*positional, **named)
        finally:
            self._depth -= 1
        if rng.read_python() != before:
            vars(function)[_DRAWN_FROM] = before
        vars(function)[_SETTINGS] = self._settings
        return function


def settings_of(function: Any) -> Any:
    """What `read_settings` gave before its trace."""
    return vars(function).get(_SETTINGS)


def drawn_from(function: Any) -> list[Any] | None:
    """The generators as they were before its trace, if that may have drawn from them."""
    return vars(function).get(_DRAWN_FROM)  # type: ignore[no-any-return]
