"""Reads a pod as the planner's neutral task state."""

import re
from datetime import datetime

from qnd_api import names
from qnd_api.gpus import is_gpu
from qnd_api.model import Json
from qnd_api.planner import blame
from qnd_api.result import Result
from qnd_api.status import Lack
from qnd_api.tasks import Cause, Role, TaskId, TaskState

# What Kubernetes itself reports for a container that vanished with its pod.
VANISHED = 137

_DISRUPTIONS = {
    "EvictionByEvictionAPI": Cause("Evicted", "was evicted"),
    "PreemptionByScheduler": Cause("Preempted", "was preempted by a pod of higher priority"),
    "DeletionByTaintManager": Cause("Evicted", "was evicted from a tainted or lost node"),
    "DeletionByPodGC": Cause("NodeLost", "was on a node that is gone"),
}
_OVER_DISK_LIMIT = re.compile(
    r"ephemeral local storage usage exceeds|exceeded its local ephemeral storage limit"
    r"|Usage of EmptyDir volume .* exceeds the limit"
)
_FILLED_NODE = re.compile(rf"low on resource: ephemeral-storage.* {names.CONTAINER} was using")
_NO_PROGRAM = re.compile(r'"([^"]+)": (executable file not found|stat \S+ no such file)')
_KUEUE = "kueue.x-k8s.io"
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
        exit_ = _failed_init_container(status) or exit_ or {"exitCode": VANISHED}
    elif ended and not exit_:
        exit_ = {"exitCode": VANISHED}
    stop_deadline = _time(metadata.get("deletionTimestamp"))
    queued = bool(pod["spec"].get("schedulingGates"))
    blocker = None if started or exit_ else _blocker(status, conditions, queued, gpu_resource)
    overuse = _overuse(status, conditions) if exit_ else None
    is_going = bool(stop_deadline or exit_)

    return TaskState(
        id=task,
        uid=metadata["uid"],
        attempt=attempt,
        leads=labels.get(names.LEADER_LABEL) == "true",
        node=pod["spec"].get("nodeName"),
        blocker=blocker,
        lack=blocker and _lack(pod, conditions, blocker),
        queued=queued,
        skipped_queue=f"{_KUEUE}/queue-name" in labels and f"{_KUEUE}/managed" not in labels,
        has_resolved=any(
            each["name"] == names.RESOLVE_CONTAINER
            and each["state"].get("terminated", {}).get("exitCode") == 0
            for each in status.get("initContainerStatuses", ())
        ),
        awaits_requirements=metadata.get("annotations", {}).get(names.REQUIREMENTS_ANNOTATION)
        == "",
        size=metadata.get("annotations", {}).get(names.SIZE_ANNOTATION),
        started=started,
        exit_code=exit_ and exit_["exitCode"],
        exited_at=_time(exit_ and exit_.get("finishedAt")),
        out_of_memory=bool(exit_ and exit_.get("reason") == "OOMKilled"),
        overuse=overuse,
        lingers=bool(exit_) and not ended,
        stop_deadline=stop_deadline,
        # Kubernetes may mark a pod for eviction and then think better of it.
        disruption=_disruption(status, conditions, exit_) if is_going and not overuse else None,
        node_unreachable=_is_unreachable(conditions, started=started or ended),
        result=_result(exit_) if exit_ else Result(),
    )


def _result(exit_: Json) -> Result:
    message = exit_.get("message", "")
    if exit_.get("reason") == "StartError" and (missing := _NO_PROGRAM.search(message)):
        return Result(error=f"the image has no {missing[1]}: use one that has it")
    return Result.decode(message)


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


def _overuse(status: Json, conditions: Json) -> Cause | None:
    message = status.get("message") or conditions.get("DisruptionTarget", {}).get("message", "")
    advice = "raise its ephemeral-storage in resources, or write to a claim"
    if _OVER_DISK_LIMIT.search(message):
        return Cause(blame.OUT_OF_DISK, f"used more local disk than its limit: {advice}")
    # Its neighbours may be more to blame, so another node is worth a try.
    if _FILLED_NODE.search(message):
        return Cause("DiskPressure", f"used more disk than it requested, on a full node: {advice}")
    return None


def _is_unreachable(conditions: Json, *, started: bool) -> bool:
    # No condition of a pod that has not started tells of its node. Its eviction does.
    target = conditions.get("DisruptionTarget", {})
    if not started and target.get("status") == "True":
        return bool(target.get("reason") == "DeletionByTaintManager")
    # A kubelet always gives a reason. The node controller, speaking for a silent node, gives none.
    ready, containers = conditions.get("Ready", {}), conditions.get("ContainersReady", {})
    return (
        ready.get("status") == "False"
        and ready.get("reason", "") in ("", "NodeNotReady")
        and containers.get("status") == "True"
    )


def _blocker(status: Json, conditions: Json, queued: bool, gpu_resource: str) -> Cause | None:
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
    for resource in _insufficient(message):
        if is_gpu(resource, gpu_resource):
            return Cause("NoGPU", f"no node has enough free {resource}")
    summary = re.split(r"\. (?:no new claims|preemption:)", message)[0]
    return Cause("Unschedulable", summary or "no node fits")


def _insufficient(message: str) -> list[str]:
    found = re.findall(r"Insufficient ([\w./-]*\w)", message.partition("preemption:")[0])
    return [*found, "pods"] if "Too many pods" in message else found


def _lack(pod: Json, conditions: Json, blocker: Cause) -> Lack | None:
    resources = _insufficient(conditions.get("PodScheduled", {}).get("message", ""))
    # With a nominated node, other pods are already making way for it.
    if not resources or pod["status"].get("nominatedNodeName"):
        return None
    # Nodes without GPUs may lack CPU too, but the pod would not go there anyway.
    device = next((resource for resource in resources if "/" in resource), None)
    return Lack(
        resource=device or "cpu and memory",
        reason=blocker.reason,
        message=blocker.message,
        node_selector=pod["spec"].get("nodeSelector", {}),
        priority_class=pod["spec"].get("priorityClassName"),
    )


def missing_claim(name: str) -> Cause:
    return Cause("ClaimMissing", f"claim {name} does not exist: create it, or correct claimName")
