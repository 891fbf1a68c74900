"""A copy of the model on one device, which takes many steps in one call with the other copies."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from qnd.distributed.all_reduce import Communicator
from qnd.engines.keras.readers import Element
from qnd.engines.keras.stepping import Stepper, inputs_of, joined_spec
from qnd.inputs.iterators import batch_size_of
from qnd.keras_model.step import batches
from qnd.keras_model.step.function import SplitFunction
from qnd.keras_model.step.shards import LocalShares, Share
from qnd.runtime import step_timing

# In place of the offset of a replica that has nothing left to read.
ENDED = -1


class ReplicaResult(NamedTuple):
    taken: Any
    # Of all replicas, in all those steps.
    rows: Any
    logs: Any
    offset: Any
    # Whether this replica has more to read, and whether any has: at all, and before the stop.
    has_rows: Any
    has_more: Any
    is_behind: Any
    seconds_for_input: Any
    # Whether the last batches that the replicas have read are still to be pooled and stepped on.
    is_pending: Any
    element: Any


class ReadToken(NamedTuple):
    """The queues that pass a token among a task's replicas, so that they read in one order."""

    own: Any
    following: Any


class Replica:
    """Where the replicas' batches are the shares of one, each keeps its own and steps in a loop.

    Any others are pooled first, outside the graph: text, ragged or sparse tensors, rows of unlike
    lengths, and the batches that are left when some replica has run out.

    One that `survives` changes of the group can be fed a step's batches, in place of reading one.
    """

    def __init__(
        self,
        stepper: Stepper,
        member: Communicator,
        split: SplitFunction | None,
        *,
        reads_last: bool,
        survives: bool,
    ) -> None:
        """One that is alone has no `split`."""
        self.member, self.stepper, self._split = member, stepper, split
        self._reads_last, self._survives = reads_last, survives
        self._keeps_own = bool(split and split.partition and split.partition.batch.is_split)
        # A call that fails gives nothing back. So these have its steps, and each replica's offset
        # after its last read and after its last step.
        with tf.device("CPU:0"):
            self._steps = tf.Variable(0, False, dtype=tf.int64)
            self._read_to, self._stepped_to = (
                tf.Variable(tf.zeros([0], tf.int64), False, shape=[None]) for _ in range(2)
            )
            self._nothing = _handle(tf.experimental.Optional.empty(()))
            self._last_read = tf.Variable(self._nothing, False) if survives else None

    def note_step(self) -> None:
        """In a graph or outside it: all that the replicas have read has been stepped on."""
        self._steps.assign_add(1, read_value=False)
        self._stepped_to.assign(self._read_to, read_value=False)

    def progress(self) -> tuple[int, list[int]]:
        """Its steps so far, and each replica's offset after the last, which is `ENDED` if none."""
        return int(self._steps.numpy()), self._stepped_to.numpy().tolist()

    def last_read(self) -> Element | None:
        assert self._last_read is not None
        optional = _from_handle(self._optional, self._last_read.read_value())
        return Element(*optional.get_value()) if optional.has_value() else None

    def read_to(self) -> list[int]:
        """Each replica's offset after its last read."""
        return list(self._read_to.numpy().tolist())

    def inputs(self, iterator: Any, elements: Sequence[Element | None]) -> list[Any]:
        """A call's last arguments. With any `elements`, it steps on those and reads nothing."""
        rows = [int(batch_size_of(each.batch)) if each else 0 for each in elements]
        pairs = zip(elements, rows, strict=True)
        reads = [[max(count, 1), each.offset] if each else [0, ENDED] for each, count in pairs]
        parts, handle = [each.batch for each in elements if each], self._nothing
        first = next(iter(elements), None)
        if first and self._keeps_own and all(rows) and batches.can_join(parts):
            joined = first.offsets, batches.joined(parts)
            handle = _handle(tf.experimental.Optional.from_value(joined))
        return [_handle(iterator), handle, tf.constant(reads, tf.int64, [len(reads), 2])]

    def undo(self) -> None:
        """After a call has lost a peer."""
        if self._split and self._split.undo:
            captured = self._split.function.captured_inputs
            self._split.undo.restore([*self._split.graph.inputs[: -len(captured)], *captured])

    def step_on_whole(self, batch: Any, *, may_split: bool = True) -> Any:
        """All replicas must be given the same batch."""
        split = self._split
        assert split
        inputs = inputs_of(split, batch)
        if may_split and split.partition and split.rows_of(inputs) >= self.member.place[1]:
            return split.call_split(inputs, self.member)
        return split.call_whole(inputs)

    def trace(self, spec: Any, turn: ReadToken | None) -> Callable[..., Any]:
        """A function of the most steps to take, the offset to stop at, whether to reset the
        metrics, the place of its readers, and the `inputs` for an iterator over this `spec`.
        """
        is_joined = self._survives and self._keeps_own and self.member.is_elastic
        self._optional = tf.OptionalSpec(
            (spec[0], joined_spec(spec[1], None)) if is_joined else spec
        )

        def take_steps(
            count: Any, until_offset: Any, resets: Any, given: Any, handle: Any, *fed: Any
        ) -> ReplicaResult:
            place = tf.unstack(given) if self.member.is_elastic else self.member.place
            iterator = _from_handle(tf.data.IteratorSpec(spec), handle)

            def step(now: ReplicaResult) -> tuple[ReplicaResult]:
                element, waited, reads = self._next(iterator, turn, *fed)
                return (self._step(now, element, waited, reads, until_offset, place),)

            tf.cond(resets, self.stepper.model.reset_metrics, lambda: None)
            zero, yes = tf.constant(0, tf.int64), tf.constant(True)
            nothing = _from_handle(self._optional, _handle(tf.experimental.Optional.empty(())))
            no_time = tf.zeros([], tf.float64)
            first = ReplicaResult(
                zero, zero, tf.zeros([0]), zero, yes, yes, yes, no_time, ~yes, nothing
            )
            shapes = ReplicaResult(*[tf.TensorShape([])] * len(first))._replace(
                logs=tf.TensorShape([None]), element=self._optional
            )
            (outcome,) = tf.while_loop(
                lambda now: (now.taken < count) & now.has_more & now.is_behind & ~now.is_pending,
                step,
                (first,),
                shape_invariants=(shapes,),
                parallel_iterations=1,
            )
            return ReplicaResult(*outcome)

        self._turn = turn  # A function does not keep it alive.
        signature = [*[tf.TensorSpec([], tf.int64)] * 2, tf.TensorSpec([], tf.bool)]
        signature += [tf.TensorSpec([2], tf.int32), tf.TensorSpec([], tf.resource)]
        signature += [tf.TensorSpec([], tf.variant), tf.TensorSpec([None, 2], tf.int64)]
        with self.stepper.tracing(), tf.device(self.member.device):
            function = tf.function(take_steps, signature, autograph=False)
            traced: Callable[..., Any] = function.get_concrete_function()
        return traced

    def _next(self, iterator: Any, turn: ReadToken | None, fed: Any, reads: Any) -> Any:
        """The step's element, the seconds that it has taken, and the rows and offset by reader."""

        def read() -> tuple[Any, Any, Any]:
            element, seconds = self._read(iterator, turn)

            def measure() -> Any:
                offsets, batch = element.get_value()
                rows = tf.maximum(tf.cast(batch_size_of(batch), tf.int64), 1)
                return tf.stack([rows, tf.reduce_max(offsets)])

            own = tf.cond(element.has_value(), measure, lambda: tf.constant([0, ENDED], tf.int64))
            return _handle(element), seconds, own[None]

        if self._last_read is None:
            handle, seconds, reads = read()
        else:
            given = fed, tf.zeros([], tf.float64), reads
            handle, seconds, reads = tf.cond(tf.size(reads) > 0, lambda: given, read)
            # The step's first sum may fail, and so must wait for this.
            with tf.control_dependencies([self._last_read.assign(handle, read_value=False)]):
                reads = tf.identity(reads)
        return _from_handle(self._optional, handle), seconds, reads

    @staticmethod
    def _read(iterator: Any, turn: ReadToken | None) -> tuple[Any, Any]:
        with tf.device("CPU:0"):
            with tf.control_dependencies([turn.own.dequeue()] if turn else []):
                element, seconds = step_timing.timed(iterator.get_next_as_optional)
            if turn:
                turn.following.enqueue(element.has_value())
        return element, seconds

    def _step(
        self,
        before: ReplicaResult,
        element: Any,
        waited: Any,
        reads: Any,
        until_offset: Any,
        place: Any,
    ) -> ReplicaResult:
        member, widths = self.member, tf.constant(-1, tf.int64)
        counts, offsets = tf.unstack(reads, axis=1)
        rows, offset = tf.reduce_sum(counts), tf.maximum(offsets[0], before.offset)
        behind, is_regular = (counts > 0) & (offsets < until_offset), tf.constant(True)
        if member.is_shared:
            if self._keeps_own:
                unfit = widths
                widths = tf.cond(
                    element.has_value(),
                    lambda: _widths(element.get_value()[1], rows),
                    lambda: unfit,
                )
            behind = tf.cast(behind & self._reads_last, tf.int64)
            own = tf.stack([counts, behind, tf.zeros_like(counts) + widths, offsets], axis=1)
            counts, behind, all_widths, offsets = tf.unstack(member.table(own, *place), axis=1)
            self._read_to.assign(offsets, read_value=False)
            behind = behind > 0
            is_regular = tf.reduce_all((all_widths == widths) & (all_widths >= 0))
        total = tf.reduce_sum(counts)
        has_step = self._keeps_own or not self._split
        steps = (total > 0) & is_regular & has_step

        def step() -> Any:
            batch = element.get_value()[1]
            if not self._split:
                return self.stepper.step(batch, may_compile=True)
            logs = self._step_on_share(
                self._split, batch, tf.cast(rows, tf.int32), tf.cast(counts, tf.int32), place
            )
            with tf.control_dependencies([member.after_sums()]):
                self.note_step()
            return logs

        return ReplicaResult(
            taken=before.taken + tf.cast(steps, tf.int64),
            rows=before.rows + total,
            logs=tf.cond(steps, step, lambda: before.logs) if has_step else before.logs,
            offset=offset,
            has_rows=rows > 0,
            has_more=total > 0,
            is_behind=tf.reduce_any(behind),
            seconds_for_input=before.seconds_for_input + waited,
            is_pending=(total > 0) & ~steps,
            element=element,
        )

    def _step_on_share(
        self, split: SplitFunction, batch: Any, rows: Any, counts: Any, place: Any
    ) -> Any:
        (first, size), tensors = place, [x for x in tf.nest.flatten(batch) if x is not None]
        if split.graph.inputs[0].shape[0] is not None:  # Then the sizes fold into constants.
            counts = tf.constant([tensors[0].shape[0]] * size)
            rows = counts[first]
        share = Share(tf.reduce_sum(counts[:first]), rows, tf.reduce_sum(counts))
        inputs = [*([each] for each in tensors), *split.function.captured_inputs]
        (logs,) = split.emit_split(inputs, LocalShares.of(self.member, share), may_fail=True)
        return logs


def _handle(composite: Any) -> Any:
    """The one tensor behind an iterator or an optional."""
    (handle,) = tf.nest.flatten(composite, expand_composites=True)
    return handle


def _from_handle(spec: Any, handle: Any) -> Any:
    return tf.nest.pack_sequence_as(spec, [handle], expand_composites=True)


def _widths(batch: Any, rows: Any) -> Any:
    """A digest of the dimensions after the first, or -1 if the tensors differ in that one."""
    shapes = [tf.shape(each, tf.int64) for each in tf.nest.flatten(batch) if each is not None]
    digest = tf.bitcast(
        tf.fingerprint(tf.concat([[rows * 0], *(x[1:] for x in shapes)], 0)[None]), tf.int64
    )
    has_rows = tf.reduce_all([each[0] == rows for each in shapes])
    return tf.where(has_rows, tf.bitwise.bitwise_and(digest[0], (1 << 62) - 1), -1)
