"""Where AutoGraph writes the code that it generates, and Keras a model's assets as it saves."""

import functools
import sys
import tempfile
from collections.abc import Callable
from types import SimpleNamespace

from qnd.adapter.patching import for_good, replaced

_MAKERS: dict[str, Callable[..., object]] = {
    "tensorflow.python.autograph.pyct.loader": tempfile.NamedTemporaryFile,
    "keras.src.saving.saving_lib": tempfile.mkdtemp,
}


@functools.cache
def keep_in(folder: str) -> None:
    """They remove them by themselves, but not if the process is killed."""
    for name, make in _MAKERS.items():
        # Training does not depend on it.
        if hasattr(module := sys.modules.get(name), "tempfile"):
            own = vars(tempfile) | {make.__name__: functools.partial(make, dir=folder)}
            for_good(replaced(module, "tempfile", SimpleNamespace(**own)))
