"""Tasks, and what a runtime has seen of them, in terms that fit both pods and processes."""

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from qnd_api.progress import EvaluationLine, ProgressLine, RoundLine
from qnd_api.result import Result
from qnd_api.status import Lack
from qnd_api.usage import UsageLine


class Role(StrEnum):
    PS = "ps"
    MASTER = "master"
    WORKER = "worker"
    EVALUATOR = "evaluator"


class TaskId(NamedTuple):
    role: Role
    number: int

    @property
    def name(self) -> str:
        return f"{self.role}-{self.number}"


class Cause(NamedTuple):
    """Why something is as it is: a CamelCase word for programs and one line for people."""

    reason: str
    message: str


@dataclass(frozen=True, kw_only=True, slots=True)
class TaskState:
    """One pod or process. It is pending until it has `started` or has an `exit_code`."""

    id: TaskId
    uid: str
    attempt: int
    leads: bool
    node: str | None = None

    # Why it cannot start, if that is known.
    blocker: Cause | None = None
    lack: Lack | None = None
    queued: bool = False
    # It should be in Kueue's queue, and Kueue has not taken it.
    skipped_queue: bool = False
    # The leader has resolved the job's requirements. Each task waits until it is told the result.
    has_resolved: bool = False
    awaits_requirements: bool = False
    # What a leader has been told of the job's size.
    size: str | None = None
    started: bool = False

    exit_code: int | None = None
    exited_at: datetime | None = None
    out_of_memory: bool = False
    # Set when it was evicted for the disk space that it used itself. As for `disruption`.
    overuse: Cause | None = None
    # The program has exited, but something beside it, such as a sidecar, still runs.
    lingers: bool = False

    # Set once anyone has told it to stop: the time at which it will be killed.
    stop_deadline: datetime | None = None
    # Set when the cluster took it away. The message continues a sentence that names the task.
    disruption: Cause | None = None
    node_unreachable: bool = False

    progress: ProgressLine | None = None
    evaluation: EvaluationLine | None = None
    round: RoundLine | None = None
    usage: UsageLine | None = None
    result: Result = field(default_factory=Result)

    @property
    def name(self) -> str:
        return self.id.name

    @property
    def exited(self) -> bool:
        return self.exit_code is not None

    @property
    def running(self) -> bool:
        return self.started and not self.exited

    @property
    def stopping(self) -> bool:
        return self.stop_deadline is not None
