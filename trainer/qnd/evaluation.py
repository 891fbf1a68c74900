"""Evaluating checkpoints and reporting the metrics, by the leader or by an evaluator."""

import numbers
import os
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from qnd import exits, logs
from qnd.checkpoints import Checkpoints
from qnd.engine import Engine, InputFn
from qnd.summaries import Summaries
from qnd_api.progress import EvaluationLine

_POLL_SECONDS = 0.5


class Evaluation:
    def __init__(
        self,
        engine: Engine,
        input_fn: InputFn,
        *,
        model_dir: str,
        steps: int | None = None,
        every_saves: int = 1,
        name: str | None = None,
    ) -> None:
        self._engine, self._input_fn, self._steps = engine, input_fn, steps
        self._folder = os.path.join(model_dir, f"eval_{name}" if name else "eval")
        self._every_saves = every_saves
        self._summaries: Summaries | None = None

    def is_due(self, saves: int) -> bool:
        return self._every_saves > 0 and saves % self._every_saves == 0

    def run(self, checkpoint: str, tick: Callable[[], None] = lambda: None) -> dict[str, Any]:
        results = dict(self._engine.evaluate(self._input_fn, checkpoint, self._steps, tick))
        step = int(results["global_step"])
        metrics = {
            name: float(value)
            for name, value in results.items()
            if name != "global_step" and isinstance(value, numbers.Real)
        }
        self._summaries = self._summaries or Summaries(self._folder)
        self._summaries.write(step, metrics)
        self._summaries.flush()
        exits.record(metrics=metrics)
        logs.line(EvaluationLine(step=step, metrics=metrics))
        return results

    def follow(self, checkpoints: Checkpoints, until: int | None) -> None:
        """Evaluate checkpoints as the leader saves them, up to the one of step `until`."""
        logs.say(f"waiting for checkpoints in {checkpoints.folder}")
        seen: set[int] = set()
        while True:
            steps = checkpoints.steps()
            before = len(seen)
            seen.update(steps)
            is_last = bool(steps) and until is not None and steps[-1] >= until
            if is_last or any(self.is_due(saves + 1) for saves in range(before, len(seen))):
                try:
                    self.run(checkpoints.path(steps[-1]))
                except (tf.errors.NotFoundError, ValueError):
                    if steps[-1] in checkpoints.steps():
                        raise
                    continue  # The leader dropped it for newer ones in the meantime.
                exits.record(step=steps[-1], steps=until)
            if is_last:
                return
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        if self._summaries:
            self._summaries.close()
