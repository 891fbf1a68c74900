"""How a Keras Embedding looks its rows up."""

from collections.abc import Callable
from typing import Any

from qnd.adapter.capability import needed_to
from qnd.adapter.patching import Patch, intercepted

_needed = needed_to("read only a batch's rows of a table")


@_needed
def taking_rows(instead: Callable[..., Any]) -> Patch:
    """`keras.ops.take`, and so an Embedding, calls `instead(take, x, indices, axis=axis)`."""
    from keras.src import backend

    return intercepted(getattr(backend, "ops", backend).numpy, "take", instead)
