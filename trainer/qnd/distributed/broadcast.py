"""Sends one task's named values to all others in pieces, so that none copies them all at once."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from qnd.distributed.all_reduce import Communicator

Values = Mapping[str, Any]

PIECE_BYTES = 16 << 20
# A guess, for the strings of a vocabulary.
_WORD_BYTES = 16
_Proto = type(tf.make_tensor_proto(0))


def send_values(member: Communicator, values: Values | None) -> Values:
    """One member gives the values, all others give None, and each gets them."""
    if values is None:
        return _receive(member)
    if member.size > 1:
        message: list[bytes] = []
        size = 0
        for label, piece in _pieces(values):
            message += json.dumps(label).encode(), tf.make_tensor_proto(piece).SerializeToString()
            if (size := size + len(message[-1])) >= PIECE_BYTES:
                member.broadcast(message)
                message, size = [], 0
        if message:
            member.broadcast(message)
        member.broadcast([])
    return values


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


def _receive(member: Communicator) -> Values:
    values: dict[str, Any] = {}
    while message := member.broadcast(None):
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
