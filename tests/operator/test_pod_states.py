"""What the words of kubelets and controllers mean for a task."""

import pytest

from qnd_operator.pod_states import task_state

LABELS = {"tfqnd.dev/role": "worker", "tfqnd.dev/index": "0", "tfqnd.dev/attempt": "1"}
RUNNING = [{"name": "trainer", "state": {"running": {}}}]


def read(*conditions, labels=(), **status):
    fields = ("type", "status", "reason", "message")
    conditions = [dict(zip(fields, words, strict=False)) for words in conditions]
    pod = {
        "metadata": {"uid": "1", "labels": LABELS | dict(labels)},
        "spec": {},
        "status": {"conditions": conditions, **status},
    }
    return task_state(pod, gpu_resource="nvidia.com/gpu")


@pytest.mark.parametrize(
    ("conditions", "containers", "unreachable"),
    [
        ([("Ready", "True"), ("ContainersReady", "True")], RUNNING, False),
        ([("Ready", "False"), ("ContainersReady", "True")], RUNNING, True),
        ([("Ready", "False", "ContainersNotReady"), ("ContainersReady", "False")], RUNNING, False),
        (
            [("Ready", "False", "ReadinessGatesNotReady"), ("ContainersReady", "True")],
            RUNNING,
            False,
        ),
        ([("PodScheduled", "True")], [], False),
        ([("DisruptionTarget", "True", "DeletionByTaintManager")], [], True),
        (
            [("DisruptionTarget", "True", "DeletionByTaintManager"), ("Ready", "True")],
            RUNNING,
            False,
        ),
        ([("DisruptionTarget", "True", "PreemptionByScheduler")], [], False),
    ],
)
def test_whether_its_node_is_unreachable(conditions, containers, unreachable):
    assert read(*conditions, containerStatuses=containers).node_unreachable == unreachable


LOW = "The node was low on resource:"


@pytest.mark.parametrize(
    ("reason", "message", "overuse"),
    [
        ("Evicted", "Pod ephemeral local storage usage exceeds the total limit of", "OutOfDisk"),
        ("Evicted", 'Container trainer exceeded its local ephemeral storage limit "1', "OutOfDisk"),
        ("Evicted", 'Usage of EmptyDir volume "v" exceeds the limit "1Mi". ', "OutOfDisk"),
        ("Evicted", f"{LOW} ephemeral-storage. Container trainer was using 9Gi", "DiskPressure"),
        ("Evicted", f"{LOW} ephemeral-storage. Threshold quantity: 1, available: 0.", None),
        ("Evicted", f"{LOW} memory. Container trainer was using 9Gi", None),
        ("Terminated", "Pod was terminated in response to imminent node shutdown.", None),
        ("NodeShutdown", "Pod was rejected as the node is shutting down.", None),
    ],
)
def test_an_eviction_is_a_disruption_unless_the_pod_caused_it(reason, message, overuse):
    state = read(phase="Failed", reason=reason, message=message)
    assert (state.overuse and state.overuse.reason) == overuse
    assert (state.disruption is None) == bool(overuse)


@pytest.mark.parametrize(
    ("words", "reason", "resource"),
    [
        ("1 Insufficient cpu, 2 Insufficient nvidia.com/gpu.", "NoGPU", "nvidia.com/gpu"),
        ("3 Insufficient nvidia.com/mig-1g.10gb.", "NoGPU", "nvidia.com/mig-1g.10gb"),
        ("3 Insufficient memory.", "Unschedulable", "cpu and memory"),
        ("3 node(s) had untolerated taint. preemption: 1 Insufficient cpu.", "Unschedulable", None),
    ],
)
def test_what_the_scheduler_lacks(words, reason, resource):
    state = read(("PodScheduled", "False", "Unschedulable", f"0/3 nodes are available: {words}"))
    assert (state.blocker.reason, state.lack and state.lack.resource) == (reason, resource)


def test_a_pod_that_kueue_did_not_take_is_noticed():
    queue = {"kueue.x-k8s.io/queue-name": "q"}
    assert read(labels=queue).skipped_queue
    assert not read(labels=queue | {"kueue.x-k8s.io/managed": "true"}).skipped_queue
    assert not read().skipped_queue
