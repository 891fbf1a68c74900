"""Runs the function that Keras has made for a step, on batches that all tasks have taken."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_datasets
from qnd.distributed.group import RegroupedError
from qnd.fit import keras_functions
from qnd.fit.calls import streams
from qnd.fit.calls.eager_state import EagerState
from qnd.fit.calls.shared import SharedFunction
from qnd.fit.calls.splitter import FitStep, Splitter, trace_for
from qnd.fit.calls.trial import CallTimer
from qnd.fit.large_embeddings import LargeEmbeddings
from qnd.fit.partial_batches import PartialBatch, whole_of
from qnd.fit.worker_group import WorkerGroup
from qnd.keras_model import building
from qnd.keras_model.step.shards import Share

_OPTIMIZERS = "qnd_optimizers"


@dataclass(frozen=True)
class TracedStep:
    function: Any
    optimizers: Sequence[Any]
    # Its variables, in the order in which it meets them.
    used: Sequence[Any]


class StepRunner:
    """For training or for validation."""

    def __init__(
        self,
        model: Any,
        group: WorkerGroup,
        splitter: Splitter,
        tables: LargeEmbeddings,
        *,
        is_training: bool,
    ) -> None:
        self._model, self._group, self._is_training = model, group, is_training
        self._tables, self._splitter = tables, splitter
        # A function of the model's own making may need a real iterator, and read as it likes.
        self._is_keras_own = not building.overrides(
            model, f"make_{'train' if is_training else 'test'}_function"
        )
        self._has_one_trace = self._is_keras_own and keras_functions.traces_for_the_iterator(model)
        self._traced: Any = None
        self._relay: _Relay | None = None
        self.eager_state = EagerState(model, lambda: splitter.is_busy)
        # Why a save could not bring these steps back as they were, if so.
        self.hidden_state: str | None = None
        self.step = FitStep(f"fit's {'step' if is_training else 'validation'}")
        self.step.avoids_xla = tables.are_by_rows(is_shared=group.is_shared)
        self.step.has_one_trace = self._has_one_trace
        # For Keras' current function: the calls of each trace, and the trace for a batch's shapes.
        self._own: Any = None
        self._calls: Counter[SharedFunction] = Counter()
        self._known: dict[Any, tuple[SharedFunction, list[int]]] = {}

    @property
    def is_traced_by_keras(self) -> bool:
        return self._is_keras_own and not self._model.run_eagerly

    @property
    def takes_own_rows(self) -> bool:
        usual = self._usual()
        return bool(usual and usual.takes_own_rows and not self.step.is_whole)

    def _usual(self) -> SharedFunction | None:
        """The trace that most batches go through."""
        return max(self._calls, key=self._calls.__getitem__, default=None)

    def start_over(self) -> None:
        self._calls, self._known, self.step.is_whole = Counter(), {}, False

    @property
    def count(self) -> int:
        """The batches of one call."""
        return int(self._model.steps_per_execution) if self._is_keras_own else 1

    def run(self, own: Callable[[Any], Any], batches: Any, source: Any, *, is_split: bool) -> Any:
        """`own` is the function that Keras has made, and `source` the batches' iterator.

        It raises a `RegroupedError` only if it has changed nothing.
        """
        if self.is_traced_by_keras and isinstance(batches, list):
            if own is not self._own:
                self._own, self._calls, self._known = own, Counter(), {}
            self.step.timer.has_agreed()
            step_logs = self._step(own, batches[0], source, is_split=is_split)
            for each in batches[1:]:
                step_logs = self._step_anyway(own, each, source, is_split=is_split)
            return step_logs
        with self.tracing():
            if not self._is_keras_own:
                return self._run_own_function(own, batches, source)
            if self._model.run_eagerly:
                with self.eager_state.in_step(), self._splitter.meeting(True):
                    return self._each(own, batches)
            return own(batches)

    def _step_anyway(
        self, own: Callable[[Any], Any], batch: Any, source: Any, *, is_split: bool
    ) -> Any:
        while True:
            try:
                return self._step(own, batch, source, is_split=is_split)
            except RegroupedError:
                self._group.leave_if_over()

    def _step(self, own: Callable[[Any], Any], batch: Any, source: Any, *, is_split: bool) -> Any:
        """Keras takes longer to choose a trace than a small model to run it, so that is kept."""
        step, is_partial = self.step, isinstance(batch, PartialBatch)
        flat = batch.own if is_partial else tf.nest.flatten(batch)
        key = _shapes_of(flat, batch.rows if is_partial else None)
        shared, places = self._known.get(key) or (None, [])
        if not shared:
            logs_ = self._through_keras(own, whole_of(batch), source, key, is_split=is_split)
        elif is_partial and self._is_own(batch) and shared.takes_own_rows and not step.is_whole:
            logs_ = self._splitter.call_again(step, shared, [flat[x] for x in places], batch.rows)
        else:
            flat = tf.nest.flatten(batch.whole) if is_partial else flat
            logs_ = self._splitter.call_again(step, shared, [flat[x] for x in places])
        if step.called and not step.is_whole:
            self._calls[step.called] += 1
            step.is_whole = step.called.trial.has_lost and self._usual() is step.called
        step.timer, step.inputs = CallTimer(), ()
        return logs_

    def _is_own(self, batch: PartialBatch) -> bool:
        """Whether it was decoded for the share that this task has now."""
        return not batch.has_all and batch.share == Share.even(batch.rows, *self._group.tasks.place)

    def _through_keras(
        self, own: Callable[[Any], Any], batch: Any, source: Any, key: Any, *, is_split: bool
    ) -> Any:
        step = self.step
        step.called = None
        with self.tracing():
            if self._has_one_trace and own is not self._traced:
                self._trace(own, batch, source, is_split=is_split)
            with self._splitter.in_step(step):
                logs_ = own(iter([batch]))
        streams.note(own, step.called)
        if step.called:
            self._remember(step.called, tf.nest.flatten(batch), key)
        return logs_

    def _remember(self, called: SharedFunction, flat: Sequence[Any], key: Any) -> None:
        if kind := called.hidden_stream:
            self.hidden_state = (
                f"its step draws from {kind}, whose place in its stream cannot be saved"
            )
        if called not in self._calls:  # A new trace may suit the earlier shapes better.
            self._calls[called], self._known = 0, {}
        inputs = self.step.inputs
        given = inputs[: len(inputs) - len(called.function.captured_inputs)]
        places = {id(each): at for at, each in enumerate(flat)}
        is_plain = len(places) == len(flat) and all(id(each) in places for each in given)
        if key and is_plain and (called.is_settled or self.step.is_whole):
            self._known[key] = called, [places[id(each)] for each in given]

    def run_past_the_end(self, own: Callable[[Any], Any], source: Any) -> None:
        """As plain Keras does, with an iterator that has ended. No task needs another for it."""
        if self._is_keras_own and keras_functions.runs_past_the_end(self._model):
            with self.tracing(), self._splitter.standing_by(), suppress(tf.errors.OutOfRangeError):
                own(iter(source))

    def trace(
        self, own: Callable[[Any], Any], batch: Any, source: Any, *, is_split: bool, spec: Any
    ) -> TracedStep | None:
        """Before the first step, which makes the model's variables. None if it has no trace.

        `spec` is that of the first step's batch before a restart, if any.
        """
        if self._model.run_eagerly or building.has_strategy(self._model):
            return None
        with self.tracing():
            return self._trace(own, batch, source, is_split=is_split, spec=spec)

    def _trace(
        self,
        own: Callable[[Any], Any],
        batch: Any,
        source: Any,
        *,
        is_split: bool,
        spec: Any = None,
    ) -> TracedStep | None:
        self._traced = own
        if not self._is_keras_own:
            step = functools.partial(own, _Relay(source, may_read_more=False).giving(batch))
        elif spec is not None and not is_split:  # A replay has only this task's part of it.
            step = functools.partial(trace_for, own, spec)
        else:
            step = functools.partial(
                own, iter(source if self._has_one_trace and is_split else [batch])
            )
        with building.noting_optimizers(self._model) as optimizers:
            function = self._splitter.tracer.ahead(step)
        # A later `fit` finds the trace made.
        optimizers = vars(own).setdefault(_OPTIMIZERS, optimizers)
        used = function and building.captured_variables(function.graph)
        return function and TracedStep(function, optimizers, used)

    def tracing(self) -> AbstractContextManager[Any]:
        """For a block in which Keras may trace the step."""
        return self._tables.by_rows(is_shared=self._group.is_shared)

    def _each(self, own: Callable[[Any], Any], batches: Any) -> Any:
        if not isinstance(batches, list):
            return own(batches)
        return [own(iter([whole_of(each)])) for each in batches][-1]

    def _run_own_function(self, own: Callable[[Any], Any], batches: list[Any], source: Any) -> Any:
        if self._group.is_shared:
            kind = "train" if self._is_training else "test"
            self._group.say_once(f"the model's own make_{kind}_function runs whole in every task")
        if not (self._relay and self._relay.source is source):
            self._relay = _Relay(source)
        try:
            return [own(self._relay.giving(batch)) for batch in batches][-1]
        except tf.errors.OutOfRangeError:
            raise StopIteration from None
        finally:
            if self._relay.has_read_more:
                self.hidden_state = "its function reads several batches in a call"


def _shapes_of(flat: Sequence[Any], rows: int | None) -> Any:
    """With so many `rows` in place of their own. None unless all are dense tensors."""
    if not all(isinstance(each, tf.Tensor) for each in flat):
        return None
    return tuple((rows, *x.shape[1:], x.dtype) if rows else (*x.shape, x.dtype) for x in flat)


class _Relay:
    """A real iterator: a batch that has been read already, and then the source's or that again."""

    def __init__(self, source: Any, *, may_read_more: bool = True) -> None:
        self.source, self.has_read_more, self._may_read_more = source, False, may_read_more
        self._ready: list[Any] = []
        self._iterator = tf_datasets.iterator_over(self._read, source.element_spec)

    def giving(self, batch: Any) -> Any:
        self._ready.append(batch)
        return self._iterator

    def _read(self) -> Iterator[Any]:
        batch = None
        while True:
            self.has_read_more |= not self._ready
            if not self._ready:
                self._ready.append(next(self.source, None) if self._may_read_more else batch)
            if (batch := self._ready.pop(0)) is None:
                return
            yield batch
