"""Reads a pod as the planner's neutral task state."""

import re
from datetime import datetime

from qnd_api import names
from qnd_api.model import Json
from qnd_api.result import Result
from qnd_api.tasks import Cause, Role, TaskId, TaskState

# What Kubernetes itself reports for a container that vanished with its pod.
_VANISHED = 137

_DISRUPTIONS = {
    "EvictionByEvictionAPI": Cause("Evicted", "was evicted"),
    "PreemptionByScheduler": Cause("Preempted", "was preempted by a pod of higher priority"),
    "DeletionByTaintManager": Cause("Evicted", "was evicted from a tainted or lost node"),
    "DeletionByPodGC": Cause("NodeLost", "was on a node that is gone"),
}
_IMAGE_TROUBLES = {"ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull"}
_NORMAL_WAITS = {"ContainerCreating", "PodInitializing"}


def task_state(pod: Json, *, gpu_resource: str) -> TaskState | None:
    """None for a pod that does not carry a task's labels."""
    metadata, status = pod["metadata"], pod.get("status", {})
    labels = metadata.get("labels", {})
    try:
        task = TaskId(Role(labels[names.ROLE_LABEL]), int(labels[names.INDEX_LABEL]))
        attempt = int(labels[names.ATTEMPT_LABEL])
    except (KeyError, ValueError):
        return None

    conditions = {condition["type"]: condition for condition in status.get("conditions", ())}
    state: Json = next(
        (c["state"] for c in status.get("containerStatuses", ()) if c["name"] == names.CONTAINER),
        {},
    )
    ended = status.get("phase") in ("Succeeded", "Failed")
    exit_ = state.get("terminated")
    started = "running" in state or bool(exit_ and exit_.get("startedAt"))
    if ended and not started:
        exit_ = _failed_init_container(status) or exit_ or {"exitCode": _VANISHED}
    elif ended and not exit_:
        exit_ = {"exitCode": _VANISHED}
    stop_deadline = _time(metadata.get("deletionTimestamp"))
    queued = bool(pod["spec"].get("schedulingGates"))

    return TaskState(
        id=task,
        uid=metadata["uid"],
        attempt=attempt,
        leads=labels.get(names.LEADER_LABEL) == "true",
        node=pod["spec"].get("nodeName"),
        obstacle=None if started or exit_ else _obstacle(status, conditions, queued, gpu_resource),
        queued=queued,
        started=started,
        exit_code=exit_ and exit_["exitCode"],
        exited_at=_time(exit_ and exit_.get("finishedAt")),
        out_of_memory=bool(exit_ and exit_.get("reason") == "OOMKilled"),
        lingers=bool(exit_) and not ended,
        stop_deadline=stop_deadline,
        # Kubernetes may mark a pod for eviction and then think better of it.
        disruption=_disruption(status, conditions, exit_) if stop_deadline or exit_ else None,
        node_unreachable=_is_unreachable(conditions),
        result=Result.decode(exit_.get("message", "")) if exit_ else Result(),
    )


def _time(text: str | None) -> datetime | None:
    # A container that never ran "finished" in 1970.
    return datetime.fromisoformat(text) if text and not text.startswith("1970") else None


def _failed_init_container(status: Json) -> Json | None:
    exits = (c["state"].get("terminated") for c in status.get("initContainerStatuses", ()))
    return next((exit_ for exit_ in exits if exit_ and exit_["exitCode"]), None)


def _disruption(status: Json, conditions: Json, exit_: Json | None) -> Cause | None:
    target = conditions.get("DisruptionTarget", {})
    if target.get("status") == "True":
        fallback = Cause("Evicted", f"was evicted: {target.get('message', 'no reason given')}")
        return _DISRUPTIONS.get(target.get("reason"), fallback)
    # The kubelet ended or refused the pod. DeadlineExceeded is the pod's own time limit.
    if status.get("phase") == "Failed" and status.get("reason", "") not in ("", "DeadlineExceeded"):
        detail = status.get("message", status["reason"])
        return Cause("Evicted", f"was turned away by its node: {detail}")
    if exit_ and exit_.get("reason") in ("ContainerStatusUnknown", "Unknown"):
        return Cause("NodeLost", "was lost by its node")
    return None


def _is_unreachable(conditions: Json) -> bool:
    # A kubelet always gives a reason. The node controller, speaking for a silent node, gives none.
    ready, containers = conditions.get("Ready", {}), conditions.get("ContainersReady", {})
    return (
        ready.get("status") == "False"
        and not ready.get("reason")
        and containers.get("status") == "True"
    )


def _obstacle(status: Json, conditions: Json, queued: bool, gpu_resource: str) -> Cause | None:
    if queued:
        return Cause("Queued", "waiting in a queue")
    scheduled = conditions.get("PodScheduled", {})
    if scheduled.get("status") == "False":
        return _unschedulable(scheduled.get("message", ""), gpu_resource)
    for container in (
        *status.get("initContainerStatuses", ()),
        *status.get("containerStatuses", ()),
    ):
        waiting = container["state"].get("waiting", {})
        reason = waiting.get("reason")
        if reason in _IMAGE_TROUBLES:
            # The kubelet's own message changes with each retry.
            advice = "check its name and the pull secrets"
            return Cause("ImagePullFailed", f"cannot pull image {container['image']}: {advice}")
        if reason and reason not in _NORMAL_WAITS:
            return Cause("ContainerConfigError", waiting.get("message", reason))
    return None


def _unschedulable(message: str, gpu_resource: str) -> Cause:
    if claim := re.search(r'persistentvolumeclaim "([^"]+)" not found', message):
        return missing_claim(claim[1])
    if "unbound immediate PersistentVolumeClaims" in message:
        return Cause("ClaimUnbound", "a claim has no volume: check its StorageClass")
    if f"Insufficient {gpu_resource}" in message:
        return Cause("NoGPU", f"no node has enough free {gpu_resource}")
    summary = re.split(r"\. (?:no new claims|preemption:)", message)[0]
    return Cause("Unschedulable", summary or "no node fits")


def missing_claim(name: str) -> Cause:
    return Cause("ClaimMissing", f"claim {name} does not exist: create it, or correct claimName")
