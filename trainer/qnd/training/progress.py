"""A training task's progress, as log lines and as its result."""

import os
import time
from typing import Any

from qnd.contracts.config import RunConfig
from qnd.contracts.engine import Steps
from qnd.contracts.membership import View
from qnd.process import exits, logs, supervisor_link
from qnd.process.usage import meter
from qnd.training.time_shares import TimeShares
from qnd_api import variables
from qnd_api.progress import ProgressLine, attempt_tag

SECONDS_PER_LINE = 1.0


class ProgressTracker:
    def __init__(
        self, *, step: int, steps: int | None, resumed_from: int | None, config: RunConfig
    ) -> None:
        self.shares = TimeShares(list(map(str, config.cluster.trainers)) if config.is_chief else ())
        self.step = step
        self.taken = 0
        self.saves = 0
        self.loss: float | None = None
        self.checkpoint = resumed_from
        self.tasks_needed: int | None = None
        self._steps = steps
        self._resumed_from = resumed_from
        self._examples = 0
        self._view: View | None = None
        self._rate: float | None = None
        self._printed_step, self._printed_time = step, time.monotonic()
        self._record()

    def add(self, steps: Steps) -> None:
        is_first = self.taken == 0 and steps.taken > 0
        self.taken += steps.taken
        self._examples += steps.examples
        if steps.view and steps.view is not self._view:
            self._view = steps.view
            self.shares.start_over(list(steps.view.addresses))
        if steps.taken:
            self.shares.add(steps.waits)
        if steps.loss is not None:
            self.loss = steps.loss
        self.reach(steps.global_step)
        if is_first:
            supervisor_link.note_step()
            self.print()
        else:
            self.print_if_due()

    def reach(self, step: int) -> None:
        """Counts the other tasks' steps too."""
        self.step = step
        self._record()

    def saved(self, step: int) -> None:
        self.checkpoint = step
        self.saves += 1
        self._record()
        self.print()

    def print_if_due(self) -> None:
        # The last step gets one line, when it has been saved.
        if self.step != self._steps and time.monotonic() - self._printed_time >= SECONDS_PER_LINE:
            self.print()

    def print(self) -> None:
        now = time.monotonic()
        if self.step > self._printed_step and self._examples:
            # The rate of the whole job: the other tasks' batches are as large as this one's.
            examples = (self.step - self._printed_step) * self._examples / self.taken
            self._rate = examples / (now - self._printed_time)
        self._printed_step, self._printed_time = self.step, now
        state = self._state()
        if state["crashes"]:
            state["attempt"] = attempt_tag(os.environ.get(variables.ATTEMPT_ID, ""))
        state |= {"examples_per_second": self._rate, "tasks_needed": self.tasks_needed}
        meter.print_if_due()
        logs.line(ProgressLine(shares=self.shares.own, **state))

    def _record(self) -> None:
        exits.record(**self._state())

    def _state(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "steps": self._steps,
            "loss": self.loss,
            "checkpoint": self.checkpoint,
            "resumed_from": self._resumed_from,
            "crashes": supervisor_link.crashes(),
        }
