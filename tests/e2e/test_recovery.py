"""Real pods that are evicted, deleted, preempted, killed and lost."""

import json

import pytest

from cluster import wait_until
from shell_jobs import CLUSTER, OBEDIENT, TASKS, ShellJob

pytestmark = pytest.mark.every_version


def counts(status):
    return status["failures"], status["disruptions"], status["attempt"]


def test_disruptions_replace_what_they_must_and_are_no_failures(namespace):
    job = ShellJob(namespace, **CLUSTER, runPolicy={"backoffLimit": 0})
    before = job.running()

    job.evict("worker-0")
    assert job.replaced_since(before, disruptions=1) == {"worker-0"}

    before = job.uids()
    job.delete("ps-0", "--force")
    assert job.replaced_since(before, disruptions=2) == TASKS
    assert counts(job.status) == (0, 2, 2)
    expected = ["Running", "TaskDisrupted", "TaskDisrupted", "Running"]
    wait_until(lambda: job.events() == expected, "one event for each transition")


def test_failures_recover_until_the_limit_and_leave_their_log(namespace):
    job = ShellJob(namespace, **CLUSTER, runPolicy={"backoffLimit": 2, "cleanPodPolicy": "All"})
    before = job.running()

    job.exit("worker-0", 137)
    assert job.replaced_since(before, failures=1) == {"worker-0"}

    job.shell("master-0", "touch /output/hold")
    job.exit("ps-0", 75)
    job.wait(phase="Restarting")
    job.exit("master-0", 75)
    job.shell("master-0", "rm /output/hold")
    job.running(attempt=2)
    assert counts(job.status) == (2, 0, 2)

    job.exit("master-0", 75)
    job.wait(phase="Failed", reason="BackoffLimitExceeded")
    wait_until(lambda: not job.pods(), "all pods to be cleaned")
    failure = job.status["lastFailure"]
    assert (failure["pod"], failure["exitCode"]) == ("job-master-0", 75)
    assert failure["logTail"].endswith("last words\n")


def test_a_newer_checkpoint_forgives_failures(namespace):
    job = ShellJob(namespace)
    job.running()
    job.exit("master-0", 75)
    job.running(failures=1)

    job.shell("master-0", "echo qnd: step=7 loss=0.25 checkpoint=5 >>/output/say")

    job.wait(failures=0, restarts=1, checkpointStep=5)
    assert namespace.kubectl("get", "qnd", "--no-headers").split()[1:6] == [
        *("Running", "1/1", "7", "0.25", "1")
    ]


def test_what_an_exit_means_under_each_policy(namespace):
    hog = {"resources": {"limits": {"memory": "32Mi"}}}
    error = ShellJob(namespace, "error", "echo no such layer; exit 3")
    memory = ShellJob(namespace, "memory", "exec tail /dev/zero", master=hog)
    absent = ShellJob(namespace, "absent", command=["no-such-program"])
    retried = ShellJob(namespace, "retried", runPolicy={"restartPolicy": "OnFailure"})
    never = ShellJob(namespace, "never", runPolicy={"restartPolicy": "Never"})
    retried.running()
    retried.exit("master-0", 3)
    never.running()
    never.evict("master-0")

    error.wait(phase="Failed", message="master-0 exited with code 3: no such layer", attempt=1)
    assert "ran out of memory" in memory.wait(phase="Failed", reason="OOMKilled")["message"]
    assert "no-such-program" in absent.wait(phase="Failed", attempt=1)["message"]
    retried.running(failures=1, attempt=2)
    never.wait(phase="Failed", message="master-0 was evicted")


def test_no_bytes_hide_a_tasks_progress_or_its_end(namespace):
    long_line = "head -c 1048576 /dev/zero | tr '\\0' x; echo"
    result = r"""printf '%s' '{"error": "caf\udce9"}' >$QND_RESULT_FILE"""
    script = f"""
        echo qnd: step=7; {long_line}
        until [ -s /output/exit ]; do sleep 0.2; done
        printf 'ValueError: caf\\351\\n'; {long_line}; {result}; exit 1"""
    job = ShellJob(namespace, script=script)
    job.wait(progress={"step": 7})

    job.exit("master-0", 1)

    status = job.wait(phase="Failed", message="master-0 exited with code 1: caf\\udce9")
    assert "ValueError: caf" in status["lastFailure"]["logTail"]


@pytest.mark.thorough
def test_a_pod_that_outgrows_its_disk_fails_the_job(namespace):
    small = {"resources": {"limits": {"ephemeral-storage": "1Mi"}}}
    script = f"head -c 4000000 /dev/zero >/output/large; {OBEDIENT}"
    job = ShellJob(namespace, script=script, master=small)
    assert "ephemeral-storage" in job.wait(phase="Failed", reason="OutOfDisk", attempt=1)["message"]


def test_a_deleted_service_and_network_policy_come_back(namespace):
    job = ShellJob(namespace)
    before = job.running()
    for kind in ("service", "networkpolicy"):
        namespace.kubectl("delete", kind, "job", "--wait=false")
        wait_until(lambda kind=kind: namespace.get(kind, "job"), f"the {kind}", timeout=60)
    assert job.uids() == before


def test_a_disruption_wins_the_blame_while_pods_are_still_ending(namespace):
    job = ShellJob(namespace, **CLUSTER)
    job.running()
    job.shell("master-0", "touch /output/hold")
    job.exit("worker-0", 1)
    job.wait(reason="Failing")

    job.evict("ps-0")
    job.wait(reason="Evicted")
    job.shell("master-0", "rm /output/hold")

    job.running(attempt=2)
    assert counts(job.status) == (0, 1, 2)


@pytest.mark.thorough
def test_preemption_is_a_disruption(namespace, cluster):
    priority = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": 10}
    namespace.apply(priority | {"metadata": {"name": namespace.name}})
    # Only one pod on a node can hold a host port.
    ports = {"name": "trainer", "ports": [{"containerPort": 80, "hostPort": 47001}]}
    template = {"spec": {"containers": [ports]}}
    low = ShellJob(namespace, "low", template=template)
    low.running()
    node = low.pods()["master-0"]["spec"]["nodeName"]
    template["spec"]["nodeSelector"] = {"kubernetes.io/hostname": node}

    high = ShellJob(
        namespace, "high", template=template, scheduling={"priorityClassName": namespace.name}
    )
    high.running()
    high.exit("master-0", 0)

    low.running(attempt=2)
    cluster.kubectl("delete", "priorityclass", namespace.name)
    assert counts(low.status) == (0, 1, 2)


@pytest.fixture
def silent_node(namespace, cluster):
    """A node with no kubelet: its pods never confirm that they have stopped."""
    namespace.apply(
        {
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": namespace.name},
            "spec": {"unschedulable": True},
        }
    )
    yield namespace.name
    cluster.kubectl("delete", "node", namespace.name, "--ignore-not-found")


def test_pods_of_a_lost_node_are_abandoned_but_never_the_leader(namespace, cluster, silent_node):
    output = {"url": "hdfs://never-opened/run"}
    job = ShellJob(
        namespace, **CLUSTER, template={"spec": {"nodeName": silent_node}}, output=output
    )
    wait_until(lambda: job.pods().keys() == TASKS, "the pods to exist")
    # As the node controller leaves the running pods of a node that has gone silent.
    state = {"running": {"startedAt": "2026-01-01T00:00:00Z"}}
    container = {"name": "trainer", "state": state, "ready": True, "restartCount": 0}
    status = {
        "phase": "Running",
        "conditions": [
            {"type": "Ready", "status": "False"},
            {"type": "ContainersReady", "status": "True"},
        ],
        "containerStatuses": [container | {"image": "", "imageID": ""}],
    }
    for task in TASKS:
        patch = json.dumps({"status": status})
        namespace.kubectl("patch", "pod", f"job-{task}", "--subresource=status", "--patch", patch)
    job.wait(reason="NodeUnreachable", ready="0/3")
    finalizer = {"metadata": {"finalizers": ["kueue.x-k8s.io/managed"]}}
    namespace.patch("pod", "job-worker-0", finalizer)

    job.evict("master-0")
    job.wait(reason="LeaderOnLostNode")
    wait_until(lambda: job.pods().keys() == {"master-0"}, "the others to be force-deleted")
    job.edit(template=None)
    job.wait(observedGeneration=2, reason="LeaderOnLostNode")
    assert job.pods().keys() == {"master-0"}

    job.delete("master-0", "--force")
    job.running(failures=0, disruptions=1)


def test_a_job_submitted_again_waits_for_the_old_master(namespace):
    old = ShellJob(namespace, output={})
    before = old.running()
    old.shell("master-0", "touch /output/hold")
    namespace.kubectl("delete", "qnd", "job")

    # Its leader has another name, so only the operator keeps the two apart.
    spec = {"master": {"replicas": 0}, "worker": {"replicas": 1}, "output": {}}
    new = ShellJob(namespace, script=f"ls /output/kept && {OBEDIENT}", **spec)
    new.wait(phase="Pending", reason="NameTaken")
    assert new.uids() == before

    old.shell("master-0", "touch /output/kept; rm /output/hold")
    assert new.running(restarts=0).keys() == {"worker-0"}
    assert "/output/kept" in namespace.logs("job-worker-0")
