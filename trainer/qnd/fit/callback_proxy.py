"""The one callback that Keras is given. It passes each event on, unless that is a replay."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import keras

from qnd.fit.callbacks import Callbacks


class Listener(Protocol):
    @property
    def is_live(self) -> bool: ...

    def before(self, event: str, *arguments: Any) -> None: ...

    def in_callback(self, event: str) -> AbstractContextManager[None]: ...

    def after(self, event: str, *arguments: Any) -> None: ...


class CallbackProxy(keras.callbacks.History):  # type: ignore[misc]
    """A History only so that Keras adds none of its own, which would record a replay."""

    def __init__(self, callbacks: Callbacks, listener: Listener) -> None:
        super().__init__()
        self._callbacks = callbacks
        for phase in ("train", "test"):
            for event in ("begin", "end", "batch_begin", "batch_end"):
                self._pass_on(f"on_{phase}_{event}", listener)
        for event in ("on_epoch_begin", "on_epoch_end"):
            self._pass_on(event, listener)

    def _pass_on(self, event: str, listener: Listener) -> None:
        callbacks = self._callbacks.all

        def to_each(batch: int, logs: Any = None) -> None:
            # Their list would convert the logs a second time, which a short step notices.
            logs = dict(logs or {})
            for each in callbacks.callbacks:
                getattr(each, event)(batch, logs=logs)

        theirs: Callable[..., None] = to_each if "batch" in event else getattr(callbacks, event)

        def hook(*arguments: Any, **named: Any) -> None:
            arguments = (*arguments, *named.values())
            listener.before(event, *arguments)
            if listener.is_live:
                with listener.in_callback(event):
                    theirs(*arguments)
                listener.after(event, *arguments)

        setattr(self, event, hook)

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._callbacks.all.set_model(model)

    def set_params(self, params: dict[str, Any]) -> None:
        super().set_params(params)
        self._callbacks.all.set_params(params | {"verbose": self._callbacks.verbose})
