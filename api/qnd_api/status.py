"""What has happened to a job: a TFQndJob's `status`, which is also the planner's only memory."""

import math
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict, Field, PlainSerializer, WithJsonSchema

from qnd_api.metrics import MetricsSource, as_number, for_json
from qnd_api.model import Model

# In JSON, one that is not finite is the text "NaN", "Infinity" or "-Infinity".
Number = Annotated[
    float,
    AfterValidator(as_number),
    PlainSerializer(for_json, when_used="json"),
    WithJsonSchema({"x-kubernetes-preserve-unknown-fields": True}),
]
PRUNED = "Pruned"


class StatusModel(Model):
    # A newer release may have written the status.
    model_config = ConfigDict(extra="ignore")


class Phase(StrEnum):
    PENDING = "Pending"
    RUNNING = "Running"
    RESTARTING = "Restarting"
    SUSPENDED = "Suspended"
    SUCCEEDED = "Succeeded"
    FAILED = "Failed"


class Condition(StatusModel):
    type: str
    status: Literal["True", "False"]
    reason: str
    message: str
    last_transition_time: datetime
    observed_generation: int


class RoleCounts(StatusModel):
    desired: int = 0
    pending: int = 0
    running: int = 0
    succeeded: int = 0
    failed: int = 0


class Progress(StatusModel):
    step: int
    """The latest step."""
    steps: int | None = None
    """The step at which training will end, if that is known."""
    loss: Number | None = None
    """The latest training loss: a number, or the text NaN, Infinity or -Infinity."""
    examples_per_second: float | None = None
    """The speed of the whole job."""
    tasks_needed: int | None = None
    """Set if fewer workers would do: so many tasks would train as fast."""


class RoleUsage(StatusModel):
    """What one task of a role uses: means since the first step, and peaks over the whole job."""

    cpu: float
    """The cores that it keeps busy."""
    cpu_requested: float | None = None
    """The cores that it requests."""
    peak_memory: int
    """The most bytes that any task of the role has held."""
    memory_requested: int | None = None
    """The bytes that it requests."""
    gpu: float | None = None
    """The share of the time that its GPUs work, from 0 to 1."""
    gpus_requested: int | None = None
    """The GPUs that it requests."""
    peak_gpu_memory: int | None = None
    """The most bytes that were taken on any one GPU."""
    input: float | None = None
    """The share of the time that it waits for its input."""
    exchange: float | None = None
    """The share of the time that it waits for the other tasks."""


class Failure(StatusModel):
    pod: str
    """The pod that was blamed."""
    reason: str
    """The cause in one word, such as OOMKilled."""
    message: str
    """The cause as a sentence."""
    exit_code: int | None = None
    """The program's exit code, if it exited."""
    time: datetime
    """When it happened."""
    log_tail: str | None = None
    """The last lines of the pod's log."""


class TaskLoss(StatusModel):
    """A task that ended before its time. Without an exit code it is a disruption."""

    task: str
    reason: str
    message: str
    time: datetime
    exit_code: int | None = None
    node: str | None = None


class Incident(StatusModel):
    """Losses with one cause, or a planned restart, from the first sign until it is counted."""

    since: datetime
    blame: TaskLoss | None = None
    lost: list[str] = []
    stops_all: bool = False


class Lack(StatusModel):
    """Something of which there is too little for all of a job's tasks."""

    resource: str
    reason: str
    message: str
    quota: str | None = None
    """Its namespace and name. Without one, it is the nodes that are full."""
    per_pod: str | None = None
    """How much the quota was asked for by the pod that it refused."""
    node_selector: dict[str, str] = {}
    priority_class: str | None = None


class Shortage(StatusModel):
    """A job's place in the line for what it lacks."""

    lack: Lack
    since: datetime
    gave_back: bool = False
    behind: bool = False
    """An older job goes first."""
    passed_over: bool = False
    """Younger jobs need not wait for this one."""
    stuck_since: datetime | None = None
    rests_until: datetime | None = None
    turns: int = 0


class PlannerState(StatusModel):
    """The operator's own records. Their form may change between releases."""

    revision: str = ""
    """A digest of the spec that this attempt runs."""
    created: list[str] = []
    """Tasks of this attempt that have been seen to exist."""
    finished: list[str] = []
    stopped: list[str] = []
    """Tasks of this attempt whose going is no news: they were told to stop, or were lost."""
    replaced: list[str] = []
    """UIDs of pods whose loss has been counted and that still exist."""
    incident: Incident | None = None
    restart_cause: str | None = None
    not_before: datetime | None = None
    """The end of the back-off."""
    has_run: bool = False
    pending_since: datetime | None = None
    leader_node: str | None = None
    highest_step: int | None = None
    """What a checkpoint must pass to count as progress."""
    unreachable_since: dict[str, datetime] = {}
    """By the pod's UID."""
    shut_down: list[str] = []
    """Nodes that have ended a task with SIGTERM, unannounced, since the last progress."""
    shortage: Shortage | None = None
    crashes: dict[str, int] = {}
    """By the leader's UID: how many crashes within pods have been counted."""
    requirements_for: str | None = None
    """A digest of the parts of the spec that `requirements` were resolved for."""


class DefaultImages(StatusModel):
    """The chart's images at the time when the job was created."""

    cpu: str
    """The image for a job without GPUs."""
    gpu: str
    """The image for a job with GPUs."""


class Trial(StatusModel):
    """What a sweep's search knows of this job."""

    values: list[str] = []
    """What was drawn for it, in the form of spec.set."""
    curve: dict[str, Number] = {}
    """The goal's value at each of the first evaluations, by which the job may be pruned."""


class JobStatus(StatusModel):
    """What has happened to a job. In Python the fields are in snake case."""

    phase: Phase = Phase.PENDING
    """Where the job stands. Succeeded and Failed are final."""
    reason: str = ""
    """Why the job is in this phase, in one word."""
    message: str = ""
    """Why the job is in this phase, as a sentence."""
    conditions: list[Condition] = Field(
        default=[],
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """Running, Suspended, Succeeded and Failed, for `kubectl wait --for=condition=`."""
    observed_generation: int = 0
    """The generation of the spec that this status describes."""
    start_time: datetime | None = None
    """When the job was started or last resumed."""
    completion_time: datetime | None = None
    """When the job succeeded or failed."""
    resumed_from_step: int | None = None
    """The step of the checkpoint that training last resumed from."""
    attempt: int = 1
    """Starts at 1, and goes up each time that all pods are replaced."""
    failures: int = 0
    """Failures since the job last got further than before. These count against backoffLimit."""
    disruptions: int = 0
    """Losses that are not the program's fault, such as evictions. They have no limit."""
    restarts: int = 0
    """Recoveries from failures and disruptions over the job's whole life."""
    ready: str = ""
    """Running tasks out of all tasks."""
    roles: dict[str, RoleCounts] = {}
    """For each role, how many tasks are desired, pending, running, succeeded and failed."""
    progress: Progress | None = None
    """What the leader last reported."""
    checkpoint_step: int | None = None
    """The step of the newest checkpoint."""
    metrics: dict[str, Number] | None = None
    """The last evaluation's results, and at the end those of the job's result. At most 32."""
    metrics_step: int | None = None
    """The step that the metrics describe."""
    metrics_source: MetricsSource | None = None
    trial: Trial | None = None
    usage: dict[str, RoleUsage] | None = None
    """By role, what a task uses beside what it requests."""
    advice: str | None = None
    """What would make the job faster, cheaper or safer, where its figures are clear."""
    last_failure: Failure | None = None
    """The latest failure, which is kept after its pod is gone."""
    requirements: list[str] | None = None
    """The packages that spec.pip has added to the image's, as `pip freeze` lists them."""
    default_images: DefaultImages | None = None
    # Stored jobs have it under this name.
    planner_state: PlannerState = Field(default_factory=PlannerState, alias="ledger")

    @property
    def restart_cause(self) -> str:
        """Of the latest restart. One in place is over as soon as it is known of."""
        failure = self.last_failure.message if self.last_failure else "a task was lost"
        return self.planner_state.restart_cause or failure

    @property
    def has_diverged(self) -> bool:
        """Whether the loss of its result is not finite."""
        loss = self.progress.loss if self.progress else None
        return not math.isfinite((self.metrics or {}).get("loss", loss) or 0)

    @property
    def ended(self) -> bool:
        return self.phase in (Phase.SUCCEEDED, Phase.FAILED)
