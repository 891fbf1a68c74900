"""The operator's own faults, and what it tells of itself."""

import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from datetime import datetime
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from cluster import among_nodes, on_node, wait_until
from qnd_operator.poller import REQUESTS_PER_SECOND
from shell_jobs import CLUSTER, TASKS, ShellJob

# A deaf watch is the real kopf with its events dropped, and less patience than in production.
DEAF_OPERATOR = """
from qnd_operator import controller, main, store
controller.DEAF_SECONDS = 1
controller.RESYNC_SECONDS = 0.5
store.Store.heard = lambda *_, **__: None
main.main()
"""


def metrics(cluster):
    families = text_string_to_metric_families(cluster.operator_get("/metrics"))
    samples = (sample for family in families for sample in family.samples)
    return {(sample.name, *sample.labels.values()): sample.value for sample in samples}


@pytest.mark.exclusive
def test_an_operator_that_was_away_forgets_nothing_and_counts_nothing_twice(cluster, namespace):
    lost, done = ShellJob(namespace, "lost", **CLUSTER), ShellJob(namespace, "done")
    calm = ShellJob(namespace, "calm")
    lost.running()
    lost.shell("master-0", "touch /output/hold")
    lost.evict("ps-0")
    before = lost.uids()
    lost.wait(phase="Restarting")
    done.running()
    calm.wait(phase="Running", progress={"step": 1, "steps": 9, "loss": 0.5})
    version = namespace.get("qnd", "calm")["metadata"]["resourceVersion"]

    with cluster.operator_stopped():
        lost.shell("master-0", "rm /output/hold")
        lost.delete("worker-0", "--ignore-not-found")
        done.exit("master-0", 0)
        assert not cluster.lease_holder()

    assert lost.replaced_since(before, attempt=2, disruptions=1, failures=0) == TASKS
    done.wait(phase="Succeeded", restarts=0)
    assert namespace.get("qnd", "calm")["metadata"]["resourceVersion"] == version
    ShellJob(namespace, "bad", template={"spec": {"nope": 1}}).wait(reason="AdmissionRefused")
    found = metrics(cluster)
    assert found["qnd_api_errors_total", "400"] > 0
    assert found["qnd_restarts_total", "disruption"] == 1
    assert (found["qnd_jobs", "Running"], found["qnd_jobs", "Succeeded"]) == (2, 1)
    assert found[("qnd_reconcile_seconds_count",)] > 0
    assert ("qnd_queue_depth",) in found

    if cluster.provider == "local":
        with cluster.api_server_stopped():
            pass
        calm.exit("master-0", 0)
        calm.wait(phase="Succeeded", restarts=0)
        replicas = [pod["status"]["containerStatuses"][0] for pod in cluster.system.list("pods")]
        assert [replica["restartCount"] for replica in replicas] == [0, 0]


@pytest.mark.exclusive
@pytest.mark.thorough
def test_when_the_active_replica_is_unplugged_the_other_acts_and_it_alone(cluster, namespace):
    if len(cluster.spare_nodes) < 2:
        pytest.skip("needs three nodes")
    affinity = json.dumps(among_nodes(cluster.spare_nodes))
    cluster.install_chart(f"--set-json=operator.affinity={affinity}")
    # Helm does not wait for the earlier release's pods to go.
    wait_until(lambda: len(cluster.system.list("pods")) == 2, "the old replicas to end")
    assert len({pod["spec"]["nodeName"] for pod in cluster.system.list("pods")}) == 2
    old = cluster.active_operator()
    name = old["metadata"]["name"]

    with cluster.node_unplugged(old["spec"]["nodeName"]):
        unplugged = time.time()
        job = ShellJob(namespace, template=on_node(cluster.nodes[0]))
        pod = wait_until(job.pods, "the other replica to act")["master-0"]
        # The stamp is rounded down to a second.
        acted = datetime.fromisoformat(pod["metadata"]["creationTimestamp"]).timestamp() + 1
        print(f"acted within {acted - unplugged:.0f} s")
        assert acted - unplugged <= 20

    def last_words():
        (replica,) = cluster.system.get("pod", name)["status"]["containerStatuses"]
        return replica["lastState"].get("terminated", {}).get("message")

    assert "lost the Lease" in wait_until(last_words, "the old replica to end")
    assert namespace.name not in last_words()
    assert cluster.lease_holder() not in ("", name)
    assert job.running(restarts=0) == {"master-0": pod["metadata"]["uid"]}


@pytest.mark.exclusive
@pytest.mark.thorough
def test_reading_progress_has_a_fixed_budget(cluster, namespace):
    # At one request for each job and round, these would be half as much again as the budget.
    script = "trap exit TERM; echo qnd: step=1; sleep 3600 & wait"
    tiny = {"resources": {"requests": {"cpu": "1m", "memory": "8Mi"}}}
    for number in range(3 * REQUESTS_PER_SECOND):
        ShellJob(namespace, f"job{number}", script, master=tiny)
    wait_until(
        lambda: all("progress" in job.get("status", {}) for job in namespace.list("qnd")),
        "all jobs to show their progress",
    )

    def reads():
        return metrics(cluster)["qnd_api_requests_total", "GET"]

    start, before = time.monotonic(), reads()
    made = wait_until(lambda: (made := reads() - before) >= 60 and made, "a few rounds")
    # The slack is for a resync's lists.
    assert made <= REQUESTS_PER_SECOND * (time.monotonic() - start) + 5


@contextlib.contextmanager
def outside(cluster, namespace, *command):
    """An operator that is a process here, with a kubeconfig. Yields a probe of its liveness."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [f"--namespace={namespace.name}", f"--port={port}"]
    log = tempfile.TemporaryFile()  # noqa: SIM115
    operator = subprocess.Popen([*command, *options], env=cluster.env, stderr=log)

    def liveness():
        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/healthz").status
        except urllib.error.URLError as error:
            return getattr(error, "code", None)

    try:
        wait_until(liveness, "the operator to start")
        yield liveness
    finally:
        operator.terminate()
        code = operator.wait(30)
        with log:
            log.seek(0)
            print(said := log.read().decode())
        assert code == 0
        assert "Traceback" not in said


@pytest.mark.exclusive
@pytest.mark.thorough
def test_outside_the_cluster_it_runs_jobs_and_is_live_unless_its_watch_is_deaf(cluster, namespace):
    with cluster.operator_stopped():
        with outside(
            cluster, namespace, Path(sys.executable).with_name("qnd-operator")
        ) as liveness:
            ShellJob(namespace, "heard", "true").wait(phase="Succeeded")
            assert liveness() == 200
        with outside(cluster, namespace, sys.executable, "-c", DEAF_OPERATOR) as liveness:
            wait_until(lambda: liveness() == 503, "the liveness probe to fail")
