"""The types and shapes of a training batch, kept beside the checkpoints.

With them a model can be exported and served where its data and input function are not at hand.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from qnd.process.errors import UserError
from qnd.storage.records import RecordFile

_FILE = RecordFile("inputs.json", indent=1)


@dataclass
class _Named:
    name: str
    spec: Any


def write(folder: str, spec: Any) -> None:
    _FILE.write(folder, {"batch": _encode(spec)})


def read(checkpoint: str, positional_names: Sequence[str] = ()) -> Any:
    """Specs for any batch size, in the input's structure. Dense ones have names."""
    return read_named(checkpoint, positional_names)[0]


def read_named(checkpoint: str, positional_names: Sequence[str] = ()) -> tuple[Any, Any]:
    """The specs, and their names in the same structure."""
    folder = os.path.dirname(checkpoint)
    if (record := _FILE.read(folder)) is None:
        raise UserError(
            f"{_FILE.path(folder)} is missing, so the model's inputs are unknown: "
            "run the training command once more, or give a serving input function"
        )
    names = iter([*positional_names, "inputs", *(f"inputs_{n}" for n in range(1, 100))])
    named = _decode(record["batch"], None, names)
    specs = tf.nest.map_structure(lambda each: each.spec, named)
    return specs, tf.nest.map_structure(lambda each: each.name, named)


def _encode(spec: Any) -> Any:
    if isinstance(spec, Mapping):
        return {"dict": {key: _encode(value) for key, value in spec.items()}}
    if isinstance(spec, tuple | list):
        return {"tuple": [_encode(value) for value in spec]}
    if isinstance(spec, tf.RaggedTensorSpec) and spec.shape.rank:
        ragged = {"rank": spec.ragged_rank, "splits": spec.row_splits_dtype.name}
        return _encode(tf.TensorSpec(spec.shape, spec.dtype)) | {"ragged": ragged}
    if not isinstance(spec, tf.TensorSpec) or not spec.shape.rank:
        return {"other": type(spec).__name__}
    return {"dtype": spec.dtype.name, "shape": [None, *spec.shape.as_list()[1:]]}


def _decode(record: Any, key: str | None, names: Any) -> Any:
    if "dict" in record:
        return {name: _decode(value, name, names) for name, value in record["dict"].items()}
    if "tuple" in record:
        return tuple(_decode(value, None, names) for value in record["tuple"])
    if "other" in record:
        raise UserError(
            f"the training input holds a {record['other']} that is no dense batch: "
            "give a serving input function to export this model"
        )
    name, shape, dtype = key or next(names), record["shape"], record["dtype"]
    if ragged := record.get("ragged"):
        return _Named(name, tf.RaggedTensorSpec(shape, dtype, ragged["rank"], ragged["splits"]))
    return _Named(name, tf.TensorSpec(shape, dtype, name=name))
