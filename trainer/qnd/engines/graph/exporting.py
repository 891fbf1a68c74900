"""Writes a graph model as a SavedModel."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from qnd.contracts.engine import InputFn
from qnd.engines.graph.model import GraphModel
from qnd.export import PredictOutput, TensorServingInputReceiver
from qnd.process.errors import UserError
from qnd.runtime.operations import ancestors
from qnd.runtime.predictions import by_name
from qnd.storage import input_signature

v1 = tf.compat.v1

_DEFAULT = "serving_default"


class ServingInput:
    """An input function of placeholders, which it remembers by name."""

    def __init__(
        self, model_fn: Callable[..., Any], checkpoint: str, receiver_fn: InputFn | None
    ) -> None:
        self._names = getattr(model_fn, "input_names", ())
        self._checkpoint, self._receiver_fn = checkpoint, receiver_fn
        self._placeholders: dict[str, Any] = {}

    def __call__(self) -> Any:
        if self._receiver_fn is None:
            specs = input_signature.read(self._checkpoint, self._names)
            return tf.nest.map_structure(self._placeholder, specs)
        receiver = self._receiver_fn()
        if not isinstance(receiver, TensorServingInputReceiver):
            raise UserError(
                "a serving input function must return a qnd.export.ServingInputReceiver"
            )
        inputs = receiver.receiver_tensors
        self._placeholders = dict(inputs) if isinstance(inputs, Mapping) else {"input": inputs}
        return receiver.features, None

    def _placeholder(self, spec: Any) -> Any:
        if not isinstance(spec, tf.TensorSpec):
            raise UserError(
                "the training input is ragged: give a serving input function to export this model"
            )
        return self._placeholders.setdefault(spec.name, v1.placeholder(spec.dtype, spec.shape))

    def feeding(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        """Of the training input, a caller gives only what the outputs need, and so no labels."""
        used = ancestors(*(tensor.op for tensor in outputs.values()))
        return {
            name: placeholder
            for name, placeholder in self._placeholders.items()
            if self._receiver_fn or placeholder.op in used
        }


def export(model: GraphModel, inputs: ServingInput, session: Any, folder: str) -> None:
    given = dict(model.spec.export_outputs or {})
    if not all(isinstance(output, PredictOutput) for output in given.values()):
        raise UserError("export_outputs may hold only qnd.export.PredictOutput")
    if _DEFAULT not in given:
        only = next(iter(given.values())) if len(given) == 1 else None
        given[_DEFAULT] = only or PredictOutput(model.spec.predictions)
    with model.graph.as_default():
        signatures = {}
        for name, output in given.items():
            outputs = {k: tf.convert_to_tensor(v) for k, v in by_name(output.outputs).items()}
            signatures[name] = v1.saved_model.predict_signature_def(
                inputs.feeding(outputs), outputs
            )
        own = model.scaffolding.local_init_op
        usual = v1.local_variables_initializer(), v1.tables_initializer()
        builder = v1.saved_model.Builder(folder)
        builder.add_meta_graph_and_variables(
            session,
            [tf.saved_model.SERVING],
            signatures,
            assets_collection=model.graph.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
            main_op=tf.group(usual if own is None else own),
            saver=model.scaffolding.saver,
            clear_devices=True,
            strip_default_attrs=True,
        )
        builder.save()
