"""What the loop needs from whatever computes. The loop never sees a tensor."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from qnd.contracts.data_position import DataPosition
from qnd.contracts.membership import View

InputFn = Callable[..., Any]
Hooks = Sequence[Any]
# From a batch to what the model gets of it, and the keys of its rows.
Split = Callable[[Any], tuple[Any, Any]]
# Arrays that an evaluation has counted, and that add up over parts of the data.
MetricTotals = Mapping[str, Any]
# Is given those, or None if a metric is not known to add up. May give others to report on.
Merge = Callable[[MetricTotals | None], MetricTotals | None]
# The seconds that a task has spent so far on each of these that it can measure.
Waits = Mapping[str, float]
INPUT, EXCHANGE = "input", "exchange"


@dataclass(frozen=True, kw_only=True)
class Steps:
    """The outcome of one `Training.run`."""

    # Counts the steps of all tasks.
    global_step: int
    # These describe this task's own steps, of which there may have been none.
    taken: int = 0
    examples: int = 0
    loss: float | None = None
    # If a summary was asked for: a serialized `Summary`, and more to put in it.
    summary: bytes | None = None
    scalars: Mapping[str, float] = field(default_factory=dict)
    # This task's, and then on a leader those of the tasks that keep in step with it, by rank.
    waits: Sequence[Waits] = ()
    # Those tasks, where they can change.
    view: View | None = None
    # With `RunConfig.eval_every_epoch`: these steps have completed an epoch.
    ends_epoch: bool = False
    # No more steps will come: the input has ended, or the leader has.
    finished: bool = False
    # No more steps can come, because a peer is lost or was told to stop. The model can be saved.
    interrupted: bool = False


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """What a checkpoint will hold."""

    # Writes the model's values as a TensorFlow checkpoint with this prefix.
    write: Callable[[str], None]
    # The name of a variable that holds a NaN, if any does. It is asked after the write.
    nan_variable: Callable[[], str | None] = lambda: None
    # None for input whose position cannot be told.
    position: DataPosition | None = None
    # All that `write` writes, if this process holds it. A copy can be written as training goes on.
    values: Mapping[str, Any] = field(default_factory=dict)


class Training(Protocol):
    # The `tf.TypeSpec`s of a batch, in the input's structure.
    input_spec: Any

    @property
    def position(self) -> DataPosition | None:
        """Where the job is in its data. None for input that cannot tell."""

    def start(self, checkpoint: str | None, until: int | None) -> int:
        """Get the model ready to train up to step `until`, and return its global step.

        The leader restores the checkpoint, or initialises. Any other task waits for the leader.
        """

    def run(self, steps: int, *, summarize: bool) -> Steps:
        """Take up to this many steps, none past `until`. A summary describes the last."""

    def halt(self, *, stopping: bool) -> int:
        """Take no more steps, and return the global step. The leader lets the others' land first.

        `stopping` means that training is not over, but this task must go.
        """

    def snapshot(self) -> Snapshot: ...

    def snapshot_bytes(self) -> int:
        """About how large a snapshot's `values` are, without taking one. 0 if it has none."""

    def operations(self) -> Sequence[Any]:
        """Once it has started: those of the model's step, to be drawn."""


class Engine(Protocol):
    @property
    def only_serves(self) -> bool:
        """Whether this task just lends its devices to the others."""

    def serve(self) -> None:
        """Do that until the job ends."""

    def training(
        self, input_fn: InputFn, hooks: Hooks = (), saved: DataPosition | None = None
    ) -> AbstractContextManager[Training]:
        """The leader gives the `saved` position of the checkpoint that it will start from.

        Leaving the context without an exception ends this task's part in the job.
        """

    def evaluate(
        self,
        input_fn: InputFn,
        checkpoint: str,
        steps: int | None,
        tick: Callable[[], None],
        hooks: Hooks = (),
        merge: Merge | None = None,
    ) -> Mapping[str, Any]:
        """Metrics, `loss` and `global_step`. `tick` is called between batches, and may raise."""

    def predict(
        self, input_fn: InputFn, checkpoint: str, hooks: Hooks = (), split: Split | None = None
    ) -> Iterator[Any]:
        """Each batch's predictions, as NumPy arrays. With `split`, pairs of the keys and those."""

    def save_model(self, folder: str, checkpoint: str) -> None:
        """Write the model in its library's own format, if that has one."""

    def export(self, folder: str, checkpoint: str, receiver_fn: InputFn | None) -> None:
        """Write a SavedModel. Without `receiver_fn` it takes what the training input gave."""
