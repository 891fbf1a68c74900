"""A call that an eager `GradientTape` records, split in its forward and its backward pass.

Both are traced as one graph, whose late inputs are the gradients of the outputs. It is built as two
functions: the second takes over each task's share of what the first has computed.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_functions, tf_tapes
from qnd.distributed.group import RegroupedError
from qnd.fit import checksums
from qnd.fit.calls.shared import SharedFunction
from qnd.fit.worker_group import WorkerGroup
from qnd.keras_model.step import schedule
from qnd.keras_model.step.emitter import Emitter
from qnd.keras_model.step.function import SplitFunction
from qnd.keras_model.step.graph import Value
from qnd.keras_model.step.layouts import NotSplittableError
from qnd.keras_model.step.shards import LocalShares
from qnd.keras_model.step.undo import Undo

Meet = Callable[[SharedFunction, Any], bool]


class _Passes(SplitFunction):
    """Its inputs are the call's, and then the gradient of each output that has one."""

    def __init__(self, forward: SplitFunction, recorded: Sequence[int]) -> None:
        self._forward, self._count = forward, len(forward.graph.inputs)
        self.floats = [at for at, x in enumerate(forward.graph.outputs) if x.dtype.is_floating]
        values = [*forward.graph.inputs, *(forward.graph.outputs[at] for at in self.floats)]

        def both(given: Sequence[Any]) -> Any:
            inputs = given[: self._count]
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(sources := [inputs[at] for at in recorded])
                outputs = tf_functions.call_in_graph(forward.function, inputs)
            targets = [outputs[at] for at in self.floats]
            pairs = zip(given[self._count :], targets, strict=True)
            above = [tf.reshape(x, tf.shape(y)) for x, y in pairs]
            return outputs, tape.gradient(targets, sources, above)

        super().__init__(forward.traced(both, values))
        self.results = self.graph.outputs[: len(forward.graph.outputs)]
        self.gradients = self.graph.outputs[len(self.results) :]
        self.late = self.graph.inputs[self._count :]

    def find_batch(self, inputs: Sequence[Any], *, is_split: bool = False) -> None:
        batch = self._forward.batch
        assert batch
        own = self.graph.inputs
        self.batch = dataclasses.replace(
            batch,
            inputs=[own[each.index] for each in batch.inputs],
            others=[own[each.index] for each in batch.others],
            late=self.late,
        )

    def check(self, inputs: Sequence[Any], retrace: Any, what: str) -> int:
        given = dict(zip(self.graph.inputs, inputs, strict=False))
        emitter = Emitter(LocalShares([]), None, with_effects=False)
        results = self.traced(
            lambda x: emitter.whole(self.graph, dict(zip(given, x, strict=True)), self.results),
            self.graph.inputs[: self._count],
        )
        outputs = tf_functions.call_flat(results, inputs)
        above = [
            tf.random.stateless_normal(outputs[at].shape, [0, at], dtype=outputs[at].dtype)
            for at in self.floats
        ]
        return super().check([*inputs, *above], None, what)

    def adopt(self, reach: int) -> None:
        super().adopt(reach)
        # A guess would need a second, whole backward pass.
        if self.partition and self.partition.guessed:
            self.partition = None


class TapedCall:
    def __init__(
        self,
        forward: SharedFunction,
        recorded: Sequence[int],
        group: WorkerGroup,
        guarded: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._guarded = guarded
        self._forward, self._recorded, self._group = forward, recorded, group
        self._passes = passes = _Passes(forward.split, recorded)
        self.shared = forward.with_backward_pass(passes)
        graph = passes.graph
        if any(x.has_effect and x.outputs and not x.bodies for x in graph.all_nodes()):
            raise NotSplittableError("could not be taken again for a gradient that one task wants")
        # The variables as the forward pass has found them. It changes some itself, such as seeds.
        self._state = [node.outputs[0] for node in graph.nodes if node.type == "ReadVariableOp"]
        self._sources_of = [_inputs_behind(passes.results[at]) for at in passes.floats]
        # By the task's place: the two passes, and what undoes the first.
        self._built: dict[tuple[int, int], tuple[Any, Any, Undo]] = {}

    def call(self, inputs: Sequence[Any], meet: Meet, *, is_eager: bool) -> Any:
        """An eager call has no gradient through an output that is not used. A function has 0."""
        floats = self._passes.floats
        member, view = self._group.member, self._group.tasks.view
        with tf_tapes.paused():
            if member.place not in self._built:
                self._built[member.place] = self._build()
            first, second, undo = self._built[member.place]
            try:
                with member.calling():
                    outputs, state, held = tf_functions.call_flat(first, inputs)
            except RegroupedError:
                undo.restore(inputs)
                raise
        reached = set() if is_eager else set(range(len(floats)))

        def backward(*above: Any) -> list[Any]:
            above = tuple(map(tf.convert_to_tensor, above))
            found = None
            # A tape that records this would need the operations themselves.
            if not tf_tapes.is_recording(above) and view is self._group.tasks.view:
                with self._guarded(), self._group.together(), member.calling():
                    if meet(self.shared, [-1, checksums.of_tensors([*above, *outputs])]):
                        found = tf_functions.call_flat(second, above, held)
            found = self._alone(inputs, state, above) if found is None else found
            _, gradients = tf_functions.pack_outputs(self._passes.function, [*outputs, *found])
            used = set().union(*(self._sources_of[each] for each in reached))
            return [
                x if at in used else None for at, x in zip(self._recorded, gradients, strict=True)
            ]

        results = [outputs[at] for at in floats]
        tf_tapes.record(results, [inputs[at] for at in self._recorded], backward)
        flat = list(outputs)
        for number, at in enumerate(floats):
            flat[at] = tf_tapes.noting_gradient(
                results[number], functools.partial(reached.add, number)
            )
        return tf_functions.pack_outputs(self._forward.function, flat)

    def _build(self) -> tuple[Any, Any, Undo]:
        passes, member = self._passes, self._group.member
        made = passes.partition
        assert made
        waves = made.schedule([*passes.graph.outputs, *self._state], with_effects=True).waves

        early, seconds = [each for each in waves if each.number < schedule.LATE], []
        undo = Undo(early, None)

        def first(inputs: Sequence[Any]) -> Any:
            emitter = Emitter(
                LocalShares.of(member, passes.even_share(inputs, *member.place)), None
            )
            tensors = made.tensors(dict(zip(passes.graph.inputs, inputs, strict=False)))
            emitter.emit(made.plan, early, tensors, undo=undo)

            def second(*above: Any) -> list[Any]:
                later = tensors | made.tensors(dict(zip(passes.late, above, strict=True)))
                emitter.emit(made.plan, [x for x in waves if x.number >= schedule.LATE], later)
                return [later[each, None] for each in passes.gradients]

            specs = [tf.TensorSpec(each.shape, each.dtype) for each in passes.late]
            seconds.append(tf.function(second, autograph=False).get_concrete_function(*specs))
            results, state = (
                [tensors[x, None] for x in each] for each in (passes.results, self._state)
            )
            return results, state, [tf.identity(each) for each in seconds[0].captured_inputs]

        given = passes.graph.inputs[: len(passes.graph.inputs) - len(passes.late)]
        return passes.traced(first, given), seconds[0], undo

    def _alone(self, inputs: Sequence[Any], state: Sequence[Any], above: Sequence[Any]) -> Any:
        """For a gradient that only this task asks for: the whole call again, with no effect."""
        return self._whole_gradients([*inputs, *above, *state])

    @functools.cached_property
    def _whole_gradients(self) -> Any:
        passes = self._passes
        values = [*passes.graph.inputs, *self._state]

        def gradients(given: Sequence[Any]) -> list[Any]:
            emitter = Emitter(LocalShares([]), None, with_effects=False)
            return emitter.whole(
                passes.graph, dict(zip(values, given, strict=True)), passes.gradients
            )

        return functools.partial(tf_functions.call_unshared, passes.traced(gradients, values))


def _inputs_behind(value: Value) -> set[int]:
    seen, pending = set(), [value]
    while pending:
        if (each := pending.pop()) not in seen:
            seen.add(each)
            pending += each.node.inputs if each.node else []
    return {each.index for each in seen if not each.node}
