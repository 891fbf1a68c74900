"""Named values as messages of a bounded size, so that no task copies them all at once."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from qnd.distributed import messages

Values = Mapping[str, Any]

PIECE_BYTES = 16 << 20
# A guess, for the strings of a vocabulary.
_WORD_BYTES = 16
_Proto = type(tf.make_tensor_proto(0))


def send_values(tasks: messages.Adder, values: Values | None) -> Values:
    """One task gives the values, all others give None, and each gets them."""
    if values is None:
        return decoded(iter(lambda: messages.broadcast(tasks, None), []))
    if tasks.size > 1:
        for message in encoded(values):
            messages.broadcast(tasks, message)
        messages.broadcast(tasks, [])
    return values


def encoded(values: Values) -> Iterator[list[bytes]]:
    message: list[bytes] = []
    size = 0
    for label, piece in _pieces(values):
        message += json.dumps(label).encode(), tf.make_tensor_proto(piece).SerializeToString()
        if (size := size + len(message[-1])) >= PIECE_BYTES:
            yield message
            message, size = [], 0
    if message:
        yield message


def _pieces(values: Values) -> Iterator[tuple[dict[str, Any], Any]]:
    for name, value in values.items():
        shape = list(getattr(value, "shape", ()))
        size = math.prod(shape)
        count = PIECE_BYTES // (tf.as_dtype(value.dtype).size or _WORD_BYTES) if size > 1 else size
        if size <= count:
            yield {"name": name}, value
        else:
            flat = tf.reshape(value, [-1])
            for at in range(0, size, count):
                yield {"name": name, "shape": shape, "at": at}, flat[at : at + count]


def decoded(every: Iterable[Sequence[bytes]]) -> Values:
    values: dict[str, Any] = {}
    for message in every:
        for text, proto in zip(message[::2], message[1::2], strict=True):
            label, piece = json.loads(text), tf.make_ndarray(_Proto.FromString(proto))
            name, at = label["name"], label.get("at")
            if at is None:
                values[name] = piece[()]
                continue
            if at == 0:
                values[name] = np.empty(label["shape"], piece.dtype)
            values[name].reshape(-1)[at : at + len(piece)] = piece
    return values
