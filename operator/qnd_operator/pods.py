"""Builds the pods of one attempt."""

from qnd_api import injection, names
from qnd_api.gpus import gpu_limits
from qnd_api.job import TFQndJob
from qnd_api.launch import Launcher, trainer_container, user_template, uses_trainer
from qnd_api.merging import merge
from qnd_api.model import Json
from qnd_api.tasks import Role, TaskId
from qnd_operator import log_keeping, peers, placement, requirements, volumes
from qnd_operator.init_containers import prepare
from qnd_operator.rendering import render
from qnd_operator.settings import Settings

# Only for our own image, which is known to run this way.
_RESTRICTED = {
    "runAsNonRoot": True,
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}


class PodBuilder:
    def __init__(self, job: TFQndJob, settings: Settings, disks: volumes.Disks) -> None:
        self._job, self._settings, self._disks = job, settings, disks
        self._launcher = Launcher(
            job,
            address_of=lambda task: f"{self._host(task)}:{names.TASK_PORT}",
            output_dir=volumes.output_dir(job),
        )
        self._bases: dict[tuple[Role, bool], Json] = {}

    def build(self, task: TaskId) -> Json:
        job = self._job
        kind = (task.role, task == job.spec.leader)
        if kind not in self._bases:
            self._bases[kind] = self._base(*kind)
        identity = render(
            "pod",
            job,
            task=task,
            pod_name=job.pod_name(task.name),
            attempt=job.status.attempt,
            gang=self._gang(task.role),
        )
        pod = merge(self._bases[kind], identity)
        trainer = trainer_container(pod)
        result_file = trainer.get("terminationMessagePath", "/dev/termination-log")
        completed = self._launcher.complete(trainer, task, result_file=result_file)
        leader = self._host(job.spec.leader)
        completed = log_keeping.kept(completed, job, task, self._disks, leader)
        if self._injects(trainer):
            completed["command"] = injection.entering(completed["command"])
        pod["spec"]["containers"] = [
            completed if container is trainer else container
            for container in pod["spec"]["containers"]
        ]
        return pod

    def _host(self, task: TaskId) -> str:
        metadata = self._job.metadata
        return f"{self._job.pod_name(task.name)}.{metadata.name}.{metadata.namespace}.svc"

    def _injects(self, trainer: Json) -> bool:
        ours = self._job.status.default_images
        assert ours is not None
        return self._job.spec.inject_runtime and trainer["image"] not in (ours.cpu, ours.gpu)

    def _gang(self, role: Role) -> str | None:
        return None if role == Role.EVALUATOR else self._job.spec.scheduling.gang

    def _base(self, role: Role, leads: bool) -> Json:
        """All that the pods of one role share."""
        job, settings = self._job, self._settings
        user = _with_resources(job, settings, role)
        trainer = trainer_container(user)
        gpus = gpu_limits(trainer, settings.gpu_resource)
        defaults = render(
            "pod_defaults",
            job,
            leads=leads,
            has_gpus=bool(gpus),
            uses_trainer=uses_trainer(job.spec, trainer),
            uses_host_pids=user["spec"].get("hostPID"),
            gang=self._gang(role),
            **account_values(user, settings),
        )
        image = image_fields(job, settings, trainer.get("image"))
        evaluates = role == Role.EVALUATOR
        shared = self._disks.output_is_shared
        mounts = volumes.task_volumes(job, sees_output=leads or evaluates or shared)
        pod = merge(defaults, _container(image), mounts, peers.pod_fields(job, leads=leads), user)
        if gpus:
            # Nodes with MIG slices are tainted with the name of the whole GPU.
            pod = placement.tolerating_gpus(pod, [settings.gpu_resource, *gpus])
        if evaluates and volumes.output_claim_name(job) and not shared:
            pod = following_leader(pod, job, settings, job.status.planner_state.leader_node)
        for claim in self._disks.one_node_data:
            pod = placement.beside_users_of(pod, claim)
        pod = placement.leaving_lost_node(pod, job.spec.run_policy.node_lost_seconds)
        assert job.status.default_images is not None
        cpu_image = job.status.default_images.cpu
        # The user's own image may not hold qnd.
        ours = image if "securityContext" in image else image_fields(job, settings, cpu_image)
        annotations = requirements.annotations(job)
        return prepare(
            merge(pod, {"metadata": {"annotations": annotations}}),
            job.spec,
            {key: ours[key] for key in ("image", "imagePullPolicy")},
            injects=self._injects(trainer_container(pod)),
            resolves=leads and not any(annotations.values()),
        )


def sketch(job: TFQndJob, settings: Settings) -> list[Json]:
    """The fewest pods that can train, as far as their resources go."""
    tasks = job.spec.fewest_tasks
    of_role = {role: _with_resources(job, settings, role) for role in {t.role for t in tasks}}
    return [of_role[task.role] for task in tasks]


def following_leader(pod: Json, job: TFQndJob, settings: Settings, node: str | None) -> Json:
    """Let the pod go wherever the leader may, and send it to the node of the leader's disk."""
    leader = _with_resources(job, settings, job.spec.leader.role)
    gpus = gpu_limits(trainer_container(leader), settings.gpu_resource)
    pod = placement.tolerating(pod, placement.tolerations(leader))
    pod = placement.tolerating_gpus(pod, [settings.gpu_resource, *gpus])
    return placement.on_node(pod, node) if node else pod


def _with_resources(job: TFQndJob, settings: Settings, role: Role) -> Json:
    user = user_template(job.spec, role)
    resources = trainer_container(user).get("resources", {})
    if gpus := job.spec.role(role).gpus:
        resources = merge(resources, {"limits": {settings.gpu_resource: gpus}})
    return merge(user, _container({"resources": with_default_requests(resources, settings)}))


def _container(fields: Json) -> Json:
    return {"spec": {"containers": [{"name": names.CONTAINER, **fields}]}}


def account_values(user: Json, settings: Settings) -> Json:
    return {
        "names_account": "serviceAccountName" in user["spec"],
        "pull_secrets": [{"name": name} for name in settings.image_pull_secrets],
        "fs_group": settings.fs_group,
    }


def image_fields(job: TFQndJob, settings: Settings, image: str | None) -> Json:
    """The image, and for one of ours, how to pull and run it."""
    defaults = job.status.default_images
    assert defaults is not None
    if image not in (None, defaults.cpu, defaults.gpu):
        return {"image": image}
    roles = (role for role in Role if job.spec.role(role).replicas)
    trainers = (trainer_container(_with_resources(job, settings, role)) for role in roles)
    wants_gpus = any(gpu_limits(trainer, settings.gpu_resource) for trainer in trainers)
    return {
        "image": image or (defaults.gpu if wants_gpus else defaults.cpu),
        "imagePullPolicy": settings.image_pull_policy or None,
        "securityContext": _RESTRICTED,
    }


def with_default_requests(resources: Json, settings: Settings) -> Json:
    defaults = {"cpu": settings.default_cpu_request, "memory": settings.default_memory_request}
    # A limit alone already makes Kubernetes request as much.
    limits = resources.get("limits", {})
    requests = {name: amount for name, amount in defaults.items() if amount and name not in limits}
    return merge({"requests": requests}, resources)
