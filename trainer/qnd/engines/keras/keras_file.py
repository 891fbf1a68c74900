"""Evaluates and infers with a model that a script has saved whole, as under `--fit`."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from qnd.adapter import keras_models
from qnd.contracts.config import RunConfig
from qnd.contracts.model_function import KerasModel
from qnd.engines.keras.engine import KerasEngine
from qnd.engines.keras.evaluating import KerasEvaluator
from qnd.keras_model import building
from qnd.process import supervisor_link
from qnd.process.errors import UserError
from qnd.storage import files


class KerasFileEngine(KerasEngine):
    def __init__(self, path: str, config: RunConfig) -> None:
        with supervisor_link.temporary_folder() as scratch:
            files.download(path, copy := os.path.join(scratch, os.path.basename(path)))
            with open(copy, "rb") as file:
                self.digest = hashlib.file_digest(file, "sha256").hexdigest()
            try:
                self._model = keras.models.load_model(copy)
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
