"""Each task's command and environment, the same for pods and for local processes."""

import json
import math
import re
import zlib
from collections import Counter
from collections.abc import Callable, Mapping

from qnd_api import assignments, fit, names, records, supervision, topology, variables, versions
from qnd_api.assignments import Target
from qnd_api.fit import runs_fit
from qnd_api.gpus import DEFAULT_RESOURCE, gpu_limits
from qnd_api.job import TFQndJob
from qnd_api.merging import merge
from qnd_api.model import Json
from qnd_api.quantities import parse_quantity
from qnd_api.spec import JobSpec
from qnd_api.tasks import Role, TaskId
from qnd_api.usage import MeterSettings


def escape(text: str) -> str:
    """Protect text from the `$(VARIABLE)` expansion that a container's words undergo."""
    return re.sub(r"\$(?=[$(])", "$$", text)


def expand(text: str, environment: Mapping[str, str]) -> str:
    """Expand `$(VARIABLE)` and `$$` as the kubelet does."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)",
        lambda match: "$" if match[1] is None else environment.get(match[1], match[0]),
        text,
    )


def user_template(spec: JobSpec, role: Role) -> Json:
    """All that the user said of a role's pods: the spec's fields, then both templates."""
    tasks = spec.role(role)
    container = {
        "name": names.CONTAINER,
        "image": spec.image,
        "command": spec.command,
        "args": spec.args,
        "env": [variable.to_json() for variable in spec.env],
        "envFrom": [source.to_json() for source in spec.env_from],
        "resources": tasks.resources and tasks.resources.to_short_json(),
    }
    return merge(
        {"spec": {"containers": [{field: value for field, value in container.items() if value}]}},
        *(template.to_short_json() for template in (spec.template, tasks.template) if template),
    )


def trainer_container(pod: Json) -> Json:
    containers: list[Json] = pod["spec"]["containers"]
    return next(container for container in containers if container["name"] == names.CONTAINER)


def leader_container(spec: JobSpec) -> Json:
    return trainer_container(user_template(spec, spec.leader.role))


def gets_flags(spec: JobSpec, container: Json) -> bool:
    """An ordinary Keras script has only its own arguments, whatever `injectFlags` says."""
    return spec.inject_flags and not runs_fit(container)


def uses_trainer(spec: JobSpec, container: Json) -> bool:
    return spec.inject_flags or runs_fit(container)


def pip_bounds(spec: JobSpec) -> str:
    """What `spec.pip` must stay within. A program without qnd may have any TensorFlow."""
    return " ".join(versions.bounds()) if uses_trainer(spec, leader_container(spec)) else ""


def flag_value(container: Json, flag: str) -> str | None:
    """The value that the user gave a flag, also inside a shell's `-c` text."""
    words = [*container.get("command", []), *container.get("args", [])]
    values = re.findall(rf"(?:^|[\0\s])--{flag}(?:[=\0]([^\0]*)|\s+(\S*))", "\0".join(words))
    return "".join(values[-1]) if values else None


class Launcher:
    """Completes the user's container for each task of the job's current attempt."""

    def __init__(
        self, job: TFQndJob, *, address_of: Callable[[TaskId], str], output_dir: str
    ) -> None:
        self._job = job
        self._output_dir = output_dir
        self._has_several_trainers = _may_have_several_trainers(job.spec)
        self._hosts: dict[str, list[str]] = {}
        for task in job.spec.training_tasks:
            self._hosts.setdefault(task.role.value, []).append(address_of(task))

    def complete(self, container: Json, task: TaskId, *, result_file: str) -> Json:
        container = with_assignments(self._job, container, task.role)
        flags = self._flags(container, task) if gets_flags(self._job.spec, container) else {}
        args = container.get("args", []) + [
            escape(f"--{flag}={value}")
            for flag, value in flags.items()
            if value is not None and flag_value(container, flag) is None
        ]
        own = container.get("env", [])
        taken = {variable.get("name") for variable in own}
        # Ours come first, so that the user's variables can refer to them.
        env = [
            {"name": name, "value": escape(value)}
            for name, value in self._variables(container, task, result_file).items()
            if name not in taken
        ]
        completed = container | {"args": args, "env": env + own}
        if self._job.spec.restarts_in_place and task.role != Role.EVALUATOR:
            completed["command"] = supervision.supervised(container["command"])
        return completed

    def _flags(self, container: Json, task: TaskId) -> dict[str, object]:
        has_peers = len(self._job.spec.tasks) > 1
        flags = topology.flags(self._hosts, task.role.value, task.number) if has_peers else {}
        return flags | {"output_dir": self._output_dir, "num_cores": _cores(container)}

    def _variables(self, container: Json, task: TaskId, result_file: str) -> dict[str, str]:
        job, spec = self._job, self._job.spec
        found = {
            variables.RESULT_FILE: result_file,
            variables.ATTEMPT_ID: variables.attempt_id(job.metadata.uid, job.status.attempt),
            # Not the user's --output_dir, which may be shell text, or refer to this variable.
            variables.OUTPUT_DIR: self._output_dir,
            variables.IS_LEADER: str(int(task == spec.leader)),
        }
        if uses_trainer(spec, container):
            found[variables.METER] = self._meter_settings(container, task).encode()
        if task == spec.leader:
            found[variables.ORIGIN] = json.dumps(_origin(job, container))
        if job.metadata.annotations.get(names.RESUME_ANNOTATION) == "true":
            found[variables.RESUME] = "1"
        if job.assignments:
            found[variables.SET] = json.dumps(list(map(str, job.assignments)))
        if sweep := sweep_of(job):
            found[variables.SEED] = str(zlib.crc32(sweep.encode()) >> 1)
        if len(spec.tasks) > 1:
            found[variables.TF_CONFIG] = topology.tf_config(self._hosts, task.role, task.number)
        if spec.restarts_in_place:
            found[variables.GENERATION] = str(job.status.restarts)
        if spec.worker.min_replicas is not None:
            found[variables.MIN_WORKERS] = str(spec.min_workers)
        if spec.evaluator.replicas:
            found[variables.HAS_EVALUATOR] = "1"
        if gpus := spec.role(task.role).gpus or sum(gpu_limits(container).values()):
            found[variables.GPUS] = str(gpus)
        if runs_fit(container) and self._has_several_trainers:
            found[variables.SEVERAL_TRAINERS] = "1"
        if disk := container.get("resources", {}).get("limits", {}).get("ephemeral-storage"):
            found[variables.CACHE_SIZE] = str(int(parse_quantity(disk) / 2))
        if runs_fit(container) and (cores := _cores(container)):
            found |= dict.fromkeys(_THREAD_VARIABLES, str(cores))
        return found

    def _meter_settings(self, container: Json, task: TaskId) -> MeterSettings:
        spec, resources = self._job.spec, container.get("resources", {})
        # A limit alone is also the request.
        requests = resources.get("limits", {}) | resources.get("requests", {})
        return MeterSettings(
            task=task.name,
            tasks=len(spec.tasks),
            leader=self._hosts[spec.leader.role.value][0] if len(spec.tasks) > 1 else None,
            cpu_requested=float(parse_quantity(requests.get("cpu", 0))),
            memory_requested=int(parse_quantity(requests.get("memory", 0))),
        )


def sweep_of(job: TFQndJob) -> str | None:
    return job.spec.sweep.name if job.spec.sweep else job.metadata.labels.get(names.SWEEP_LABEL)


def with_assignments(job: TFQndJob, container: Json, role: Role) -> Json:
    if not (given := job.assignments):
        return container
    words = [escape(each.word) for each in given if each.word]
    values = {each.name: escape(each.value) for each in given if each.target == Target.VARIABLE}
    others = [each for each in container.get("env", []) if each.get("name") not in values]
    changed: Json = container | {
        "args": container.get("args", []) + words,
        "env": [{"name": name, "value": value} for name, value in values.items()] + others,
    }
    has_constants = any(each.target == Target.CONSTANT for each in given)
    if runs_fit(container):
        return _marked(changed) if has_constants else changed
    # Another image may have no qnd, or one from before there was a runner.
    is_ours = "image" not in trainer_container(user_template(job.spec, role))
    if not (is_ours or job.spec.inject_runtime or has_constants):
        return changed
    command, args = changed.get("command", []), changed["args"]
    # With no script, the runner says why it cannot set a constant.
    refusal = {"command": ["python", "-m", assignments.RUNNER, "--"]} if has_constants else {}
    return changed | (supervision.run_by(assignments.RUNNER, command, args) or refusal)


def _marked(container: Json) -> Json:
    """So that an image's older qnd fails, where it would train with the script's own values."""
    for field in ("command", "args"):
        if fit.MODULE in (words := container.get(field, [])):
            at = words.index(fit.MODULE) + 1
            return container | {field: [*words[:at], assignments.MARK, *words[at:]]}
    return container


def _may_have_several_trainers(spec: JobSpec) -> bool:
    """A wrong yes costs a `--fit` job only its survivors, so a value that is not known counts."""
    for role, gpus in gpu_counts(spec).items():
        env = trainer_container(user_template(spec, role)).get("env", [])
        given = {variable.get("name"): variable.get("value") for variable in env}
        count = given.get(variables.TRAINERS, given.get(variables.GPUS, str(gpus)))
        if count not in ("0", "1"):
            return True
    return False


def origin_of(annotations: Mapping[str, str]) -> Json:
    return records.parse(annotations.get(names.ORIGIN_ANNOTATION, "")[:_MAX_ORIGIN]) or {}


def _origin(job: TFQndJob, container: Json) -> Json:
    tasks = Counter(task.role.value for task in job.spec.tasks)
    own = {"job": job.metadata.name, "tasks": tasks, "image": container.get("image")}
    if job.status.trial and job.status.trial.values:
        own["sweep"] = {each.label: each.value for each in job.assignments}
    return origin_of(job.metadata.annotations) | own


# A variable may not pass 128 KiB.
_MAX_ORIGIN = 10_000
# What --num_cores sets. Without them TensorFlow starts a thread for each core of the node.
_THREAD_VARIABLES = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS")


def _cores(container: Json) -> int | None:
    limit = container.get("resources", {}).get("limits", {}).get("cpu")
    return None if limit is None else math.ceil(parse_quantity(limit))


def gpus_by_resource(spec: JobSpec, role: Role, resource: str = DEFAULT_RESOURCE) -> dict[str, int]:
    """Of one task, through `gpus` or `resources`. `resource` is what `gpus` stands for."""
    if count := spec.role(role).gpus:
        return {resource: count}
    return gpu_limits(trainer_container(user_template(spec, role)), resource)


def gpu_counts(spec: JobSpec) -> dict[Role, int]:
    """For each task of each role that has tasks."""
    roles = dict.fromkeys(task.role for task in spec.tasks)
    return {role: sum(gpus_by_resource(spec, role).values()) for role in roles}
