"""The iterators that a restart can bring back by reading on, since that shows in nothing else."""

import ast
import itertools
import operator
from typing import Any

from qnd.adapter import tf_datasets
from qnd.fit.resume import shuffles

_OVER_SEQUENCES = type(iter([0])), type(iter((0,))), type(iter(range(0)))


def place_of(thing: Any) -> float | None:
    """A number that each element raises by 1. None unless it is such an iterator."""
    if isinstance(thing, _OVER_SEQUENCES):
        return -operator.length_hint(thing)
    if isinstance(thing, itertools.count):
        try:
            value, *step = ast.literal_eval(f"[{repr(thing).removeprefix('count(')[:-1]}]")
            return float(value / step[0] if step else value)
        except (ValueError, TypeError, ZeroDivisionError):
            return None
    if (dataset := tf_datasets.read_eagerly_by(thing)) is None:
        return None
    if shuffles.started_once(dataset) is None or tf_datasets.has_other_state(dataset):
        return None
    return tf_datasets.reads_of(thing)


def read_on(iterator: Any, place: float) -> None:
    if (now := place_of(iterator)) is not None:
        for _ in range(round(place - now)):
            next(iterator, None)
