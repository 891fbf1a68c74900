"""A traced function that replicas can run together, each on a share of its rows."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_functions
from qnd.distributed.all_reduce import Communicator
from qnd.distributed.group import RegroupedError
from qnd.keras_model.step import graph, noise, self_check
from qnd.keras_model.step.emitter import Emitter
from qnd.keras_model.step.graph import Value
from qnd.keras_model.step.layouts import NotSplittableError
from qnd.keras_model.step.partition import Batch, Partition, Reach
from qnd.keras_model.step.shards import LocalShares, Share
from qnd.keras_model.step.undo import Undo
from qnd.process import logs
from qnd.runtime import memory

# The function traced anew for so many of the same rows, and its inputs.
Retrace = Callable[[int], tuple["SplitFunction", Sequence[Any]]]
# In place of a reach, among the replicas.
WHOLE = -1
# The self-check holds the whole step's tensors, and the machine may have other tasks.
_SHARE_OF_MEMORY = 0.25
_MAX_NAMED = 5


class SplitFunction:
    """Its `inputs` are flat: the function's arguments, and then its captures."""

    def __init__(self, function: Any) -> None:
        self.function, self.graph = function, graph.load(function)
        self.batch: Batch | None = None
        self.partition: Partition | None = None
        self.counters: Any = None
        # Whether to try XLA between the exchanges, and whether the whole step has been seen to fit.
        self.may_compile = self.fits_whole = False
        self.undo: Undo | None = None
        # By the place that it is built for. One for None serves any.
        self._built: dict[tuple[int, int] | None, Any] = {}
        self._partitions: dict[Reach, Partition] = {}
        if streams := noise.count_streams(self.graph):
            with tf.init_scope():
                self.counters = tf.Variable(tf.zeros([streams], tf.int64), trainable=False)

    @functools.cached_property
    def digest(self) -> int:
        return int.from_bytes(self.graph.digest[:7])

    def find_batch(self, inputs: Sequence[Any], *, is_split: bool = False) -> None:
        """The batch is the arguments whose first dimension is the commonest."""
        specs = tf.nest.flatten(self.function.structured_input_signature)
        is_dense = [
            isinstance(spec, tf.TensorSpec)
            for spec in specs
            if isinstance(spec, tf.TypeSpec)
            for _ in tf.nest.flatten(spec, expand_composites=True)
        ]
        given = [each for each in self.graph.inputs[: len(is_dense)] if each.dtype != tf.resource]
        dense = [each for each in given if is_dense[each.index] and each.shape.rank]
        dense.sort(key=lambda each: -each.shape.rank)
        counts = Counter(inputs[each.index].shape[0] for each in dense)
        rows = max(counts, key=counts.__getitem__, default=0)
        batch = [each for each in dense if inputs[each.index].shape[0] == rows]
        # With one whose rows are static, the first, they are so for all.
        batch.sort(key=lambda each: each.shape[0] is None)
        others = [each for each in given if each.shape.rank != 0]
        self.batch = Batch(inputs=batch, is_split=is_split, others=others) if batch else None

    def rows_of(self, inputs: Sequence[Any]) -> int:
        """0 if these do not make a batch as the first did."""
        sizes = {inputs[each.index].shape[0] for each in self.batch.inputs} if self.batch else {0}
        return int(sizes.pop()) if len(sizes) == 1 else 0

    def partition_for(self, reach: Reach) -> Partition:
        """Raises a NotSplittableError if that would split nothing."""
        assert self.batch
        if not (made := self._partitions.get(reach)) or made.batch != self.batch:
            made = self._partitions[reach] = Partition(self.graph, self.batch, reach)
        return made

    def check(self, inputs: Sequence[Any], retrace: Retrace | None, what: str) -> int:
        """By the self-check, on whole `inputs`: the reach that is right. Says what stays whole."""
        try:
            reach = self._checked(inputs, retrace)
            self.adopt(reach)
        except self_check.MismatchError as error:
            logs.warn(
                f"{what} runs whole in every task, since it {error}. Please report this to qnd"
            )
            return WHOLE
        except NotSplittableError as error:
            logs.say_once(f"{what} runs whole in every task, since it {error}")
            return WHOLE
        assert self.partition
        if self.may_compile and not self.partition.compiles:
            logs.say_once(f"{what} is split without XLA, which cannot compile its parts")
        for scope, kind in list(self.partition.unsplit_scopes().items())[:_MAX_NAMED]:
            logs.say_once(
                f"{scope} runs on the whole batch in every task: its {kind} needs all rows"
            )
        return int(reach)

    def _checked(self, inputs: Sequence[Any], retrace: Retrace | None) -> Reach:
        if not self.batch:
            raise NotSplittableError("takes no dense tensor with a row for each example")
        rows = all_rows = self.rows_of(inputs)
        needed = self_check.bytes_needed(self.partition_for, rows) if retrace else 0
        if needed and needed > (room := memory.available_bytes() * _SHARE_OF_MEMORY):
            rows = max(2, int(rows * room / needed))
        while True:
            try:
                tried, given = (self, inputs) if rows == all_rows or not retrace else retrace(rows)
                tried.find_batch(given, is_split=self.batch.is_split)
                made = self_check.checked_partition(
                    tried.partition_for, given, tried.counters, may_compile=self.may_compile
                )
            except tf.errors.ResourceExhaustedError:
                if rows <= 2 or not retrace:
                    raise NotSplittableError("is too large to be checked on one device") from None
                rows = max(2, rows // 2)
            except ValueError:
                raise NotSplittableError(
                    f"cannot be checked on {rows} rows, and more do not fit in memory"
                ) from None
            else:
                self.fits_whole = rows == all_rows
                return made.reach

    def adopt(self, reach: int) -> None:
        """What the replica that has checked it has found."""
        is_whole = reach == WHOLE or not self.batch
        before = self.partition
        self.partition = None if is_whole else self.partition_for(Reach(reach))
        if self.partition is not before:
            self.undo, self._built = None, {}

    def plan(self) -> dict[str, Any]:
        """The present partition, as JSON from which another replica makes the same."""
        if not (made := self.partition):
            return {"reach": WHOLE}
        batch = made.batch
        inputs, others = ([x.index for x in each] for each in (batch.inputs, batch.others))
        return {"reach": made.reach, "is_split": batch.is_split, "inputs": inputs, "others": others}

    def follow(self, plan: Mapping[str, Any]) -> None:
        if plan["reach"] != WHOLE:
            inputs, others = ([self.graph.inputs[x] for x in plan[n]] for n in ("inputs", "others"))
            self.batch = dataclasses.replace(
                self.batch or Batch(inputs=()),
                inputs=inputs,
                others=others,
                is_split=plan["is_split"],
            )
        self.adopt(plan["reach"])

    def emit_whole(self, inputs: Sequence[Any]) -> list[Any]:
        """These two are for a graph that is being traced, and give its flat outputs."""
        given = dict(zip(self.graph.inputs, inputs, strict=True))
        return Emitter(LocalShares([]), self.counters).whole(self.graph, given)

    def emit_split(
        self, inputs: Sequence[Any], shards: LocalShares, *, may_fail: bool = False
    ) -> list[Any]:
        """If its sums `may_fail`, it keeps what `undo` needs."""
        assert self.partition
        if may_fail and not self.undo:
            self.undo = Undo(self.partition.steps.waves, self.counters)
        return self.partition.emit(inputs, shards, self.counters, self.undo if may_fail else None)

    def call_whole(self, inputs: Sequence[Any]) -> Any:
        """These two run it, on whole inputs, and give what the function itself would."""
        return tf_functions.pack_outputs(self.function, tf_functions.call_flat(self._whole, inputs))

    def call_split(self, inputs: Sequence[Any], member: Communicator) -> Any:
        """All members must make the same calls. One that raises a `RegroupedError` is undone."""
        assert self.batch
        given = list(inputs)
        if self.batch.is_split:
            share = self.even_share(inputs, *member.place)
            for each in self.batch.inputs:
                given[each.index] = share.take(given[each.index], 0, 1, may_broadcast=False)
        return self.call_on_share(given, self.rows_of(inputs), member)

    def call_on_share(self, inputs: Sequence[Any], rows: int, member: Communicator) -> Any:
        """The same. Of a batch that `is_split`, it takes only this member's part of the `rows`."""
        share = Share.even(rows, *member.place)
        place = map(_as_tensor, (share.first, share.count, rows))
        try:
            with member.calling():
                flat = tf_functions.call_flat(self.build(member), [*inputs, *place])
        except RegroupedError:
            if self.undo:
                self.undo.restore(inputs)
            raise
        return tf_functions.pack_outputs(self.function, flat)

    def rehearse(self, member: Communicator) -> None:
        """Have TensorFlow optimise the split graph now, by a call that fails and is undone."""
        made, (rank, size) = self.partition, member.place
        if not made or made.guessed or not made.steps.exchanged():  # It might not fail.
            return
        batch, captured = made.batch, self.function.captured_inputs
        rows = batch.inputs[0].shape[0] or size

        def blank(value: Value) -> Any:
            shape = [1 if each is None else each for each in value.shape]
            if value in batch.inputs:
                shape[0] = Share.even(rows, rank, size).count if batch.is_split else rows
            return tf.zeros(shape, value.dtype)

        given = self.graph.inputs[: len(self.graph.inputs) - len(captured)]
        with suppress(RegroupedError, tf.errors.OpError, ValueError), member.rehearsing():
            self.call_on_share([*map(blank, given), *captured], rows, member)
        if self.undo:
            self.undo.restore([*given, *captured])

    def build(self, member: Communicator) -> Any:
        batch, key = self.batch, None if member.is_elastic else member.place
        if key in self._built or not batch:
            return self._built.get(key)
        known = batch.inputs[0].shape[0]
        fixed = Share.even(known, *key) if known and key else None

        def on_share(given: Sequence[Any]) -> list[Any]:
            *inputs, first, count, rows = given
            for each in batch.inputs if batch.is_split else ():
                inputs[each.index] = [inputs[each.index]]
            shards = LocalShares.of(member, fixed or Share(first, count, known or rows))
            return self.emit_split(inputs, shards, may_fail=True)

        values = [*self.graph.inputs, *(Value(tf.int32, tf.TensorShape([])) for _ in range(3))]
        count = fixed and fixed.count
        shapes = {each: [count, *each.shape[1:]] for each in batch.inputs if batch.is_split}
        self._built[key] = self.traced(on_share, values, shapes)
        return self._built[key]

    @functools.cached_property
    def _whole(self) -> Any:
        return self.traced(self.emit_whole)

    def even_share(self, inputs: Sequence[Any], rank: int, size: int) -> Share:
        assert self.batch
        first = inputs[self.batch.inputs[0].index]
        return Share.even(first.shape[0] or tf.shape(first)[0], rank, size)

    def traced(
        self,
        build: Callable[[Sequence[Any]], Any],
        values: Sequence[Value] | None = None,
        shapes: Mapping[Value, Any] = {},
    ) -> Any:
        """A concrete function of these values, or else of the graph's inputs.

        `shapes` replace the values' own.
        """
        values = self.graph.inputs if values is None else values

        def function(*inputs: Any) -> Any:
            for value, tensor in zip(values, inputs, strict=True):
                if value.dtype in (tf.resource, tf.variant):
                    tf_functions.copy_handle_data(value.tensor, tensor)
            return build(inputs)

        def shape_of(value: Value) -> Any:
            return value.shape if value.node or value.tensor is None else value.tensor.shape

        specs = [tf.TensorSpec(shapes.get(each, shape_of(each)), each.dtype) for each in values]
        with tf_functions.with_one_traceback():
            return tf.function(function, autograph=False).get_concrete_function(*specs)


@functools.lru_cache(64)
def _as_tensor(number: int) -> Any:
    with tf.device("CPU:0"):
        return tf.constant(number)
