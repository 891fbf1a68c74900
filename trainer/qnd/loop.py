"""The one training loop. It owns checkpoints, evaluation, summaries, progress and signals."""

import math
import time
from contextlib import ExitStack, closing

from qnd import logs, output_folder, signals, watchdog
from qnd.checkpoints import Checkpoints
from qnd.config import DEFAULT_CHECKPOINT_SECS, RunConfig
from qnd.engine import Engine, InputFn, Steps, Training
from qnd.errors import UserError
from qnd.evaluation import Evaluation
from qnd.progress import Progress
from qnd.schedules import Every, next_pace
from qnd.summaries import Summaries

# Leaves room for a model that gathers gradients over many batches for each global step.
_MAX_STEPS_WITHOUT_ADVANCE = 1000
_TRAINING = "training"
_NAN_ADVICE = "lower the learning rate, and check the data and any log or division in the model"


def train(
    engine: Engine,
    input_fn: InputFn,
    config: RunConfig,
    *,
    until: int | None,
    evaluation: Evaluation | None = None,
) -> None:
    """Do this task's share of training up to the global step `until`."""
    checkpoints = Checkpoints(str(config.model_dir), config.keep_checkpoint_max)
    with ExitStack() as outer:
        checkpoint = None
        if config.is_chief:
            outer.enter_context(output_folder.claimed(checkpoints.folder))
            checkpoint = checkpoints.to_resume_from()
        with engine.training(input_fn) as training, ExitStack() as stack:
            step = training.start(checkpoint, until)
            progress = Progress(step=step, steps=until, resumed_from=step if checkpoint else None)
            stop = stack.enter_context(signals.deferred())
            # Only from here: peers that wait for a node or an image are no stall.
            stack.enter_context(watchdog.watching(config.stall_timeout_secs, _TRAINING))
            leader = None
            if config.is_chief:
                leader = _Leader(training, config, checkpoints, evaluation, progress, stop)
                stack.enter_context(closing(leader))
            _take_steps(training, progress, leader, stop, until)
            if leader:
                leader.finish(until)
            else:
                progress.print()
    logs.say(f"this task took {progress.taken} steps")


def _take_steps(
    training: Training,
    progress: Progress,
    leader: "_Leader | None",
    stop: signals.StopRequest,
    until: int | None,
) -> None:
    pace, without_advance = 1, 0
    while not stop and (until is None or progress.step < until):
        count, summarize = leader.plan(pace) if leader else (pace, False)
        started = time.monotonic()
        steps = training.run(count, summarize=summarize)
        pace = next_pace(pace, steps.taken, time.monotonic() - started)
        without_advance = without_advance + steps.taken if steps.global_step == progress.step else 0
        if without_advance >= _MAX_STEPS_WITHOUT_ADVANCE:
            raise UserError(
                "train_op never advances the global step: pass "
                "global_step=tf.compat.v1.train.get_global_step() to the optimizer's minimize"
            )
        if steps.loss is not None and math.isnan(steps.loss):
            raise UserError(f"the loss became NaN by step {steps.global_step}: {_NAN_ADVICE}")
        has_advanced = steps.global_step != progress.step
        progress.add(steps)
        if leader:
            leader.after(steps)
        if has_advanced:
            watchdog.beat(_TRAINING)
        if steps.finished:
            return


class _Leader:
    """What only the leader does between steps."""

    def __init__(
        self,
        training: Training,
        config: RunConfig,
        checkpoints: Checkpoints,
        evaluation: Evaluation | None,
        progress: Progress,
        stop: signals.StopRequest,
    ) -> None:
        self._training, self._checkpoints, self._evaluation = training, checkpoints, evaluation
        self._progress, self._stop = progress, stop
        self._saves = 0
        self._evaluated: int | None = None
        self._save_schedule = Every(
            start=progress.step,
            steps=config.save_checkpoints_steps,
            seconds=config.save_checkpoints_secs or DEFAULT_CHECKPOINT_SECS,
        )
        self._summary_schedule = Every(start=progress.step, steps=config.save_summary_steps)
        self._summaries = Summaries(checkpoints.folder)
        self._summaries.forget_from(progress.step + 1)
        self._summarized_step, self._summarized_time = progress.step, time.monotonic()

    def plan(self, pace: int) -> tuple[int, bool]:
        """How many steps to take before something is due, and whether that is a summary."""
        step = self._progress.step
        due = (self._save_schedule.next_step, self._summary_schedule.next_step)
        count = max(1, min([pace, *(at - step for at in due if at is not None)]))
        return count, self._summary_schedule.is_due(step + count)

    def after(self, steps: Steps) -> None:
        if steps.summary is not None and steps.loss is not None:
            self._summarize(steps.global_step, steps.loss, steps.summary)
        if self._save_schedule.is_due(steps.global_step) and self._save():
            if self._evaluation and self._evaluation.is_due(self._saves):
                self._evaluate()
            # Counted from here, or a slow evaluation would leave no time to train.
            self._save_schedule.done(steps.global_step)

    def finish(self, until: int | None) -> None:
        self._progress.add(Steps(global_step=self._training.halt()))
        if not self._save() and not self._saves:
            self._progress.print()
        if not self._stop:
            output_folder.mark_finished(self._checkpoints.folder, until)
        self._evaluate()

    def close(self) -> None:
        self._summaries.close()

    def _summarize(self, step: int, loss: float, summary: bytes) -> None:
        now = time.monotonic()
        rate = (step - self._summarized_step) / (now - self._summarized_time)
        self._summaries.write(step, {"loss": loss, "global_step/sec": rate}, summary)
        self._summarized_step, self._summarized_time = step, now
        self._summary_schedule.done(step)

    def _save(self) -> bool:
        if self._progress.checkpoint == self._progress.step:
            return False
        step = self._progress.step
        watchdog.beat("saving")
        self._summaries.flush()
        if not (poisoned := self._training.nan_variable()):
            self._training.save(self._checkpoints.path(step))
            # Workers go on stepping during a save. A NaN stays, so it shows now if it got in.
            if poisoned := self._training.nan_variable():
                self._checkpoints.remove(step)
        if poisoned:
            raise UserError(f"{poisoned} became NaN by step {step}, so is not saved: {_NAN_ADVICE}")
        self._checkpoints.tidy()
        self._saves += 1
        self._progress.saved()
        return True

    def _evaluate(self) -> None:
        step = self._progress.step
        checkpoint = self._checkpoints.latest()
        if not self._evaluation or not checkpoint or self._stop or self._evaluated == step:
            return
        try:
            self._evaluation.run(checkpoint, self._tick)
        except _AbandonedError:
            return
        self._evaluated = step

    def _tick(self) -> None:
        self._progress.print_if_due()
        if self._stop:
            raise _AbandonedError


class _AbandonedError(Exception):
    """Ends an evaluation early, so that the workers' steps meanwhile can still be saved."""
