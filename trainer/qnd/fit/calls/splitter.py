"""Stands between the script and each `tf.function` that it calls, Keras' own steps among them."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from qnd.adapter import keras_models, tf_functions, tf_tapes
from qnd.distributed.group import RegroupedError
from qnd.distributed.meeting import Verdict
from qnd.fit import checksums, ending
from qnd.fit.calls.eager_layers import EagerLayers, NotSharedError, is_its_trace
from qnd.fit.calls.own_loop import OwnLoop
from qnd.fit.calls.shared import SharedFunction
from qnd.fit.calls.taped import TapedCall
from qnd.fit.calls.tracer import Tracer
from qnd.fit.calls.trial import CallTimer
from qnd.fit.resume import read_ahead, rng
from qnd.fit.worker_group import WorkerGroup
from qnd.keras_model.step import batches, random_ops
from qnd.keras_model.step.function import SplitFunction

_KEY, _DRAWS = "qnd_shared", "qnd_draws"


@dataclass
class FitStep:
    """A block in which all tasks are known to make the same call, with the same numbers."""

    what: str
    # Whether the trace holds operations that XLA could not compile.
    avoids_xla: bool = False
    # Otherwise Keras traces for the first batch's shape, and again for any other.
    has_one_trace: bool = False
    # Whether each task may have only its own rows of later batches.
    has_own_rows: bool = False
    # Whether the tasks go their own ways, so that nothing may be split.
    is_whole: bool = False
    timer: CallTimer = field(default_factory=CallTimer)
    # The last function that the block has called, and that call's flat inputs.
    called: SharedFunction | None = None
    inputs: Sequence[Any] = ()


class Splitter:
    def __init__(self, group: WorkerGroup, own_loop: OwnLoop, *, always_splits: bool) -> None:
        self._always_splits, self._due = always_splits, set[str]()
        self._group, self._thread = group, threading.current_thread()
        self._own_loop, self.tracer = own_loop, Tracer()
        self._step: FitStep | None = None
        self._may_meet, self.is_busy, self._is_in_fit = group.is_shared, False, False
        self._last_call: tuple[Any, Any, Any] | None = None
        self._functions: weakref.WeakSet[SharedFunction] = weakref.WeakSet()
        self._layers = EagerLayers(self._can_meet, self._is_worth_tracing)
        self.has_shared = False
        # Calls outside `fit`'s steps that have moved a random stream on, which no save holds.
        self.loose_draws = 0

    def patches(self) -> list[Any]:
        patches = [
            self.tracer.patch(),
            tf_functions.calling_functions(self._call),
            tf_functions.setting_the_seed(self._rewind),
        ]
        if self._group.is_shared:
            patches += [
                tf_functions.choosing_traces(self._choose),
                keras_models.calling_layers(self._layers.call),
            ]
        return patches

    @contextmanager
    def in_step(self, step: FitStep) -> Iterator[None]:
        self._step = step
        try:
            with self.tracer.noting_draws():
                yield
        finally:
            self._step = None

    @contextmanager
    def in_fit(self) -> Iterator[None]:
        self._is_in_fit = True
        try:
            with self.meeting(False):
                yield
        finally:
            self._is_in_fit = False

    @contextmanager
    def meeting(self, is_wanted: bool) -> Iterator[None]:
        """Whether to ask the other tasks to share a call. Within `fit` they are seldom free to."""
        before, self._may_meet = self._may_meet, is_wanted and self._group.is_shared
        try:
            yield
        finally:
            self._may_meet = before

    @contextmanager
    def standing_by(self) -> Iterator[None]:
        """For a block whose calls run as they are."""
        self.is_busy = True
        try:
            yield
        finally:
            self.is_busy = False

    def trace(self, own: Callable[[Any], Any], spec: Any) -> SharedFunction | None:
        """Have one of Keras' functions of an iterator trace its step for such batches."""
        function = self.tracer.ahead(functools.partial(trace_for, own, spec))
        return function and self._shared(function)

    def call_again(
        self, step: FitStep, shared: SharedFunction, batch: Sequence[Any], rows: int | None = None
    ) -> Any:
        """A step whose trace is known and settled. With `rows`, the batch is a share of so many."""
        function = shared.function
        inputs = [*batch, *function.captured_inputs]
        plain = functools.partial(tf_functions.call_flat, function, batch)
        self._own_loop.use_in(function)
        with self.standing_by():
            if rows is None:
                return self._run_step(step, shared, inputs, plain)
            step.called, member = shared, self._group.member
            return shared.timed(shared.split.call_on_share(inputs, rows, member), step.timer)

    def plans(self) -> dict[str, Any]:
        """By its key, how each function is split. None for one that has gone since."""
        return dict.fromkeys(self._due) | {x.key: x.plan for x in self._functions if x.plan}

    def rehearse(self, plans: Mapping[str, Any]) -> None:
        """For a newcomer, so that its first steps hold nobody up."""
        self._due.update(plans)
        with self.standing_by():
            for each in list(self._functions) if plans else ():
                if each.is_loaded(each.name) and (plan := plans.get(each.key)):
                    each.rehearse(plan)

    def _rewind(self) -> None:
        for each in self._functions:
            each.rewind()

    def _is_ours(self) -> bool:
        is_free = not self.is_busy and threading.current_thread() is self._thread
        return is_free and bool(tf.executing_eagerly())

    def _can_meet(self) -> bool:
        return self._may_meet and self._is_ours() and self._group.can_share_calls

    def _choose(
        self, call: Callable[..., Any], function: Any, *positional: Any, **named: Any
    ) -> Any:
        if not self._is_ours():
            return call(function, *positional, **named)
        self._last_call = function, positional, named
        try:
            return call(function, *positional, **named)
        finally:
            self._last_call = None

    def _retrace(self, rows: int, all_rows: int) -> tuple[SplitFunction, Sequence[Any]]:
        """With a cache of its own, since each trace changes which one a later call gets."""
        if not self._last_call:
            raise ValueError
        function, *given = self._last_call
        positional, named = batches.first_rows(given, rows, all_rows)
        read_ahead.wait()
        with rng.undone():
            step = tf.function(function.python_function)
            traced = step.get_concrete_function(*positional, **named)
        return SplitFunction(traced), tf_functions.flat_inputs(traced, positional, named)

    def _shared(self, function: Any) -> SharedFunction:
        if _KEY not in vars(function):
            vars(function)[_KEY] = shared = SharedFunction(
                function,
                self._group,
                self._retrace,
                always_splits=self._always_splits,
                due=self._due,
            )
            self._functions.add(shared)
        return vars(function)[_KEY]  # type: ignore[no-any-return]

    def _call(self, call: Callable[..., Any], function: Any, arguments: Any, captured: Any) -> Any:
        self.tracer.before_call(function, arguments)
        plain = functools.partial(call, function, arguments, captured)
        is_on_thread = threading.current_thread() is self._thread
        if not tf.executing_eagerly() or (self.is_busy and is_on_thread):
            return plain()
        if not (is_on_thread and self._step):
            self.loose_draws += _draws(function)
        if not (arguments and is_on_thread and (self._step or function.variables)):
            self._own_loop.use_in(function)
            return plain()
        shared, inputs = self._shared(function), [*arguments, *captured]
        recorded = tf_tapes.recorded_inputs(function, inputs)
        run = functools.partial(self._run, shared, inputs, recorded, plain)
        with self.standing_by(), self._guarded():
            # Whether a layer's call has a trace depends on the number of tasks.
            if self._is_in_fit or recorded or self._layers.is_inside:
                self._own_loop.use_in(function)
                return run()
            return self._own_loop.call(shared, inputs, run)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """For a block that may lose a peer. Within `fit`, the leader then saves first."""
        with (
            nullcontext() if self._is_in_fit else ending.on_failure(),
            self._group.reporting_lost_peers(),
        ):
            yield

    def _run(
        self,
        shared: SharedFunction,
        inputs: Sequence[Any],
        recorded: tuple[int, ...],
        plain: Callable[[], Any],
    ) -> Any:
        if self._step and not recorded:
            return self._run_step(self._step, shared, inputs, plain)
        while True:
            with self._group.together():
                return self._try_to_share(shared, inputs, recorded, plain)

    def _try_to_share(
        self,
        shared: SharedFunction,
        inputs: Sequence[Any],
        recorded: tuple[int, ...],
        plain: Callable[[], Any],
    ) -> Any:
        group = self._group
        can_meet = self._may_meet and group.can_share_calls and not self._step
        if recorded:
            taped = self._taped(shared, inputs, recorded) if can_meet else None
            is_eager = is_its_trace(shared.function)
            if taped and not (self._is_in_fit or group.tasks.view.has_leader):
                group.give_up("a new leader cannot be given the state of an eager loop")
            if taped and self._meets(taped.shared, inputs):
                return taped.call(inputs, self._meet, is_eager=is_eager)
            if is_eager:
                raise NotSharedError
            return plain()
        timer = CallTimer()
        if not (can_meet and self._meets(shared, inputs)):
            return self._run_whole(shared, inputs, plain)
        timer.has_agreed()
        outputs = self._run_together(shared, inputs, plain, timer)
        if shared.trial.has_lost:
            group.say_once(
                f"{shared.name} is split no further, since that costs more than it gains"
            )
        return outputs

    def _run_step(
        self, step: FitStep, shared: SharedFunction, inputs: Sequence[Any], plain: Callable[[], Any]
    ) -> Any:
        step.called, step.inputs = shared, inputs
        shared.has_own_rows, shared.avoids_xla = step.has_own_rows, step.avoids_xla
        may_split = self._group.may_split and not step.is_whole
        is_due = may_split and (step.has_one_trace or shared.is_due(inputs, step.what))
        if is_due and shared.agree(inputs, step.what):
            return self._run_together(shared, inputs, plain, step.timer)
        return self._run_whole(shared, inputs, plain)

    def _run_together(
        self,
        shared: SharedFunction,
        inputs: Sequence[Any],
        plain: Callable[[], Any],
        timer: CallTimer,
    ) -> Any:
        if shared.trial.splits:
            return shared.timed(shared.split.call_split(inputs, self._group.member), timer)
        return shared.timed(self._run_whole(shared, inputs, plain), timer)

    def _run_whole(
        self, shared: SharedFunction, inputs: Sequence[Any], plain: Callable[[], Any]
    ) -> Any:
        is_rebuilt = shared.keeps_streams or (shared.avoids_xla and shared.is_compiled)
        if is_rebuilt and shared.is_loaded(shared.name):
            return shared.split.call_whole(inputs)
        return plain()

    def _taped(
        self, shared: SharedFunction, inputs: Sequence[Any], recorded: tuple[int, ...]
    ) -> TapedCall | None:
        if not tf_tapes.is_first_order(inputs) or _draws(shared.function):
            return None
        if recorded not in shared.taped:
            shared.taped[recorded] = None
            if shared.is_worth_sharing(inputs):
                # It may have no gradient, which only asking for one shows.
                with suppress(Exception):
                    shared.taped[recorded] = TapedCall(shared, recorded, self._group, self._guarded)
        return shared.taped[recorded]  # type: ignore[no-any-return]

    def _is_worth_tracing(self, function: Any, inputs: Sequence[Any]) -> bool:
        return not _draws(function) and self._shared(function).is_worth_sharing(inputs)

    def _meets(self, shared: SharedFunction, inputs: Sequence[Any]) -> bool:
        """Outside `fit`'s own steps: whether this call is to be split."""
        if not (shared.is_worth_sharing(inputs) and self._meet(shared, shared.checksum(inputs))):
            return False
        is_split = self._group.may_split and shared.agree(inputs, shared.name)
        if is_split and not self.has_shared:
            self._group.say_once("splitting the script's own calls of its model among the tasks")
            self.has_shared = True
        return is_split

    def _meet(self, shared: SharedFunction, content: Any) -> bool:
        group, point = self._group, self._own_loop.join_point
        pauses = bool(point and group.rank == 0 and group.donor.wants_pause(point))
        site, digest = shared.split.digest, checksums.of_value(content)
        verdict = group.meeting.arrive(site, digest, pauses=pauses)
        if verdict == Verdict.PAUSE:
            assert point
            group.donor.stand_by(point)
            raise RegroupedError
        if verdict == Verdict.TOGETHER and point:
            self._own_loop.note_meeting()
        if verdict == Verdict.DIFFERENT:
            self._group.say_once(
                f"the tasks call {shared.name} with different data or weights, so each runs it "
                "whole and the leader's result counts. To split it, give the data a seed"
            )
        return verdict == Verdict.TOGETHER


def trace_for(own: Callable[[Any], Any], spec: Any) -> None:
    tf.function(lambda batch: own(iter([batch])), autograph=False).get_concrete_function(spec)


def _draws(function: Any) -> bool:
    """Kept with the function, since each call asks and the answer takes a walk over its graph."""
    if _DRAWS not in vars(function):
        vars(function)[_DRAWS] = random_ops.is_drawn_in(function)
    return bool(vars(function)[_DRAWS])
