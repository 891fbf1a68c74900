"""Ends training when a metric has stopped improving, and tells which checkpoint was best.

The scores are a file in the output folder, so that they outlive a restart and reach the leader
from an evaluator.
"""

import dataclasses
from collections.abc import Mapping

from qnd.contracts.config import StoppingRule
from qnd.process.errors import UsageError
from qnd.storage import eval_history
from qnd.storage.checkpoints import Checkpoints
from qnd_api.metrics import MAX_METRICS, natural_mode


class EarlyStopping:
    def __init__(self, rule: StoppingRule, folder: str) -> None:
        self._rule, self._folder, self._checkpoints = rule, folder, Checkpoints(folder)
        self.metric = rule.metric
        self._run = eval_history.StoppingState(
            metric=rule.metric, mode=rule.mode or natural_mode(rule.metric)
        )

    def begin(self) -> None:
        """For the leader, before its first step."""
        step = max(self._checkpoints.steps(), default=-1)
        history = self._history()
        # A run that resumes from an older checkpoint makes later scores void.
        if any(at > step for at in history):
            history = {at: value for at, value in history.items() if at <= step}
            eval_history.write(self._folder, self.metric, history)
        if before := eval_history.read_state(self._folder):
            # Old scores say nothing of a model that has since trained on without any.
            has_moved_on = not before.is_on and step not in history
            since = step if has_moved_on else min(step, before.patience_from)
            self._run = dataclasses.replace(self._run, patience_from=max(since, 0))
        eval_history.write_state(self._folder, self._run)

    def record(self, step: int, metrics: Mapping[str, float]) -> None:
        if self.metric not in metrics:
            known = [*list(metrics)[:MAX_METRICS], *["..."] * (len(metrics) > MAX_METRICS)]
            raise UsageError(f"--early_stopping_metric={self.metric} is none of {', '.join(known)}")
        eval_history.write(
            self._folder, self.metric, self._history() | {step: metrics[self.metric]}
        )

    def has_scored(self, step: int) -> bool:
        return step in self._history()

    def best_step(self) -> int | None:
        return self._best_of(self._history())

    def reason_to_stop(self) -> str | None:
        history = self._history()
        if (best := self._best_of(history)) is None:
            return None
        since = max(best, self._run.patience_from, self._rule.patience_from)
        if sum(step > since for step in history) < self._rule.patience:
            return None
        return (
            f"{self.metric} has not improved on {history[best]:.6g} at step {best} "
            f"(to go on, add --early_stopping_patience_from={max(history)})"
        )

    def settle(self) -> int:
        """For the leader, at the end: make the best checkpoint so far the job's result."""
        step = self.result_step()
        eval_history.write_state(self._folder, dataclasses.replace(self._run, result=step))
        return step

    def result_step(self) -> int:
        run = eval_history.read_state(self._folder)
        known = (run.result if run else None, self.best_step(), self._checkpoints.steps()[-1])
        return next(step for step in known if step is not None)

    def _best_of(self, history: Mapping[int, float]) -> int | None:
        return eval_history.best_of(history, self._run.mode, self._checkpoints.steps())

    def _history(self) -> dict[int, float]:
        return eval_history.read(self._folder, self.metric)
