"""Writes a Keras model as a SavedModel, and in Keras' own format."""

import os
import warnings
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from qnd.keras_model import building
from qnd.process import logs, supervisor_link
from qnd.runtime.predictions import by_name
from qnd.storage import files

_MODEL, _WEIGHTS = "model.keras", "model.weights.h5"


def export(model: Any, features: Any, names: list[str], folder: str) -> None:
    """`names` are those of the flattened features."""
    specs = tf.nest.flatten(features)

    def serve(*inputs: Any) -> dict[str, Any]:
        return by_name(model.predict_step((tf.nest.pack_sequence_as(features, inputs),)))

    archive = keras.export.ExportArchive()
    archive.track(model)
    if all(isinstance(spec, tf.TensorSpec) for spec in specs):
        archive.add_endpoint("serve", serve, input_signature=specs)
    else:
        whole = tf.function(serve, input_signature=specs)
        whole.get_concrete_function()
        parts = [part for pair in zip(names, specs, strict=True) for part in _dense_parts(*pair)]

        def serve_parts(*inputs: Any) -> dict[str, Any]:
            given = iter(inputs)
            return serve(*(_from_parts(spec, given) for spec in specs))

        # A signature takes only dense tensors.
        archive.add_endpoint("serving_default", serve_parts, input_signature=parts)
        archive.add_endpoint("serve", whole)
    archive.write_out(folder, verbose=False)


def _dense_parts(name: str, spec: Any) -> list[Any]:
    if isinstance(spec, tf.TensorSpec):
        return [spec]
    inner = spec.shape[spec.ragged_rank + 1 :]
    lengths = (f"{name}.row_lengths_{n}" for n in range(spec.ragged_rank))
    return [
        tf.TensorSpec([None, *inner], spec.dtype, f"{name}.values"),
        *(tf.TensorSpec([None], tf.int64, each) for each in lengths),
    ]


def _from_parts(spec: Any, given: Iterator[Any]) -> Any:
    if isinstance(spec, tf.TensorSpec):
        return next(given)
    values, *lengths = (next(given) for _ in range(spec.ragged_rank + 1))
    whole = tf.RaggedTensor.from_nested_row_lengths(values, lengths)
    return whole.with_row_splits_dtype(spec.row_splits_dtype)


def save(model: Any, folder: str) -> None:
    """Keras writes only to a local disk, and a reader must never see half a file."""
    with supervisor_link.temporary_folder() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            model.save(os.path.join(scratch, name := _MODEL))
        except (NotImplementedError, TypeError, ValueError, AttributeError) as error:
            logs.warn(
                f"Keras cannot save this model whole ({building.gist(error)[:200]}), so {_WEIGHTS} "
                "holds its weights: give its classes a get_config"
            )
            model.save_weights(os.path.join(scratch, name := _WEIGHTS))
        path = os.path.join(folder, name)
        with files.replacing(path) as unfinished:
            tf.io.gfile.copy(os.path.join(scratch, name), unfinished, overwrite=True)
    # An earlier run's would be an older model.
    files.remove(os.path.join(folder, _WEIGHTS if name == _MODEL else _MODEL))
    logs.say(f"saved the model to {path}")
