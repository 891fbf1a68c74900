"""Evaluating checkpoints and reporting the metrics, by the leader or by an evaluator."""

import numbers
import os
import time
from collections.abc import Callable
from typing import Any

from qnd import exits, logs, output_folder, watchdog
from qnd.checkpoints import Checkpoints
from qnd.engine import Engine, InputFn
from qnd.summaries import Summaries
from qnd_api.progress import EvaluationLine

_POLL_SECONDS = 0.5
_EVALUATING = "the evaluation"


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
        def after_batch() -> None:
            watchdog.beat(_EVALUATING)
            tick()

        watchdog.beat(_EVALUATING)
        results = dict(self._engine.evaluate(self._input_fn, checkpoint, self._steps, after_batch))
        step = int(results["global_step"])
        metrics = {
            name: float(value)
            for name, value in results.items()
            if name != "global_step" and isinstance(value, numbers.Real)
        }
        self._summaries = self._summaries or Summaries(self._folder)
        self._summaries.forget_from(step)
        self._summaries.write(step, metrics)
        self._summaries.flush()
        exits.record(metrics=metrics)
        logs.line(EvaluationLine(step=step, metrics=metrics))
        return results

    def follow(self, checkpoints: Checkpoints, until: int | None, stall_timeout: float) -> None:
        """Evaluate checkpoints as the leader saves them, and its last one for certain."""
        logs.say(f"waiting for checkpoints in {checkpoints.folder}")
        seen: set[int] = set()
        evaluated = None
        while True:
            # Asked first: if training was over by now, the listing holds its last checkpoint.
            is_over = output_folder.is_finished(checkpoints.folder, until)
            steps = checkpoints.steps()
            before = len(seen)
            seen.update(steps)
            is_due = any(self.is_due(saves + 1) for saves in range(before, len(seen)))
            if steps and (is_due or is_over) and steps[-1] != evaluated:
                try:
                    with watchdog.watching(stall_timeout, _EVALUATING):
                        self.run(checkpoints.path(steps[-1]))
                except Exception:
                    # The leader may have dropped it for newer ones, or be about to set it aside.
                    if is_over or not checkpoints.damage_to(steps[-1]):
                        raise
                    seen.discard(steps[-1])
                else:
                    evaluated = steps[-1]
                    exits.record(step=evaluated, steps=until)
            if is_over:
                return
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        if self._summaries:
            self._summaries.close()
