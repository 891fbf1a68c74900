"""How the journal of the script's own loop is saved."""

import functools
from collections.abc import Callable
from typing import IO, Any, NoReturn

from qnd.fit import ending
from qnd.fit.reporting import Reporter, StepCount
from qnd.fit.resume.checkpoint import Checkpointer
from qnd.process import logs
from qnd.process.errors import StalledError


class LoopSaves:
    """The leader's `LoopKeeper`. The loop's steps count as `fit`'s do."""

    def __init__(self, checkpointer: Checkpointer, reporter: Reporter, steps: StepCount) -> None:
        self._checkpointer, self._reporter, self._steps = checkpointer, reporter, steps

    def note_step_function(self, function: Any) -> None:
        self._reporter.step_function = function

    def stepped(self) -> None:
        self._reporter.stepped(self._steps.value, 0, {}, ())

    def resumed(self, *, is_saved: bool) -> None:
        logs.say(f"the script's own loop goes on from step {self._steps.value}")
        self._reporter.resumed(self._steps.value, None, is_saved=is_saved)

    def is_save_due(self) -> bool:
        return self._checkpointer.schedule.is_due(self._steps.value)

    def save(self, write: Callable[[], IO[bytes]]) -> None:
        report = functools.partial(self._reporter.progress.saved, self._steps.value)
        self._checkpointer.save_loop(self._steps.value, write, report)

    def start_again(self) -> NoReturn:
        self._checkpointer.schedule.wait()
        self._checkpointer.run.note_loop(None)
        ending.end(
            StalledError(
                "the script's own loop has not repeated what it did before the restart, so it "
                "starts again from the script's top. To have it resumed, give its data a seed"
            )
        )
