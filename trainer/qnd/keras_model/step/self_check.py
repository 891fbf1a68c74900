"""Runs a step on real rows both split and whole, in one process and with no effect, and compares.

It compares all that the replicas would exchange: gradients, statistics and gathered rows. Whatever
a step writes is computed from those alone, by the same operations in both.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from qnd.adapter import tf_functions
from qnd.keras_model.step import cost, partition
from qnd.keras_model.step.emitter import Emitter
from qnd.keras_model.step.graph import Value
from qnd.keras_model.step.layouts import NotSplittableError
from qnd.keras_model.step.partition import ROWS, Partition, Reach
from qnd.keras_model.step.shards import LocalShares, Share

# Of a tensor's norm. A wrong split is off by tens of percent, and rounding in a deep model by one.
_TOLERANCE, _HALF_TOLERANCE = 0.02, 0.1
# Of the median of all norms. A gradient that should be zero holds nothing but rounding errors.
_FLOOR = 1e-3
_ATTEMPTS = (Reach.LOOPS | Reach.GUESSES, Reach.LOOPS, Reach.GUESSES, Reach(0))


class MismatchError(NotSplittableError):
    """A rule is wrong, which is a fault of qnd's."""


def checked_partition(
    partition_for: Callable[[Reach], Partition],
    inputs: Sequence[Any],
    counters: Any,
    *,
    may_compile: bool,
) -> Partition:
    """The one that reaches furthest and gives the whole's results on these whole `inputs`."""
    failures: dict[Reach, NotSplittableError] = {}
    tried: list[Any] = []
    ways = (Reach.XLA, Reach(0)) if may_compile else (Reach(0),)
    for reach in (each | way for each in _ATTEMPTS for way in ways):
        try:
            made = partition_for(reach)
            if (key := ({*made.plan.placements}, made.compiles)) not in tried:
                tried.append(key)
                check(made, inputs, counters)
                return made
        except NotSplittableError as error:
            failures[reach] = error
        except tf.errors.ResourceExhaustedError:
            raise
        except Exception as error:  # What nobody foresaw must end slow and right.
            failures[reach] = MismatchError(f"fails when it is split ({gist(error)})")
    causes = [error for reach, error in failures.items() if Reach.XLA not in reach]
    raise next((each for each in causes if isinstance(each, MismatchError)), causes[0])


def bytes_needed(partition_for: Callable[[Reach], Partition], rows: int) -> float:
    for reach in _ATTEMPTS:
        with suppress(Exception):  # The check itself tells of that.
            return cost.bytes_held(partition_for(reach).plan, rows)
    return 0


def check(made: Partition, inputs: Sequence[Any], counters: Any) -> None:
    loops = (run.node for run in made.steps.all_runs() if run.bodies)
    results = [x for node in loops for x in node.outputs if x.dtype.is_floating]
    compared = [*made.steps.exchanged(), *(x for x in results if not made.plan.facts[x].layout)]
    compared = list(dict.fromkeys(compared))
    given = dict(zip(made.graph.inputs, inputs, strict=True))
    rows = given[made.batch.inputs[0]].shape[0]

    def captured() -> dict[Value, Any]:
        # As constants, their values would tell the new graph more than the traced one knew.
        return {
            value: x
            if x.dtype == tf.resource
            else tf.compat.v1.placeholder_with_default(x, value.shape)
            for value, x in given.items()
        }

    def split() -> list[Any]:
        tensors, _ = made.guess(captured(), rows)
        cut = max(1, rows // 3)
        shares = [Share(a, b - a, rows) for a, b in ((0, cut), (cut, rows))]
        for value in made.batch.inputs if made.batch.is_split else ():
            tensors[value] = [
                x.take(tensors[value], ROWS.axis, 1, may_broadcast=False) for x in shares
            ]
        steps, found = made.schedule(compared, with_effects=False), made.tensors(tensors)
        Emitter(LocalShares(shares), counters, with_effects=False).emit(
            made.plan, steps.waves, found, compiles=made.compiles
        )
        return [found[each, None] for each in compared]

    def whole() -> list[Any]:
        return Emitter(LocalShares([]), counters, with_effects=False).whole(
            made.graph, captured(), compared
        )

    if made.guessed and not _run(lambda: made.guess(captured(), rows)[1]):
        raise NotSplittableError("computes on tensors that do not have a row for each example")
    _compare(compared, _run(whole), _run(split))


def _run(function: Any) -> Any:
    with tf_functions.with_one_traceback():
        traced = tf.function(function, autograph=False).get_concrete_function()
    with tf_functions.unoptimised():
        return tf_functions.call_flat(traced, [])


def _compare(values: Sequence[Value], wholes: Sequence[Any], splits: Sequence[Any]) -> None:
    is_half = any(each.dtype.is_floating and each.dtype.size < 4 for each in values)
    tolerance = _HALF_TOLERANCE if is_half else _TOLERANCE
    pairs = [[np.asarray(x, np.float32) for x in pair] for pair in zip(wholes, splits, strict=True)]
    norms = [_norm(whole[np.isfinite(whole)]) for whole, _ in pairs]
    floor = _FLOOR * float(np.median(norms)) if norms else 0.0
    for value, (whole, split), norm in zip(values, pairs, norms, strict=True):
        where = partition.scope_of(value.node) if value.node else "an input"
        if whole.shape != split.shape:
            raise MismatchError(
                f"gives the shape {split.shape} for {whole.shape} in {where} when it is split"
            )
        # Near an overflow, rounding decides. Loss scaling then skips the step.
        finite = np.isfinite(whole) & (np.isfinite(split) | (not is_half))
        if not (error := _norm(whole[finite] - split[finite])) <= tolerance * norm + floor:
            off = error / max(norm, error / 100)
            raise MismatchError(f"gives numbers that are {off:.0%} off in {where} when it is split")


def _norm(numbers: Any) -> float:
    return float(np.sqrt(np.square(numbers, dtype=np.float64).sum()))


def gist(error: Exception) -> str:
    text = error.message if isinstance(error, tf.errors.OpError) else str(error)
    return f"{type(error).__name__}: {' '.join(text.split())[-200:]}"
