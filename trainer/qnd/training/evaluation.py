"""Evaluating checkpoints and reporting the metrics, by the leader or by an evaluator."""

import os
import time
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from qnd.contracts.engine import Engine, Hooks, InputFn, Merge, MetricTotals
from qnd.inputs.bad_files import naming_bad_files
from qnd.process import logs, results, watchdog
from qnd.process.errors import DiskFullError, StorageError
from qnd.storage import background, history, paths
from qnd.storage.checkpoints import step_of
from qnd.storage.summaries import Summaries
from qnd.training.early_stopping import EarlyStopping
from qnd.training.metrics import as_scalars

EVALUATING = "the evaluation"

Tick = Callable[[], None]


@dataclass(frozen=True)
class _Outcome:
    checkpoint: str
    step: int
    results: dict[str, Any]
    metrics: dict[str, float]


@dataclass
class Evaluation:
    """Its curves go to `folder`, if it has one.

    `totals` are what other tasks have counted, which takes the place of its own batches.
    """

    engine: Engine
    input_fn: InputFn
    _: KW_ONLY
    folder: str | None
    steps: int | None = None
    hooks: Hooks = ()
    totals: MetricTotals | None = None
    every_saves: int = 1
    first_after_secs: float = 0
    throttle_secs: float = 0
    early_stopping: EarlyStopping | None = None
    on_result: Callable[[str], None] = lambda _: None

    def __post_init__(self) -> None:
        self._not_before = time.monotonic() + self.first_after_secs
        self._summaries: Summaries | None = None
        self._reported: _Outcome | None = None
        self._best: _Outcome | None = None

    @property
    def results(self) -> dict[str, Any] | None:
        """Those that were last reported."""
        return self._reported.results if self._reported else None

    def is_due(self, saves: int) -> bool:
        is_its_turn = self.every_saves > 0 and saves % self.every_saves == 0
        return is_its_turn and time.monotonic() >= self._not_before

    def run(self, checkpoint: str, tick: Tick = lambda: None) -> dict[str, Any]:
        self._not_before = time.monotonic() + self.throttle_secs
        outcome = self._evaluate(checkpoint, tick)
        self._write_summary(outcome)
        self._report(outcome)
        if self.early_stopping:
            self.early_stopping.record(outcome.step, outcome.metrics)
            if self.early_stopping.best_step() == outcome.step:
                self._best = outcome
        self.on_result(checkpoint)
        return outcome.results

    def end_with(self, checkpoint: str, tick: Tick = lambda: None) -> None:
        """Make this checkpoint's metrics the task's last word, evaluating it again if need be."""
        if self._reported and self._reported.checkpoint == checkpoint:
            return
        best = self._best if self._best and self._best.checkpoint == checkpoint else None
        self._report(best or self._evaluate(checkpoint, tick))

    def _evaluate(self, checkpoint: str, tick: Tick) -> _Outcome:
        def after_batch() -> None:
            watchdog.beat(EVALUATING)
            tick()

        watchdog.beat(EVALUATING)
        merge: Merge | None = None if self.totals is None else lambda _: self.totals
        with naming_bad_files(self.input_fn):
            found = self.engine.evaluate(
                self.input_fn, checkpoint, self.steps, after_batch, self.hooks, merge
            )
        # Workers on ps step during a save, so the step inside can be past the one in the name.
        named = step_of(checkpoint)
        step = int(found["global_step"]) if named is None else named
        return _Outcome(checkpoint, step, dict(found), as_scalars(found))

    def _report(self, outcome: _Outcome) -> None:
        self._reported = outcome
        results.evaluated(outcome.step, outcome.metrics)

    def _write_summary(self, outcome: _Outcome) -> None:
        if self.folder is None:
            return
        try:
            self._summaries = self._summaries or Summaries(self.folder)
        except DiskFullError:
            raise
        except StorageError as error:  # A read-only copy of a model can be evaluated too.
            logs.warn(f"the metrics get no curve: {error}")
            return
        self._summaries.replace(outcome.step, outcome.metrics)
        if self.folder == paths.eval_dir(output := os.path.dirname(self.folder), None):
            history.add_evaluation(output, outcome.step, outcome.metrics)

    def close(self) -> None:
        if self._summaries:
            self._summaries.close()
            background.wait()
