"""Between a request's JSON and a model's arrays."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from qnd_api.metrics import as_text

# NumPy walks no deeper.
_MAX_DIMENSIONS = 32

# What one instance feeds to each tensor of the signature. Joined on axis 0, they are a batch.
Feeds = dict[str, Any]


class BadRequestError(Exception):
    pass


@dataclass(frozen=True, kw_only=True)
class Input:
    dtype: np.dtype[Any]
    # Of one example. None, as a size or as the whole, allows any.
    shape: tuple[int | None, ...] | None
    # So many of the first dimensions are ragged.
    ragged_rank: int = 0


def joining_ragged(tensors: Mapping[str, Input]) -> dict[str, Input]:
    """A signature's inputs as a caller sends them: a ragged one whole, and not in its parts."""
    inputs = dict(tensors)
    for key, values in tensors.items():
        name, rank = key.removesuffix(".values"), 0
        while name != key and _row_lengths(name, rank) in inputs:
            del inputs[_row_lengths(name, rank)]
            rank += 1
        if rank:
            shape = (None,) * rank + (values.shape or ())
            del inputs[key]
            inputs[name] = Input(dtype=values.dtype, shape=shape, ragged_rank=rank)
    return inputs


def to_feeds(number: int, instance: Any, inputs: Mapping[str, Input]) -> Feeds:
    if not isinstance(instance, Mapping) and len(inputs) == 1:
        instance = dict.fromkeys(inputs, instance)
    if not isinstance(instance, Mapping) or instance.keys() != inputs.keys():
        found = sorted(instance) if isinstance(instance, Mapping) else type(instance).__name__
        raise BadRequestError(f"instance {number} needs the keys {sorted(inputs)}, not {found}")
    feeds: Feeds = {}
    for name, expected in inputs.items():
        where = f"instance {number}: {name}"
        if expected.ragged_rank:
            feeds |= _ragged_parts(name, instance[name], expected, where)
        else:
            feeds[name] = _to_array(instance[name], expected, where)[np.newaxis]
    return feeds


def _row_lengths(name: str, dimension: int) -> str:
    return f"{name}.row_lengths_{dimension}"


def _ragged_parts(name: str, value: Any, expected: Input, where: str) -> Feeds:
    assert expected.shape is not None
    parts: Feeds = {}
    rows = [value]
    for dimension in range(expected.ragged_rank):
        if not all(isinstance(row, list | tuple) or getattr(row, "ndim", 0) for row in rows):
            raise BadRequestError(f"{where} must be lists of the shape {list(expected.shape)}")
        parts[_row_lengths(name, dimension)] = np.array([len(row) for row in rows], np.int64)
        rows = [item for row in rows for item in row]
    inner = expected.shape[expected.ragged_rank :]
    if rows:
        flat = Input(dtype=expected.dtype, shape=(None, *inner))
        values = _to_array(rows, flat, f"{where}, with its rows joined,")
    else:
        values = np.empty([0, *(size or 0 for size in inner)], expected.dtype)
    return parts | {f"{name}.values": values}


def _to_array(value: Any, expected: Input, where: str) -> Any:
    array = np.array(value, dtype=object)
    if array.ndim > _MAX_DIMENSIONS:
        raise BadRequestError(f"{where} is nested more than {_MAX_DIMENSIONS} deep")
    kind, words = _KINDS.get(expected.dtype.kind, _KINDS["f"])
    for item in array.flat:
        if isinstance(item, list):
            raise BadRequestError(f"{where} has rows of different lengths")
        if not isinstance(item, kind) or (isinstance(item, bool) and kind is not _KINDS["b"][0]):
            raise BadRequestError(f"{where} must hold {words}, not {reprlib.repr(item):.40}")
        if isinstance(item, str) and as_text(item) != item:
            raise BadRequestError(f"{where} holds half of a surrogate pair, which is not text")
    shape = expected.shape
    if shape is not None and not (
        len(shape) == array.ndim
        and all(want in (None, size) for want, size in zip(shape, array.shape, strict=True))
    ):
        raise BadRequestError(f"{where} must have the shape {list(shape)}, not {list(array.shape)}")
    try:
        with np.errstate(over="raise"):
            return array.astype(expected.dtype)
    except (OverflowError, FloatingPointError):
        raise BadRequestError(
            f"{where} holds a number that does not fit {expected.dtype}"
        ) from None


_WHOLE = ((int, np.integer), "whole numbers")
_KINDS: dict[str, tuple[Any, str]] = {
    "f": ((int, float, np.number), "numbers"),
    "i": _WHOLE,
    "u": _WHOLE,
    "b": ((bool, np.bool_), "true or false"),
    "O": ((str, bytes), "text"),
}
