"""Tells of each model that is saved, in any of Keras' formats or as a SavedModel."""

import inspect
import os
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from qnd.adapter.capability import needed_to
from qnd.adapter.patching import Patch, intercepted, together


@needed_to("tell which model a script saves")
def after_saving(tell: Callable[[Any, str], None]) -> Patch:
    """`tell` gets the model or the layer, and the path."""
    from keras.src.legacy.saving import legacy_h5_format
    from keras.src.saving import saving_lib

    def save(original: Callable[..., Any], *positional: Any, **named: Any) -> Any:
        result = original(*positional, **named)
        given = inspect.signature(original).bind(*positional, **named).arguments
        saved, path, *_ = given.values()
        if isinstance(saved, keras.Layer) and isinstance(path, str | os.PathLike):
            tell(saved, os.fsdecode(path))
        return result

    savers = (
        (saving_lib, "save_model"),
        (saving_lib, "save_weights_only"),
        (legacy_h5_format, "save_model_to_hdf5"),
        (keras.Model, "export"),
        (tf.saved_model, "save"),
    )
    return together(intercepted(owner, name, save) for owner, name in savers)
