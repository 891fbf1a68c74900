"""The leader's periodic actions: summaries, progress lines and saves."""

import time
from collections.abc import Callable, Collection
from typing import Any

from qnd.contracts.config import DEFAULT_CHECKPOINT_SECS, RunConfig
from qnd.contracts.engine import Steps, Training
from qnd.process import watchdog
from qnd.process.usage import meter
from qnd.runtime import memory
from qnd.storage import saving
from qnd.storage.checkpoints import Checkpoints
from qnd.storage.staging import StagingBuffer
from qnd.storage.summaries import Summaries
from qnd.training.leader import Action
from qnd.training.progress import ProgressTracker
from qnd.training.save_schedule import SaveSchedule
from qnd.training.schedules import Interval
from qnd.training.time_shares import TimeShares
from qnd_api import stores
from qnd_api.progress import MAX_STEP

# A smaller model is written sooner than it would be missed.
BACKGROUND_BYTES = 64 << 20
# Of what is free between steps, since the next ones need room for their gradients.
_SHARE_OF_MEMORY = 0.5


class Summarize(Action):
    """On schedule, and at the job's first and last step, so that a short run has curves too."""

    def __init__(self, config: RunConfig, step: int, until: int | None, shares: TimeShares) -> None:
        self._shares = shares
        self._schedule = Interval(start=step, steps=config.save_summary_steps)
        self._is_on, self._until = bool(config.save_summary_steps), until
        self._summaries = Summaries(str(config.model_dir))
        self._summaries.forget_from(step + 1)
        self._last_step, self._last_time = step, time.monotonic()
        self._unwritten: Steps | None = None

    def draw(self, operations: Callable[[], Collection[Any]]) -> None:
        """Only before a job's first step, so that no recovery waits for it."""
        if self._is_on and not self._last_step:
            self._summaries.write_graph(operations())

    def next_step(self, step: int) -> int | None:
        due = self._schedule.next_step
        return due and min(due, self._until or due)

    def wants_summary(self, step: int) -> bool:
        is_at_an_end = self._last_step == 0 or step >= (self._until or MAX_STEP)
        return self._is_on and (is_at_an_end or self._schedule.is_due(step))

    def after(self, steps: Steps) -> None:
        has_values = steps.loss is not None or steps.scalars
        if self._is_on and has_values and steps.global_step > self._last_step:
            self._unwritten = steps
            if steps.summary is not None:
                self._write(steps)

    def finish(self, *, is_cut_short: bool) -> None:
        if self._unwritten and not is_cut_short:
            self._write(self._unwritten)
        self.flush()

    def _write(self, steps: Steps) -> None:
        step, now = steps.global_step, time.monotonic()
        scalars = {**steps.scalars, **({} if steps.loss is None else {"loss": steps.loss})}
        scalars["global_step/sec"] = (step - self._last_step) / (now - self._last_time)
        scalars |= {f"time/{name}": share for name, share in self._shares.own.items()}
        self._summaries.write(step, scalars | meter.curves(), steps.summary)
        self._last_step, self._last_time, self._unwritten = step, now, None
        self._schedule.done(step)

    def flush(self) -> None:
        self._summaries.flush()

    def close(self) -> None:
        self._summaries.close()


class PrintProgress(Action):
    def __init__(self, config: RunConfig, progress: ProgressTracker) -> None:
        self._progress = progress
        self._schedule = Interval(start=progress.step, steps=config.log_step_count_steps)

    def next_step(self, step: int) -> int | None:
        return self._schedule.next_step

    def after(self, steps: Steps) -> None:
        if self._schedule.is_due(steps.global_step):
            self._progress.print()
            self._schedule.done(steps.global_step)


class Save(Action):
    """`first` is called before each save. `spare` names the steps whose checkpoints must stay.

    Unless it `waits`, training goes on while a checkpoint is uploaded or a large one is written.
    `is_read_soon` tells whether training will then wait for the next one to be read.
    """

    def __init__(
        self,
        config: RunConfig,
        training: Training,
        progress: ProgressTracker,
        *,
        first: Callable[[], None],
        spare: Callable[[], Collection[int | None]],
        is_read_soon: Callable[[], bool],
        waits: bool,
    ) -> None:
        self._staging, self._is_read_soon = StagingBuffer(), is_read_soon
        self._training, self._progress, self._first, self._spare = training, progress, first, spare
        self._checkpoints, self._waits = Checkpoints.of(config), waits
        self._schedule = SaveSchedule(
            lambda _: config.save_checkpoints_secs or DEFAULT_CHECKPOINT_SECS,
            start=progress.checkpoint or 0,
            steps=config.save_checkpoints_steps,
        )
        self._has_spared_one = False
        self._has_just_saved = False
        if not waits and self._suits_staging():
            self._staging.reserve(training.snapshot_bytes())

    def next_step(self, step: int) -> int | None:
        if self._has_just_saved:
            # Counted from here, or a slow evaluation would leave no time to train.
            self._schedule.done(step)
            self._has_just_saved = False
        return self._schedule.next_step

    def after(self, steps: Steps) -> None:
        if self._schedule.is_due(steps.global_step) or steps.ends_epoch:
            with self._progress.shares.saving():
                self._has_just_saved = self._save(waits=self._waits or steps.ends_epoch)

    def finish(self, *, is_cut_short: bool) -> None:
        self._staging.close()
        if self._save(waits=True):
            return
        if not self._progress.saves:
            self._progress.print()
        elif self._has_spared_one:
            self._checkpoints.tidy(spare=self._spare())

    def _save(self, *, waits: bool) -> bool:
        step = self._progress.step
        self._schedule.wait()
        if self._progress.checkpoint == step:
            return False
        watchdog.beat("saving")
        with self._schedule.saving(step):
            self._first()
            snapshot = self._training.snapshot()
            is_staged = not waits and self._suits_staging()
            if is_staged:
                snapshot = self._staging.stage(snapshot, is_read_soon=self._is_read_soon())
            waits |= not (is_staged or stores.is_url(self._checkpoints.folder))
            saving.save(self._checkpoints, step, snapshot, may_go_on=is_staged)
        # The other actions may still be at the one before.
        in_use = None if waits else self._progress.checkpoint
        self._has_spared_one = not waits

        def tidy() -> None:
            self._staging.release()
            self._checkpoints.tidy(spare={*self._spare(), in_use})

        self._schedule.follow(self._checkpoints.folder, tidy, lambda: self._progress.saved(step))
        if waits:
            self._schedule.wait()
        return True

    def _suits_staging(self) -> bool:
        size = self._training.snapshot_bytes()
        return size > BACKGROUND_BYTES and size < memory.available_bytes() * _SHARE_OF_MEMORY


class AtEnd(Action):
    """Calls a function if training is over, while the other tasks are still there."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function

    def finish(self, *, is_cut_short: bool) -> None:
        if not is_cut_short:
            self._function()
