"""Takes training steps in one session."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import tensorflow as tf

from qnd.contracts.config import RunConfig
from qnd.contracts.data_position import EPOCH, DataPosition
from qnd.contracts.engine import EXCHANGE, INPUT, Snapshot, Steps
from qnd.engines.graph import resuming, warm_start
from qnd.engines.graph.hooks import HookRunner
from qnd.engines.graph.model import GraphModel
from qnd.engines.graph.step_loop import is_small, make_loop
from qnd.inputs.epochs import ReaderState
from qnd.process.errors import UserError
from qnd.runtime import operations, startup, step_timing
from qnd.runtime.sessions import DroppableSession
from qnd_api.progress import MAX_STEP

v1 = tf.compat.v1


class SessionTraining:
    """All of `Training` for a task that is alone, and the steps themselves for one with ps."""

    def __init__(
        self,
        model: GraphModel,
        hooks: HookRunner,
        config: RunConfig,
        reader_state: ReaderState,
        target: str = "",
        session_config: Any = None,
    ) -> None:
        self._model, self._hooks, self._reader_state = model, hooks, reader_state
        self._warm_start = config.warm_start
        self._stops_at_epochs = config.eval_every_epoch
        self.has_offsets, self.offset = model.offset is not None, int(reader_state.offset)
        device = config.cluster.task.device if target else ""
        self.input_spec = tf.nest.map_structure(tf.type_spec_from_value, model.batch)
        self.input_has_ended = False
        self._waits = {INPUT: 0.0}
        self._poisoned_table: str | None = None
        self._stack = ExitStack()
        self._until = MAX_STEP
        # A resumed reader may well have nothing left.
        self._has_read = (
            self.offset > reader_state.position.first_epoch * EPOCH
            or reader_state.position.is_within_an_epoch
        )
        with model.graph.as_default(), v1.device(device):
            train_op = tf.group(model.spec.train_op, *model.updates)
            with tf.control_dependencies([train_op]), v1.colocate_with(model.global_step):
                step_after = model.global_step.read_value()
            offset = tf.constant(self.offset, tf.int64) if model.offset is None else model.offset
            waited = model.seconds_for_input
            self._fetches = [step_after, model.loss, model.batch_size, offset, waited]
            self._computing = _time_to_compute(train_op, model.batch) if target else []
            summary = model.scaffolding.summary_op
            summary = v1.summary.merge_all() if summary is None else summary
            self._summary = tf.constant(b"") if summary is None else summary
            self._has_summary = summary is not None
            # Hooks must see each step, and a loop across tasks would add messages to each.
            self._loop = None
            if not (hooks or target):
                self._loop = make_loop(*self._fetches, also_runs_alone=self._has_summary)
            self._init = v1.global_variables_initializer()
            self._has_nan = {
                v.op.name: _has_nan(v) for v in v1.global_variables() if v.dtype.is_floating
            }
            session_config = session_config or startup.session_config(
                config, is_step_small=is_small(model.loss, v1.global_variables())
            )
        self._session = DroppableSession(target, model.graph, session_config)

    def start(self, checkpoint: str | None, until: int | None) -> int:
        for table in self._model.tables.values():
            table.allot(self._session)
        if checkpoint:
            resuming.resume(self._model, self._session, checkpoint)
        else:
            self._model.scaffolding.initialize(self._session, self._init)
            for table in self._model.tables.values():
                table.fill(self._session)
            if self._warm_start:
                warm_start.load(self._warm_start, self._model, self._session)
            self._model.scaffolding.call_init_fn(self._session, self._model.saver)
        return self.join(until)

    def join(self, until: int | None) -> int:
        """Get ready to train a model whose variables have their values."""
        self._until, session = MAX_STEP if until is None else until, self._session
        self._check_input = self._stack.enter_context(self._model.running(session))
        self._hooks.attach(session)
        fetches = [*self._fetches, *self._computing]
        self._step = self._hooks.make_callable(session, fetches)
        self._summarized_step = self._hooks.make_callable(session, [self._summary, *fetches])
        self._last_step = self.global_step()
        return self._last_step

    def global_step(self) -> int:
        return int(self._session.run(self._model.global_step))

    def run(self, steps: int, *, summarize: bool) -> Steps:
        taken = examples = 0
        loss, summary = None, b""
        until_offset = (self.offset // EPOCH + 1) * EPOCH if self._stops_at_epochs else MAX_STEP
        while taken < steps and not self._hooks.stop_requested:
            # The model's own summaries are made with the last step, which so runs by itself.
            plain = steps - taken - (summarize and self._has_summary)
            started, count, busy = time.monotonic(), 1, []
            try:
                if self._loop and plain:
                    count, size, waited, step, loss, offset = self._loop.run(
                        self._session, plain, self._until, until_offset
                    )
                elif plain:
                    step, loss, size, offset, waited, *busy = self._step()
                else:
                    summary, step, loss, size, offset, waited, *busy = self._summarized_step()
            except (tf.errors.OutOfRangeError, tf.errors.CancelledError):
                taken += self._end_input()
                break
            self._has_read, self._last_step, self.offset = True, int(step), int(offset)
            self._waits[INPUT] += float(waited)
            if busy:
                rest = max(0, time.monotonic() - started - float(waited + busy[0]))
                self._waits[EXCHANGE] = self._waits.get(EXCHANGE, 0) + rest
            taken, examples = taken + int(count), examples + int(size)
            if math.isnan(loss) or step >= self._until or offset >= until_offset:
                break
        return Steps(
            global_step=self._last_step,
            taken=taken,
            examples=examples,
            loss=None if loss is None else float(loss),
            summary=summary if summarize else None,
            waits=[dict(self._waits)],
            ends_epoch=self.offset >= until_offset and not self.input_has_ended,
            finished=self.input_has_ended or self._hooks.stop_requested,
        )

    def _end_input(self) -> int:
        """Returns the steps that the loop took before it ran out, which it could not report."""
        self._check_input()
        step = self.global_step()
        untold = step - self._last_step if self._loop else 0
        if not (self._has_read or untold):
            raise UserError("this task's training input holds no examples") from None
        self._last_step, self.input_has_ended = step, True
        self.offset = self._reader_state.position.end_epoch * EPOCH
        return untold

    def halt(self, *, stopping: bool) -> int:
        self._hooks.end()
        return self.global_step()

    @property
    def position(self) -> DataPosition | None:
        return self._reader_state.position.at([self.offset]) if self.has_offsets else None

    def snapshot(self) -> Snapshot:
        return Snapshot(write=self._write, nan_variable=self._nan_variable, position=self.position)

    def snapshot_bytes(self) -> int:
        return 0

    def operations(self) -> Sequence[Any]:
        return self._model.operations

    def _write(self, checkpoint: str) -> None:
        self._poisoned_table = self._model.save(self._session, checkpoint)

    def _nan_variable(self) -> str | None:
        found = self._session.run(self._has_nan)
        return next((name for name, has_nan in found.items() if has_nan), self._poisoned_table)

    def close(self) -> None:
        self._stack.close()
        self._session.close()


def _time_to_compute(train_op: Any, batch: Any) -> list[Any]:
    """Nothing for TensorFlow 1's control flow, where an operation may never run."""
    step = operations.ancestors(train_op)
    if any(op.type in operations.TF1_ONLY for op in step):
        return []
    return [step_timing.time_to_compute(step, batch)]


def _has_nan(variable: Any) -> Any:
    with v1.colocate_with(variable):
        return tf.reduce_any(tf.math.is_nan(variable))
