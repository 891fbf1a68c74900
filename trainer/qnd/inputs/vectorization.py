"""Makes a function of one record take many at once, where that provably changes no result.

Each operation is replaced by its batched form. If one has none, draws random numbers, or gives
values whose shape may differ between records, the function stays as it is.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from qnd.runtime import operations

_ELEMENTWISE = operations.ELEMENTWISE | {
    *("Abs", "Ceil", "Exp", "Floor", "FloorDiv", "FloorMod", "Log", "Log1p", "Pow", "Round"),
    *("Equal", "Greater", "GreaterEqual", "Less", "LessEqual", "NotEqual", "StringToNumber"),
}
# They take any number of records as their first input.
_PARSERS = {"ParseExampleV2", "DecodeRaw", "DecodeCSV"}
_RESHAPES = {"Reshape", "Squeeze", "ExpandDims"}


class NotVectorizableError(Exception):
    """The message completes "the input function ..."."""


def vectorize(record: Any, outputs: Sequence[Any]) -> Callable[[Any], list[Any]]:
    """From the traced graph between `record` and `outputs`, a function of a vector of records."""
    between = operations.ancestors(*(out.op for out in outputs), until=lambda op: op is record.op)
    ops = operations.in_order(between)
    varying = {record.ref()}
    for op in ops:
        if op.op_def.is_stateful or op.control_inputs:
            what = (
                "draws random numbers" if "Random" in op.type else f"has a {op.type} with effects"
            )
            raise NotVectorizableError(what)
        if any(tensor.ref() in varying for tensor in op.inputs):
            varying.update(tensor.ref() for tensor in op.outputs)
            _check_shapes(op, outputs)
    if not all(output.ref() in varying for output in outputs):
        raise NotVectorizableError("returns a value that does not come from the record")

    def apply(records: Any) -> list[Any]:
        values = {record.ref(): records}
        for op in ops:
            inputs = [values[tensor.ref()] for tensor in op.inputs]
            batched = [tensor.ref() in varying for tensor in op.inputs]
            results = _batched(op, inputs, batched) if any(batched) else _copy(op, inputs)
            for old, new in zip(op.outputs, results, strict=True):
                if any(batched):
                    new.set_shape(tf.TensorShape([None]).concatenate(old.shape))
                values[old.ref()] = new
        return [values[output.ref()] for output in outputs]

    try:
        tf.compat.v1.wrap_function(apply, [tf.TensorSpec([None], tf.string)])
    except (ValueError, TypeError, NotImplementedError) as error:
        raise NotVectorizableError("has an operation that takes no batches") from error
    return apply


def _check_shapes(op: Any, outputs: Sequence[Any]) -> None:
    for tensor in op.outputs:
        if tensor.shape.is_fully_defined():
            continue
        # Raw bytes are of one length if all that is done with them is to give them a fixed shape.
        users = [user.type for user in tensor.consumers()]
        is_returned = any(tensor is output for output in outputs)
        if op.type != "DecodeRaw" or is_returned or set(users) != {"Reshape"}:
            raise NotVectorizableError("gives values of varying length")


def _batched(op: Any, inputs: list[Any], batched: list[bool]) -> list[Any]:
    only_first = batched[0] and not any(batched[1:])
    if op.type in _PARSERS and only_first and op.inputs[0].shape.rank == 0:
        return _copy(op, inputs)
    if op.type in _RESHAPES and only_first:
        # With the count given, and not -1, a record of the wrong size is still an error.
        return [tf.reshape(inputs[0], [tf.shape(inputs[0])[0], *op.outputs[0].shape])]
    rank = op.outputs[0].shape.rank
    # A batched input of lower rank would be broadcast along the wrong axis.
    aligned = all(t.shape.rank == rank for t, b in zip(op.inputs, batched, strict=True) if b)
    if op.type in _ELEMENTWISE and aligned:
        return _copy(op, inputs)

    def one(own: list[Any]) -> list[Any]:
        values = iter(own)
        return _copy(op, [next(values) if b else t for t, b in zip(inputs, batched, strict=True)])

    varying = [tensor for tensor, b in zip(inputs, batched, strict=True) if b]
    return list(tf.vectorized_map(one, varying, fallback_to_while_loop=False))


def _copy(op: Any, inputs: list[Any]) -> list[Any]:
    if operations.calls_function(op):
        raise ValueError(f"{op.type} calls a function")
    return list(operations.copy(op, inputs).outputs)
