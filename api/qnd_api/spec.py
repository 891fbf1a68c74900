"""What a user asks for: a TFQndJob's `spec`."""

import hashlib
import json
from collections.abc import Collection
from functools import cached_property
from typing import Annotated, Literal

from pydantic import Field, StrictBool

from qnd_api import assignments, names, quantities
from qnd_api.containers import EnvFrom, EnvVar, ObjectName, PodTemplate, Resources
from qnd_api.fit import runs_fit
from qnd_api.model import CheckedModel, Model, Rule
from qnd_api.supervision import is_python
from qnd_api.tasks import Role, TaskId

# One environment string may not pass 128 KiB, and TF_CONFIG lists every task.
MAX_TASKS = 500
MAX_SECONDS = 2**31 - 1
DEFAULT_STORAGE = "10Gi"

Seconds = Annotated[int, Field(strict=True, ge=1, le=MAX_SECONDS)]
SubPath = Annotated[
    str,
    # Relative, and no part is `..`.
    Field(max_length=1024, pattern=r"^((\.|\.?[^./][^/]*|\.\.[^/]+)(/+|$))+$"),
]


class Tasks(Model):
    """The tasks of one role."""

    replicas: int = Field(default=0, strict=True, ge=0, le=MAX_TASKS)
    """The number of tasks."""
    gpus: int = Field(default=0, strict=True, ge=0, le=1024)
    """GPUs for each task."""
    resources: Resources | None = None
    """CPU, memory and other resources for each task, as in a container."""
    template: PodTemplate | None = None
    """A pod template for this role, merged over the job's."""


class Master(Tasks):
    """The task that trains, saves and evaluates. With 0 replicas, worker 0 leads."""

    replicas: int = Field(default=1, strict=True, ge=0, le=1)
    """1, or 0 for a job that has no master."""


class Workers(Tasks, CheckedModel):
    """Tasks that only train."""

    rules = (
        Rule(
            "minReplicas may not be more than replicas",
            "!has(self.minReplicas) || self.minReplicas <= self.replicas",
            lambda self: (self.min_replicas or 0) <= self.replicas,
        ),
    )

    min_replicas: int | None = Field(default=None, strict=True, ge=0, le=MAX_TASKS)
    """Train as soon and as long as this many workers are there. Implies restartInPlace."""


class Evaluator(Tasks):
    """A task that evaluates checkpoints in the master's place."""

    replicas: int = Field(default=0, strict=True, ge=0, le=1)
    """1 for an evaluator, or 0 to let the leader evaluate."""


StoreUrl = Annotated[str, Field(max_length=2048, pattern=r"^(s3|gs|az)://[A-Za-z0-9._-]+(/.*)?$")]


class DataMount(CheckedModel):
    rules = (
        Rule(
            "set claimName, with subPath if need be, or url",
            "has(self.url) ? !has(self.claimName) && !has(self.subPath) : has(self.claimName)",
            lambda self: not (self.claim_name or self.sub_path) if self.url else self.claim_name,
        ),
    )

    claim_name: ObjectName | None = None
    """The PersistentVolumeClaim to mount."""
    url: StoreUrl | None = None
    """A folder, an object or a glob in a store. Each task gets a copy before it starts."""
    mount_path: str = Field(max_length=1024, pattern=r"^/.+$")
    """Where the data appears in each task."""
    sub_path: SubPath | None = None
    """Mount only this folder of the claim."""
    read_only: StrictBool = True
    """Whether the claim is mounted read-only."""


class Code(CheckedModel):
    """The files that become the working directory, /workspace. The image needs sh and tar."""

    rules = (
        Rule(
            "set configMapName, or url and sha256",
            "has(self.url) == has(self.sha256) && has(self.url) != has(self.configMapName)",
            lambda self: bool(self.url) == bool(self.sha256) != bool(self.config_map_name),
        ),
    )

    config_map_name: ObjectName | None = None
    """A ConfigMap that holds the files, or code.tar.gz."""
    url: StoreUrl | None = None
    """A .tar.gz in a store."""
    sha256: str | None = Field(default=None, max_length=64, pattern=r"^[0-9a-f]{64}$")
    """The digest of the archive at url. Each pod checks it before unpacking."""


_FIXED_OUTPUT_FIELDS = ("storageClassName", "accessModes", "claimName", "subPath", "url")


def _unchanged(field: str) -> str:
    new, old = f"self.{field}", f"oldSelf.{field}"
    return f"has({new}) == has({old}) && (!has({new}) || {new} == {old})"


def _ephemeral(of: str) -> str:
    # The API server tries the rules on the default `{}` before it fills that in.
    return f"(has({of}.ephemeral) && {of}.ephemeral)"


def _storage(of: str) -> str:
    return f"quantity(has({of}.storage) ? {of}.storage : '{DEFAULT_STORAGE}')"


def _has_one_output(output: "Output") -> bool:
    new_claim = output.storage or output.storage_class_name or output.access_modes
    return sum(map(bool, (new_claim, output.claim_name, output.url, output.ephemeral))) <= 1


class Output(CheckedModel):
    """Where checkpoints and summaries go. By default a new 10Gi claim that outlives the job."""

    rules = (
        Rule(
            "set only one of storage (with storageClassName, accessModes), claimName, url,"
            " ephemeral",
            "[has(self.storage) || has(self.storageClassName) || has(self.accessModes),"
            f" has(self.claimName), has(self.url), {_ephemeral('self')}]"
            ".filter(x, x).size() <= 1",
            _has_one_output,
        ),
        Rule(
            "subPath needs claimName",
            "!has(self.subPath) || has(self.claimName)",
            lambda self: self.claim_name or not self.sub_path,
        ),
        Rule(
            "output cannot change, except that storage may grow",
            " && ".join(map(_unchanged, _FIXED_OUTPUT_FIELDS))
            + f" && {_ephemeral('self')} == {_ephemeral('oldSelf')}",
        ),
        Rule("storage cannot shrink", f"!{_storage('self')}.isLessThan({_storage('oldSelf')})"),
    )

    storage: str | None = Field(default=None, max_length=32, pattern=quantities.PATTERN)
    """The size of the new claim `<job>-output`. It may grow later."""
    storage_class_name: ObjectName | None = None
    """The StorageClass of the new claim. By default the cluster's."""
    access_modes: list[Literal["ReadWriteOnce", "ReadWriteMany"]] | None = Field(
        default=None, min_length=1, max_length=2
    )
    """The access modes of the new claim. By default ReadWriteOnce."""
    claim_name: ObjectName | None = None
    """A claim that exists already."""
    sub_path: SubPath | None = None
    """Use only this folder of the claim in claimName."""
    url: str | None = Field(default=None, max_length=2048, pattern=r"^[a-z][a-z0-9+.-]*://.+$")
    """A folder at an s3://, gs:// or az:// URL, or a location that TensorFlow can write to."""
    ephemeral: StrictBool = False
    """Keep the output only as long as the leader's pod. A restart then begins at step 0."""

    @property
    def makes_claim(self) -> bool:
        return not (self.claim_name or self.url or self.ephemeral)


class TensorBoard(Model):
    """A Deployment and a Service named `<job>-tensorboard` that show the output."""

    enabled: StrictBool = False
    """It can be turned on at any time, also after the job has ended."""


class RunPolicy(Model):
    """How the job recovers and ends."""

    restart_policy: Literal["OnTransientFailure", "OnFailure", "Never"] = "OnTransientFailure"
    """Which exits the job recovers from: signals and exit code 75 (OnTransientFailure), all
    (OnFailure), or none. With Never, a disruption fails the job too."""
    backoff_limit: int = Field(default=6, strict=True, ge=0, le=1_000_000)
    """How many failures the job recovers from without getting further than before."""
    restart_in_place: StrictBool | None = None
    """Replace only a lost pod, and restart a crashed trainer in its pod. The image needs qnd,
    or injectRuntime. By default it is on if the command is `python -m qnd.fit`, or is `python`
    in a job with several tasks, qnd's flags and no ps."""
    node_lost_seconds: int = Field(default=30, strict=True, ge=0, le=MAX_SECONDS)
    """How long a task's node may be unreachable before the task counts as lost."""
    clean_pod_policy: Literal["Running", "All", "None"] = "Running"
    """Which pods are deleted when the job has ended."""
    active_deadline_seconds: Seconds | None = None
    """Fail this long after the job was started or last resumed."""
    pending_timeout_seconds: Seconds | None = None
    """Fail if the first start takes this long. Time in a queue does not count."""
    ttl_seconds_after_finished: int | None = Field(default=None, strict=True, ge=0, le=MAX_SECONDS)
    """Delete the job this long after it has ended."""


class Scheduling(CheckedModel):
    """How the job's pods are scheduled."""

    rules = (
        Rule(
            "gang: Kueue needs a queue",
            "has(self.queue) || self.?gang.orValue('') != 'Kueue'",
            lambda self: self.queue or self.gang != "Kueue",
        ),
        Rule(
            "queue needs gang: Volcano or Kueue",
            "!has(self.queue) || self.?gang.orValue('') in ['Volcano', 'Kueue']",
            lambda self: not self.queue or self.gang in ("Volcano", "Kueue"),
        ),
    )

    gang: Literal["Coscheduling", "Volcano", "Kueue"] | None = None
    """The scheduler that starts all training tasks together or not at all."""
    queue: ObjectName | None = None
    """The queue to wait in. Kueue needs one, and Volcano may have one."""
    priority_class_name: ObjectName | None = None
    """The PriorityClass of all tasks."""


class SearchAxis(CheckedModel):
    """One thing that a search draws: from values, or from a range."""

    rules = (
        Rule(
            "give values, or else low and a higher high",
            "has(self.values) ? !has(self.low) && !has(self.high)"
            " : has(self.low) && has(self.high) && self.low < self.high",
            lambda self: (
                self.low is None and self.high is None
                if self.values
                else None not in (self.low, self.high) and self.low < self.high
            ),
        ),
        Rule(
            "log needs a low above 0",
            "!self.log || !has(self.low) || self.low > 0.0",
            lambda self: not self.log or self.low is None or self.low > 0,
        ),
    )

    name: str = Field(max_length=256, pattern=assignments.PATTERN.removesuffix("=") + "$")
    """As in spec.set."""
    values: list[str] | None = Field(default=None, min_length=1, max_length=1024)
    """The values to choose among."""
    low: float | None = Field(default=None, allow_inf_nan=False)
    """The lowest value to draw."""
    high: float | None = Field(default=None, allow_inf_nan=False)
    """The highest value to draw."""
    log: StrictBool = False
    """Draw evenly on a logarithmic scale."""
    integer: StrictBool = False
    """Draw whole numbers."""


class SweepSpec(CheckedModel):
    """Makes the job a trial of a sweep."""

    rules = (
        Rule(
            "search and prune need a goal",
            "has(self.goal) || !(has(self.search) || self.?prune.orValue(false))",
            lambda self: self.goal or not (self.search or self.prune),
        ),
    )

    name: ObjectName
    """Jobs of a namespace with the same name here form one sweep."""
    max_parallel: int = Field(strict=True, ge=1, le=1_000_000)
    """The job waits while this many jobs of the sweep run, or are older and wait."""
    goal: str | None = Field(default=None, max_length=67, pattern=r"^(min|max):\S+$")
    """min:METRIC or max:METRIC. A job that ends without that metric fails."""
    search: list[SearchAxis] | None = Field(default=None, min_length=1, max_length=32)
    """Drawn into status.trial.values when the job's turn comes, from the results so far."""
    prune: StrictBool | None = None
    """End the job early if it falls behind the median of those that have ended."""


def _has_distinct_mounts(spec: "JobSpec") -> bool:
    paths = [*(mount.mount_path for mount in spec.data), "/output", "/workspace"]
    return len(set(paths)) == len(paths)


class JobSpec(CheckedModel):
    """The program to run, the tasks that run it, and their data."""

    rules = (
        Rule(
            "set command, or an image that has its own",
            "has(self.command) || has(self.image)",
            lambda self: self.command or self.image,
        ),
        Rule(
            "master.replicas: 0 needs worker.replicas of at least 1",
            "self.master.replicas + self.worker.replicas > 0",
            lambda self: self.master.replicas + self.worker.replicas > 0,
        ),
        Rule(
            "restartInPlace and minReplicas need a command",
            "has(self.command) || !(self.runPolicy.?restartInPlace.orValue(false)"
            " || has(self.worker.minReplicas))",
            lambda self: self.command or not self.restarts_in_place,
        ),
        Rule(
            "injectRuntime needs a command",
            "has(self.command) || !self.injectRuntime",
            lambda self: self.command or not self.inject_runtime,
        ),
        Rule(
            "gang: Kueue admits all tasks or none, so it cannot go with minReplicas",
            "!has(self.worker.minReplicas) || self.scheduling.?gang.orValue('') != 'Kueue'",
            lambda self: self.worker.min_replicas is None or self.scheduling.gang != "Kueue",
        ),
        Rule(
            f"the replicas of master, worker, ps and evaluator may add up to at most {MAX_TASKS}",
            " + ".join(f"self.{role}.replicas" for role in Role) + f" <= {MAX_TASKS}",
            lambda self: sum(self.role(role).replicas for role in Role) <= MAX_TASKS,
        ),
        Rule(
            "evaluator and tensorboard cannot read an output that is ephemeral",
            "!self.output.ephemeral || (self.evaluator.replicas == 0 && !self.tensorboard.enabled)",
            lambda self: (
                not (
                    self.output.ephemeral and (self.evaluator.replicas or self.tensorboard.enabled)
                )
            ),
        ),
        Rule(
            "each mountPath in data must differ from the others, from /output and from /workspace",
            "!has(self.data) || self.data.all(a, !(a.mountPath in ['/output', '/workspace'])"
            " && self.data.exists_one(b, a.mountPath == b.mountPath))",
            _has_distinct_mounts,
        ),
    )

    image: str | None = Field(default=None, max_length=1024, pattern=r"^\S+$")
    """By default the chart's trainer image, or its GPU image if any role has gpus."""
    command: list[str] | None = Field(default=None, min_length=1)
    """The program, as in a container. Without it, the image's own runs."""
    args: list[str] = []
    """The program's arguments. qnd's flags follow them, unless injectFlags is false."""
    set: list[Annotated[str, Field(pattern=assignments.PATTERN)]] = Field(
        default=[], max_length=256
    )
    """Values for the program: NAME=VALUE for a top-level constant, --FLAG=VALUE, env:NAME=VALUE
    or arg:KEY=VALUE. The job fails if the program never reads one."""
    env: list[EnvVar] = Field(default=[], max_length=1024)
    """Environment variables, as in a container."""
    env_from: list[EnvFrom] = []
    """Secrets and ConfigMaps to take variables from, as in a container."""
    data: list[DataMount] = Field(default=[], max_length=32)
    """Claims to mount in every task, and data to copy there from a store."""
    code: Code | None = None
    pip: list[str] = []
    """Arguments to `pip install`, which runs before each task starts. The leader resolves them
    once, and all tasks and attempts get the versions in status.requirements."""
    output: Output = Output()
    master: Master = Master()
    worker: Workers = Workers()
    ps: Tasks = Tasks()
    """Parameter servers, which hold the variables."""
    evaluator: Evaluator = Evaluator()
    template: PodTemplate | None = None
    """A partial pod for all roles. The container named `trainer` runs the task."""
    tensorboard: TensorBoard = TensorBoard()
    inject_flags: StrictBool = True
    """If false, tasks get TF_CONFIG but no flags: for programs that do not take qnd's flags."""
    inject_runtime: StrictBool = False
    """Bring qnd into an image that has Python and TensorFlow, but no qnd."""
    network_policy: StrictBool = True
    """Let only the job's own pods reach its tasks and TensorBoard."""
    suspend: StrictBool = False
    """Save and stop all tasks until this is false again."""
    run_policy: RunPolicy = RunPolicy()
    scheduling: Scheduling = Scheduling()
    sweep: SweepSpec | None = None

    def role(self, role: Role) -> Tasks:
        tasks: Tasks = getattr(self, role.value)
        return tasks

    @cached_property
    def tasks(self) -> list[TaskId]:
        """All tasks, in the order in which they are best started."""
        return [TaskId(role, index) for role in Role for index in range(self.role(role).replicas)]

    @cached_property
    def training_tasks(self) -> list[TaskId]:
        return [task for task in self.tasks if task.role != Role.EVALUATOR]

    @property
    def data_claims(self) -> list[str]:
        return list(dict.fromkeys(mount.claim_name for mount in self.data if mount.claim_name))

    @property
    def restarts_in_place(self) -> bool:
        is_chosen = self.run_policy.restart_in_place
        if is_chosen is None:
            program = {"command": self.command or (), "args": self.args}
            is_chosen = self._is_all_reduce or (self._knows_its_python and runs_fit(program))
        return is_chosen or self.worker.min_replicas is not None

    @property
    def _is_all_reduce(self) -> bool:
        """By a Python program that takes qnd's flags, and so has qnd."""
        has_qnd = self.inject_flags and self.command and is_python(self.command[0])
        return bool(has_qnd and not self.ps.replicas and len(self.training_tasks) > 1)

    @property
    def _knows_its_python(self) -> bool:
        """A supervisor needs the one with qnd, and a shell in a user's image may choose any."""
        templates = [self.template, *(self.role(role).template for role in Role)]
        containers = (c for t in templates if t and t.spec for c in t.spec.containers or ())
        has_image = self.image or any(c.image for c in containers if c.name == names.CONTAINER)
        return bool(self.command and (is_python(self.command[0]) or not has_image))

    @property
    def resizes_in_place(self) -> bool:
        """Whether the number of workers can change while the other pods stay."""
        # A task that has started alone has no secret, and listens for nobody.
        has_peers = self.worker.replicas > 0 and len(self.training_tasks) > 1
        return self.restarts_in_place and has_peers and not self.scheduling.gang

    @property
    def size(self) -> str:
        """What the leader's supervisor is told of it."""
        fewest = None if self.worker.min_replicas is None else self.min_workers
        return json.dumps({"workers": self.worker.replicas, "min_workers": fewest})

    @property
    def min_workers(self) -> int:
        """The leader among them, if it is a worker."""
        fewest = self.worker.min_replicas
        return self.worker.replicas if fewest is None else max(fewest, not self.master.replicas)

    @cached_property
    def fewest_tasks(self) -> list[TaskId]:
        """A smallest set of tasks that can train."""
        tasks = self.training_tasks
        return [t for t in tasks if t.role != Role.WORKER or t.number < self.min_workers]

    def can_train_with(self, names: Collection[str]) -> bool:
        present = [task for task in self.training_tasks if task.name in names]
        workers = sum(task.role == Role.WORKER for task in present)
        others = self.master.replicas + self.ps.replicas
        has_all_others = len(present) - workers == others and self.leader.name in names
        return has_all_others and workers >= self.min_workers

    @property
    def leader(self) -> TaskId:
        return TaskId(Role.MASTER if self.master.replicas else Role.WORKER, 0)

    @cached_property
    def revision(self) -> str:
        """A digest of all that shapes the pods. Running jobs restart if a release changes it."""
        ignored = {"suspend", "runPolicy", "tensorboard", "networkPolicy", "output", "sweep"}
        ignored |= {role.value for role in Role if self.role(role).replicas == 0}
        fields = {k: v for k, v in self.to_short_json().items() if k not in ignored}
        if self.restarts_in_place:
            fields["restartInPlace"] = True
        if self.resizes_in_place:
            sizes = ("replicas", "minReplicas")
            fields["worker"] = {k: v for k, v in fields["worker"].items() if k not in sizes}
        text = json.dumps([fields, self.master.replicas], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]
