"""Repeats a training step inside its graph, so that one call of the session takes many.

The model function cannot be called in a loop, where it could make no variables. So the loop's
body is a copy of the step's operations, which uses the same variables, tables and iterators.
"""

import math
import statistics
import time
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from qnd.runtime import operations

v1 = tf.compat.v1

_CANNOT_BE_COPIED = {*operations.TF1_ONLY, "Placeholder"}
# A larger constant is shared and not copied.
_MAX_COPIED_VALUES = 1024
_SHARED_POOL, _CALLING_THREAD = 0, -1
_TRIALS = 8
# Measured on a dense model: with larger tensors, a second thread in each operation begins to pay.
_SMALL_VALUES = 1 << 17
_GUESSED_SIZE = 128


class StepLoop:
    def __init__(
        self, ops: list[Any], step: Any, loss: Any, batch_size: Any, offset: Any, waited: Any
    ) -> None:
        self._count, self._until = v1.placeholder(tf.int32, []), v1.placeholder(tf.int64, [])
        self._until_offset = v1.placeholder(tf.int64, [])

        def goes_on(taken: Any, *others: Any) -> Any:
            last_step, last_loss, last_offset = others[-3:]
            has_room = (taken < self._count) & (last_step < self._until)
            # Only NaN differs from itself.
            return has_room & (last_offset < self._until_offset) & tf.equal(last_loss, last_loss)

        def body(taken: Any, examples: Any, seconds: Any, *_: Any) -> tuple[Any, ...]:
            size, more, *last = _replay(ops, [batch_size, waited, step, loss, offset])
            return taken + 1, examples + size, seconds + more, *last

        none = tf.constant(-1, tf.int64)
        start = (0, 0, tf.zeros([], tf.float64), none, tf.zeros([], loss.dtype), none)
        self._results = tf.while_loop(goes_on, body, start, parallel_iterations=1)
        # Handing operations to a pool of threads costs a small model more than it gains, and a
        # large one less. So both ways are timed: seconds a step, by RunOptions' name for the pool.
        self._trials: dict[int, list[float]] = {_SHARED_POOL: [], _CALLING_THREAD: []}

    def run(self, session: Any, steps: int, until: int, until_offset: int) -> Any:
        """Steps taken, their examples and wait for input, and the last step, loss and offset."""
        untried = [pool for pool, times in self._trials.items() if len(times) < _TRIALS]
        if untried:
            pool = min(untried, key=lambda each: len(self._trials[each]))
        else:
            pool = min(self._trials, key=lambda each: statistics.median(self._trials[each]))
        started = time.monotonic()
        feeds = {self._count: steps, self._until: until, self._until_offset: until_offset}
        results = session.run(self._results, feeds, v1.RunOptions(inter_op_thread_pool=pool))
        if untried:
            self._trials[pool].append((time.monotonic() - started) / max(results[0], 1))
        return results


def make_loop(
    step: Any, loss: Any, batch_size: Any, offset: Any, waited: Any, *, also_runs_alone: bool
) -> StepLoop | None:
    """None where a copy could not do just what the step does.

    `step` is the global step after the update. `also_runs_alone` says whether some steps will be
    taken by the original operations.
    """
    fetches = step, loss, batch_size, offset, waited
    found = operations.ancestors(*(each.op for each in fetches), until=_is_shared)
    for op in found:
        # A copy of a seeded operation would draw the original's numbers over again.
        is_seeded = "seed2" in op.node_def.attr and (op.get_attr("seed") or op.get_attr("seed2"))
        if op.type in _CANNOT_BE_COPIED or (is_seeded and also_runs_alone):
            return None
    # The input's stopwatch was made after what waits for it.
    timing = operations.ancestors(waited.op)
    ordered = sorted(
        operations.in_order(found),
        key=lambda op: (bool(op.inputs or op.control_inputs), op not in timing),
    )
    return StepLoop(ordered, *fetches)


def is_small(loss: Any, variables: Iterable[Any]) -> bool:
    """Whether the step's variables and the tensors of its forward pass all are."""

    def values(shape: Any) -> float:
        if shape.rank is None:
            return math.inf
        return math.prod(_GUESSED_SIZE if size is None else size for size in shape)

    ops = operations.ancestors(loss.op)
    tensors = [*variables, *(x for op in ops for x in op.outputs if x.dtype.is_floating)]
    is_opaque = any(map(operations.calls_function, ops))
    return not is_opaque and all(values(each.shape) <= _SMALL_VALUES for each in tensors)


def _is_shared(op: Any) -> bool:
    if op.inputs or op.control_inputs or len(op.outputs) != 1:
        return False
    (output,) = op.outputs
    is_large = op.type == "Const" and math.prod(output.shape) > _MAX_COPIED_VALUES
    return bool(is_large or output.dtype == tf.resource)


def _replay(ops: list[Any], wanted: list[Any]) -> list[Any]:
    copies: dict[Any, Any] = {}

    def copy_of(tensor: Any) -> Any:
        return copies[tensor.op].outputs[tensor.value_index] if tensor.op in copies else tensor

    for op in ops:
        after = [copies[earlier] for earlier in op.control_inputs if earlier in copies]
        with v1.device(op.device), tf.control_dependencies(after):
            copies[op] = operations.copy(op, map(copy_of, op.inputs))
        for old, new in zip(op.outputs, copies[op].outputs, strict=True):
            new.set_shape(old.shape)
    return [copy_of(tensor) for tensor in wanted]
