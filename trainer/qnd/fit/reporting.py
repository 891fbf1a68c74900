"""The leader's progress lines and curves, over all calls of `fit`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from qnd.adapter import tf_functions
from qnd.contracts.config import RunConfig
from qnd.contracts.engine import Steps, Waits
from qnd.contracts.membership import View
from qnd.process import logs
from qnd.storage import paths
from qnd.storage.summaries import Summaries
from qnd.training import actions
from qnd.training.metrics import as_scalars
from qnd.training.progress import ProgressTracker


@dataclass
class StepCount:
    """Of all calls of `fit`, and of the script's own loop."""

    value: int = 0


class Reporter:
    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self.progress = ProgressTracker(step=0, steps=None, resumed_from=None, config=config)
        self._curves: actions.Summarize | None = None
        self._validation_curves: Summaries | None = None
        # The concrete function of a step that is about to be taken, if it has one.
        self.step_function: Any = None

    def resumed(self, step: int, loss: float | None, *, is_saved: bool = True) -> None:
        """A step that is not saved has come from a peer."""
        shares = self.progress.shares
        self.progress = ProgressTracker(
            step=step, steps=None, resumed_from=step, config=self._config
        )
        self.progress.shares = shares
        self.progress.loss = loss
        if not is_saved:
            self.progress.checkpoint = None
            self.progress.reach(step)

    def note_gain(self, *, is_none: bool) -> None:
        """Whether splitting the step has been found to gain nothing."""
        if is_none and not self.progress.tasks_needed:
            logs.say_once(
                "splitting this model's step costs more than it gains, so each task takes all of "
                "it from here on. Fewer workers would do: one task trains it as fast"
            )
        self.progress.tasks_needed = 1 if is_none else None

    def stepped(
        self,
        step: int,
        examples: int,
        logs: Mapping[str, Any],
        waits: Sequence[Waits],
        view: View | None = None,
    ) -> None:
        before, shares = self.progress.step, self.progress.shares
        if not self._curves:  # Only now, since it has TensorBoard forget all that comes later.
            self._curves = actions.Summarize(self._config, before, None, shares)
            if function := self.step_function:
                self._curves.draw(lambda: tf_functions.operations_of_step(function.graph))
        self.step_function = None
        scalars = {name: value for name, value in logs.items() if isinstance(value, float)}
        steps = Steps(
            global_step=step,
            taken=step - before,
            examples=examples,
            loss=scalars.get("loss"),
            summary=b"" if self._curves.wants_summary(step) else None,
            scalars=scalars,
            waits=waits,
            view=view,
        )
        self.progress.loss = steps.loss  # A model may have none, after one that had.
        self.progress.add(steps)
        self._curves.after(steps)

    def validated(self, step: int, results: Mapping[str, Any]) -> None:
        folder = paths.eval_dir(str(self._config.model_dir), None)
        self._validation_curves = self._validation_curves or Summaries(folder)
        self._validation_curves.replace(step, as_scalars(results))

    def flush(self) -> None:
        if self._curves:
            self._curves.finish(is_cut_short=False)

    def close(self) -> None:
        if self._curves:
            self._curves.close()
        if self._validation_curves:
            self._validation_curves.close()
