"""How real jobs end, pause and change."""

from datetime import datetime

import pytest

from cluster import wait_until
from shell_jobs import CLUSTER, TASKS, ShellJob

SIDECAR = {"name": "sidecar", "command": ["sh", "-c", "trap exit TERM; sleep 3600 & wait"]}


@pytest.mark.thorough
def test_clean_pod_policies_and_a_sidecar_that_never_exits(namespace):
    sidecar = SIDECAR | {"image": namespace.cluster.busybox_image}
    shape = {"ps": {"replicas": 1}}
    jobs = [
        ShellJob(namespace, "none", **shape, runPolicy={"cleanPodPolicy": "None"}),
        ShellJob(namespace, "running", **shape),
        ShellJob(namespace, "all", **shape, runPolicy={"cleanPodPolicy": "All"}),
        ShellJob(namespace, "sidecar", template={"spec": {"containers": [sidecar]}}),
    ]
    for job in jobs:
        job.running()
        job.exit("master-0", 0)
        job.wait(phase="Succeeded")

    left = [{"master-0", "ps-0"}, {"master-0"}, set(), set()]
    wait_until(lambda: [job.pods().keys() for job in jobs] == left, "the pods to be cleaned")
    assert [job.status["phase"] for job in jobs] == ["Succeeded"] * 4
    assert not jobs[0].stopping()


def test_deadlines_and_the_ttl_fire_with_no_other_event(namespace):
    late = ShellJob(namespace, "late", runPolicy={"activeDeadlineSeconds": 10})
    nowhere = {"spec": {"schedulerName": "none"}}
    stuck = ShellJob(namespace, "stuck", template=nowhere, runPolicy={"pendingTimeoutSeconds": 3})
    brief = ShellJob(namespace, "brief", "true", runPolicy={"ttlSecondsAfterFinished": 3})

    for job, reason, seconds in [(stuck, "PendingTimeout", 3), (late, "DeadlineExceeded", 10)]:
        status = job.wait(phase="Failed", reason=reason)
        start, end = (datetime.fromisoformat(status[f"{t}Time"]) for t in ("start", "completion"))
        # Well before the operator's periodic resync could have noticed.
        assert seconds <= (end - start).total_seconds() < seconds + 30
        wait_until(lambda job=job: not job.pods(), "its pods to be stopped")
    wait_until(lambda: not namespace.get("qnd", "brief"), "the TTL")
    assert brief.events()[-1] == "Succeeded"


def test_suspend_scale_and_edit_stop_the_master_before_the_rest(namespace):
    job = ShellJob(namespace, **CLUSTER)
    job.running()

    job.shell("master-0", "touch /output/hold")
    job.edit(suspend=True)
    wait_until(lambda: "stopping" in namespace.logs("job-master-0"), "the master to be told")
    assert job.stopping() == {"master-0"}
    job.shell("master-0", "rm /output/hold")
    namespace.kubectl("wait", "qnd/job", "--for=condition=Suspended", "--timeout=120s")
    wait_until(lambda: not job.pods(), "the pods to go")

    job.edit(suspend=False)
    before = job.running(attempt=2)
    namespace.kubectl("scale", "qnd/job", "--replicas=2")
    assert job.replaced_since(before, attempt=3) == TASKS | {"worker-1"}

    before = job.uids()
    job.edit(runPolicy={"backoffLimit": 1}, networkPolicy=False)
    wait_until(lambda: not namespace.get("networkpolicy", "job"), "the policy to go")
    assert job.replaced_since(before, observedGeneration=5, restarts=0) == set()


def test_a_task_with_no_signal_handler_stops_when_told(namespace):
    patient = {"spec": {"terminationGracePeriodSeconds": 3600}}
    job = ShellJob(namespace, script="exec sleep 3600", template=patient)
    job.running()

    job.edit(suspend=True)

    wait_until(lambda: not job.pods(), "the pod to go")


def test_the_output_claim_grows(namespace):
    job = ShellJob(namespace, output={"storage": "1Gi"})
    before = job.running()

    job.edit(output={"storage": "2Gi"})

    def size():
        return namespace.get("pvc", "job-output")["spec"]["resources"]["requests"]["storage"]

    wait_until(lambda: size() == "2Gi", "the claim to grow")
    assert job.uids() == before
