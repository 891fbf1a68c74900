"""The functions by which Python, TensorFlow, Keras and h5py write files."""

import functools
import importlib
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import keras

from qnd.adapter.capability import needed_to
from qnd.adapter.patching import for_good, intercepted

_needed = needed_to("keep track of the files that a script writes")


@_needed
def take_over(hooks: Iterable[tuple[Any, str, Callable[..., Any]]]) -> None:
    """For each owner, name and hook: from now on a call of that member is `hook(member, ...)`."""
    for owner, name, instead in hooks:
        for_good(intercepted(owner, name, instead))
        if isinstance(owner, ModuleType):  # So that a pool's workers find it by its name.
            getattr(owner, name).__module__ = owner.__name__


def precede(hooks: Iterable[tuple[Any, str, Callable[..., None]]]) -> None:
    """The same for hooks that are called first, with the member's own arguments."""

    def call(before: Any, original: Any, /, *positional: Any, **named: Any) -> Any:
        before(*positional, **named)
        return original(*positional, **named)

    take_over((owner, name, functools.partial(call, before)) for owner, name, before in hooks)


@_needed
def checkpoint_remover() -> tuple[Any, str]:
    """The owner and the name of the function by which a `CheckpointManager` drops old files."""
    from tensorflow.python.lib.io import file_io

    return file_io, file_io.delete_file.__name__


@_needed
def divert_reports(folder: str) -> None:
    """From now on summaries are written to this folder, and a RemoteMonitor sends nothing."""

    def create(original: Callable[..., Any], *positional: Any, **named: Any) -> Any:
        named.pop("logdir", None)
        return original(folder, *positional[1:], **named)

    for_good(
        intercepted(importlib.import_module("tensorflow.summary"), "create_file_writer", create)
    )
    for_good(intercepted(keras.callbacks.RemoteMonitor, "on_epoch_end", lambda *_, **__: None))
