"""Evaluates, infers and serves with a model that a script has saved whole, as under `--fit`."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from qnd.adapter import keras_models
from qnd.contracts.config import RunConfig
from qnd.contracts.engine import InputFn
from qnd.contracts.model_function import KerasModel
from qnd.engines.keras.engine import KerasEngine
from qnd.engines.keras.evaluating import KerasEvaluator
from qnd.keras_model import building, exporting
from qnd.process import supervisor_link
from qnd.process.errors import UserError
from qnd.storage import files


class KerasFileEngine(KerasEngine):
    def __init__(self, path: str, config: RunConfig, *, evaluates: bool) -> None:
        with supervisor_link.temporary_folder() as scratch:
            files.download(path, copy := os.path.join(scratch, os.path.basename(path)))
            with open(copy, "rb") as file:
                self.digest = hashlib.file_digest(file, "sha256").hexdigest()
            try:
                # Predictions need none of the script's own losses and metrics.
                self._model = keras.models.load_model(copy, compile=evaluates)
            except (OSError, TypeError, ValueError) as error:
                raise UserError(
                    f"Keras cannot load {path} ({building.gist(error)[:200]}): "
                    "import the modules that register its own classes"
                ) from None
        super().__init__(KerasModel(lambda: self._model), config, {})

    @property
    def features(self) -> Any:
        try:
            return self._model.input
        except (AttributeError, ValueError):  # A Sequential or a subclassed model does not say.
            return self._model.inputs[0] if isinstance(self._model, keras.Sequential) else None

    def export(self, folder: str, checkpoint: str, receiver_fn: InputFn | None) -> None:
        if receiver_fn:
            raise UserError(
                f"{checkpoint} has its own inputs, so it takes no serving input function: "
                "give a preprocess_fn"
            )
        if (inputs := self.features) is None:
            inputs = _of_shapes((self._model.get_build_config() or {}).get("input_shape"))
        if inputs is None:
            raise UserError(
                f"{checkpoint} does not say what its inputs are: have the script save "
                "keras.Model(x, model(x)), where x is a keras.Input"
            )
        paths, tensors = zip(*keras.tree.flatten_with_path(inputs), strict=True)
        names = [".".join(map(str, path)) or "inputs" for path in paths]
        if isinstance(inputs, list | tuple) and self.features is not None:
            names = [each.name for each in tensors]
        specs = [
            tf.TensorSpec([None, *each.shape[1:]], each.dtype, name)
            for name, each in zip(names, tensors, strict=True)
        ]
        exporting.export(self._model, keras.tree.pack_sequence_as(inputs, specs), names, folder)

    @contextmanager
    def _for_inference(self, features: Any, checkpoint: str) -> Iterator[Any]:
        yield self._model

    @contextmanager
    def _for_evaluation(self, spec: Any, checkpoint: str) -> Iterator[tuple[KerasEvaluator, int]]:
        if not self._model.compiled:
            raise UserError(f"{checkpoint} has no loss or metrics: save the model once compiled")
        keras_models.build_symbolically(self._model, spec)
        steps = getattr(self._model.optimizer, "iterations", None)
        yield KerasEvaluator(self._model, spec), 0 if steps is None else int(steps.numpy())


def _of_shapes(shapes: Any) -> Any:
    """A subclassed model's file has the shapes that it was built for, and no types."""
    if isinstance(shapes, dict):
        return {name: _of_shapes(each) for name, each in shapes.items()}
    if shapes and all(isinstance(size, int | None) for size in shapes):
        return keras.KerasTensor(shapes)
    return [_of_shapes(each) for each in shapes] if shapes else None
