"""Between a request's JSON and a model's arrays."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

# Padding can make a small request huge.
MAX_VALUES = 64 * 1024 * 1024


class BadRequestError(Exception):
    pass


@dataclass(frozen=True, kw_only=True)
class Input:
    dtype: np.dtype[Any]
    # Of one example. None, as a size or as the whole, allows any.
    shape: tuple[int | None, ...] | None


def to_batch(instances: Sequence[Any], inputs: Mapping[str, Input]) -> dict[str, Any]:
    columns: dict[str, list[Any]] = {name: [] for name in inputs}
    for number, instance in enumerate(instances):
        if not isinstance(instance, Mapping) and len(inputs) == 1:
            instance = dict.fromkeys(inputs, instance)
        if not isinstance(instance, Mapping) or instance.keys() != inputs.keys():
            found = sorted(instance) if isinstance(instance, Mapping) else type(instance).__name__
            raise BadRequestError(f"instance {number} needs the keys {sorted(inputs)}, not {found}")
        for name, expected in inputs.items():
            columns[name].append(_to_array(instance[name], expected, f"instance {number}: {name}"))
    return {name: _pad(name, arrays) for name, arrays in columns.items()}


def _to_array(value: Any, expected: Input, where: str) -> Any:
    array = np.array(value, dtype=object)
    kind, words = _KINDS.get(expected.dtype.kind, _KINDS["f"])
    for item in array.flat:
        if isinstance(item, list):
            raise BadRequestError(f"{where} has rows of different lengths")
        if not isinstance(item, kind) or (isinstance(item, bool) and kind is not _KINDS["b"][0]):
            raise BadRequestError(f"{where} must hold {words}, not {item!r:.40}")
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


def _pad(name: str, arrays: list[Any]) -> Any:
    """As the training input does it: with zeros or empty strings, to the longest."""
    if len({array.ndim for array in arrays}) > 1:
        raise BadRequestError(f"{name} is nested to different depths in different instances")
    shape = [len(arrays), *map(max, zip(*(array.shape for array in arrays), strict=True))]
    if math.prod(shape) > MAX_VALUES:
        raise BadRequestError(f"{name} would be padded to {shape}: send fewer instances at once")
    batch: Any = np.full(shape, "" if arrays[0].dtype == object else 0, arrays[0].dtype)
    for row, array in enumerate(arrays):
        batch[(row, *map(slice, array.shape))] = array if array.ndim else array.item()
    return batch


def to_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return None if isinstance(value, float) and not math.isfinite(value) else value
