"""What a task keeps from one call of `fit` to the next."""

from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_datasets
from qnd.fit.calls.splitter import Splitter
from qnd.fit.joining import Joining
from qnd.fit.reader import Reader
from qnd.fit.reporting import Reporter, StepCount
from qnd.fit.results.recorder import Recorder
from qnd.fit.resume.checkpoint import Checkpointer
from qnd.fit.resume.shuffles import Shuffles
from qnd.fit.settings import FitSettings
from qnd.fit.workdir.workspace import Workspace
from qnd.fit.worker_group import WorkerGroup


@dataclass(kw_only=True)
class FitContext:
    group: WorkerGroup
    joining: Joining
    splitter: Splitter
    settings: FitSettings
    workspace: Workspace
    # A digest of the script and its arguments.
    script: str
    # These two are the leader's.
    checkpointer: Checkpointer | None
    reporter: Reporter | None
    recorder: Recorder
    calls: int = 0
    # How many of them have raised an error, which the script may have caught.
    failures: int = 0
    steps: StepCount
    # Names the training that the calls so far have done. A save counts only after the same.
    lineage: str = ""
    # Whether one of them has gone on from its save, and so past what later saves came from.
    has_gone_on: bool = False
    shuffles: Shuffles = field(default_factory=Shuffles)
    # Of calls that were only replayed: input that goes on from epoch to epoch, and its reader.
    unread: list[tuple[Any, Reader]] = field(default_factory=list)

    @property
    def step(self) -> int:
        return self.steps.value

    def catch_up(self, data: Any) -> None:
        """Before an input is read: it must go on from where the replayed calls had left it."""
        for pair in [each for each in self.unread if _share_state(data, each[0])]:
            self.unread = [each for each in self.unread if each is not pair]
            with tf.init_scope():
                pair[1].use_up()

    @property
    def call_name(self) -> str:
        """An error need not come again after a restart, and then other calls get these numbers."""
        return f"{self.calls}-after-{self.failures}" if self.failures else str(self.calls)


def _share_state(one: Any, other: Any) -> bool:
    """Whether a pass over one input may change a pass over the other."""
    if not (isinstance(one, tf.data.Dataset) and isinstance(other, tf.data.Dataset)):
        return one is other
    theirs = set(map(id, tf_datasets.datasets_behind(other)))
    shared = (each for each in tf_datasets.datasets_behind(one) if id(each) in theirs)
    return any(tf_datasets.is_shuffle(x) or tf_datasets.has_other_state(x) for x in shared)
