"""What can be done to a job. Each fault returns whether it found its victim."""

import json
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import psutil
from runs import ClusterRun, Run

from qnd_api.kube.resources import LEASES

Fault = Callable[[Run, str], bool]

# Longer than hosts wait for each other, and than the test cluster waits for a node.
PAUSE_SECONDS = 12
OUTAGE_SECONDS = 20
NODE_LOST_SECONDS = 3
_OPERATOR_NAMESPACE = "qnd-system"
_NODE_FAULTS = {"switch node off": ("power-off", "power-on"), "unplug node": ("unplug", "plug")}


def _send(process: psutil.Process | None, number: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        if process:
            process.send_signal(number)
            return True
    return False


def _signal_trainer(number: int, job: Run, task: str) -> bool:
    return _send(job.trainer(task), number)


def _signal_host(number: int, job: Run, task: str) -> bool:
    return _send(job.main_process(task), number)


def _pause_host(job: Run, task: str) -> bool:
    if has_struck := _send(host := job.main_process(task), signal.SIGSTOP):
        time.sleep(PAUSE_SECONDS)
        _send(host, signal.SIGCONT)
    return has_struck


def _remove_pod(how: str, job: Run, task: str) -> bool:
    assert isinstance(job, ClusterRun)
    metadata = job.pod(task).get("metadata")
    if not metadata or "deletionTimestamp" in metadata:
        return False
    path = f"/api/v1/namespaces/{job.namespace}/pods/{metadata['name']}"
    named = {"name": metadata["name"]}
    eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": named})
    with suppress(RuntimeError):  # It has just gone.
        if how == "delete":
            job.testbed.kubectl("delete", "--raw", path)
        else:
            job.testbed.kubectl("create", "--raw", f"{path}/eviction", "-f-", stdin=eviction)
        return True
    return False


def _lose_node(cause: str, cure: str, job: Run, task: str) -> bool:
    assert isinstance(job, ClusterRun)
    node = (job.node(task) or "node-0").removeprefix("node-")
    if node == "0":  # It has the control plane.
        return False
    job.testbed.script(cause, node)
    try:
        time.sleep(OUTAGE_SECONDS)
    finally:
        job.testbed.script(cure, node)
    return True


def _lose_operator(job: Run, task: str) -> bool:
    """Just as it has a pod to replace."""
    assert isinstance(job, ClusterRun)
    lease = job.get(LEASES.path(_OPERATOR_NAMESPACE, "qnd-operator"))
    name = lease.get("spec", {}).get("holderIdentity", "").partition("_")[0]
    if not (name and _signal_host(signal.SIGKILL, job, task)):
        return False
    options = ("--namespace", _OPERATOR_NAMESPACE, "--now", "--wait=false", "--ignore-not-found")
    job.testbed.kubectl("delete", "pod", name, *options)
    return True


def _lose_api_server(job: Run, task: str) -> bool:
    """A trainer is killed meanwhile, which the hosts must get over by themselves."""
    assert isinstance(job, ClusterRun)
    job.testbed.script("stop-api")
    try:
        _signal_trainer(signal.SIGKILL, job, task)
        time.sleep(OUTAGE_SECONDS)
    finally:
        job.testbed.script("start-api")
    return True


def struck_with(fault: str, job: Run, task: str) -> list[str]:
    """The tasks that this fault would strike if it were aimed at that one."""
    if not (isinstance(job, ClusterRun) and fault in _NODE_FAULTS):
        return [task]
    return [each for each in job.tasks if job.node(each) == job.node(task)]


FAULTS: dict[str, Fault] = {
    "kill trainer": partial(_signal_trainer, signal.SIGKILL),
    "terminate trainer": partial(_signal_trainer, signal.SIGTERM),
    "freeze trainer": partial(_signal_trainer, signal.SIGSTOP),
    "kill host": partial(_signal_host, signal.SIGKILL),
    "terminate host": partial(_signal_host, signal.SIGTERM),
    "pause host": _pause_host,
    "delete pod": partial(_remove_pod, "delete"),
    "evict pod": partial(_remove_pod, "evict"),
    **{name: partial(_lose_node, *verbs) for name, verbs in _NODE_FAULTS.items()},
    "lose operator": _lose_operator,
    "lose API server": _lose_api_server,
}
# How many of each in a hundred.
LOCAL_MIX = {
    "kill trainer": 62,
    "terminate trainer": 8,
    "freeze trainer": 5,
    "kill host": 16,
    "terminate host": 8,
    "pause host": 1,
}
CLUSTER_MIX = {
    "kill trainer": 43,
    "terminate trainer": 5,
    "freeze trainer": 6,
    "kill host": 10,
    "pause host": 2,
    "delete pod": 12,
    "evict pod": 12,
    "switch node off": 3,
    "unplug node": 3,
    "lose operator": 2,
    "lose API server": 2,
}
