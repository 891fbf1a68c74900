"""What the loop needs from whatever computes. The loop never sees a tensor."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

InputFn = Callable[..., Any]


@dataclass(frozen=True, kw_only=True)
class Steps:
    """The outcome of one `Training.run`."""

    # Counts the steps of all tasks.
    global_step: int
    # These describe this task's own steps, of which there may have been none.
    taken: int = 0
    examples: int = 0
    loss: float | None = None
    # A serialized `Summary`.
    summary: bytes | None = None
    # No more steps will come: the input has ended, or the leader has.
    finished: bool = False


class Training(Protocol):
    def start(self, checkpoint: str | None, until: int | None) -> int:
        """Get the model ready to train up to step `until`, and return its global step.

        The leader restores the checkpoint, or initialises. Any other task waits for the leader.
        """

    def run(self, steps: int, *, summarize: bool) -> Steps:
        """Take up to this many steps, none past `until`. A summary describes the last."""

    def halt(self) -> int:
        """On the leader: let the other tasks' steps land, allow no more, return the global step."""

    def save(self, checkpoint: str) -> None: ...

    def nan_variable(self) -> str | None:
        """The name of a variable that holds a NaN, if any does."""


class Engine(Protocol):
    def serve(self) -> None:
        """Be a ps until the job ends."""

    def training(self, input_fn: InputFn) -> AbstractContextManager[Training]:
        """Leaving the context without an exception ends this task's part in the job."""

    def evaluate(
        self, input_fn: InputFn, checkpoint: str, steps: int | None, tick: Callable[[], None]
    ) -> Mapping[str, Any]:
        """Metrics, `loss` and `global_step`. `tick` is called between batches, and may raise."""
