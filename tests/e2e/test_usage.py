"""`submit`'s options on a real scheduler, what real pods use, and what the operator logs."""

import subprocess
from pathlib import Path

import pytest

from cluster import OPERATOR_NAMESPACE, wait_until
from command import User
from shell_jobs import ShellJob

pytestmark = pytest.mark.thorough

PRODUCT = "nvidia.com/gpu.product"
HUNGRY = Path(__file__).parents[1] / "trainer/programs/hungry_worker.py"


@pytest.mark.exclusive
def test_options_choose_the_node_the_time_and_the_disk(cluster, namespace, tmp_path):
    user, node = User(namespace, tmp_path), cluster.nodes[-1]
    (tmp_path / "job.sh").write_text("trap exit TERM; sleep 600 & wait")
    submit = ["submit", "job.sh", f"--image={cluster.busybox_image}", "--gpu-type=a100"]
    cluster.kubectl("label", "node", node, f"{PRODUCT}=NVIDIA-A100-SXM4-40GB", "pool=spot")
    try:
        user(*submit, "--node-selector=pool=spot", "--time-limit=15s", "--output-size=1Gi")
        placed = wait_until(
            lambda: [x for p in namespace.list("pods") if (x := p["spec"].get("nodeName"))],
            "a node",
        )
        assert placed == [node]
        assert namespace.wait_for_job("job", "Failed")["reason"] == "DeadlineExceeded"
        assert namespace.get("pvc", "job-output")["spec"]["resources"]["requests"] == {
            "storage": "1Gi"
        }

        said = user(*submit, "--resume", "--gpu-type=a10", "--node-selector=pool=own").stderr
        assert "no node has a GPU of type a10 (there are: NVIDIA-A100-SXM4-40GB)" in said
        assert "no node has pool=own (there are: pool=spot)" in said
    finally:
        cluster.kubectl("label", "node", node, f"{PRODUCT}-", "pool-")


def test_a_job_on_pods_tells_what_each_role_uses(cluster, namespace, tmp_path):
    user = User(namespace, tmp_path)
    (tmp_path / "a.py").write_bytes(HUNGRY.read_bytes())

    submitted = user("submit", "a.py", "--fit", "--workers=1", "--env=KIND=fit", "--env=STEPS=200")

    assert "warning" not in submitted.stderr
    series = f'qnd_usage_input_ratio{{namespace="{namespace.name}",role="worker",tfqndjob="a"}}'
    wait_until(lambda: series in cluster.operator_get("/metrics"), "the metrics", timeout=300)
    status = namespace.wait_for_job("a", "Succeeded", timeout=300)
    master, worker = status["usage"]["master"], status["usage"]["worker"]
    assert 350 << 20 < worker["peakMemory"] - master["peakMemory"] < 650 << 20
    assert (worker["cpuRequested"], worker["memoryRequested"]) == (0.1, 256 << 20)
    assert "the worker waits for its input" in status["advice"]
    print(shown := user("status", "a").stdout)
    assert "Worker uses:" in shown


@pytest.mark.exclusive
def test_ordinary_events_leave_no_traceback_in_the_operators_log(cluster, make_namespace):
    namespace, doomed, active = make_namespace(), make_namespace(), cluster.lease_holder()
    command = ["kubectl", "-n", OPERATOR_NAMESPACE, "logs", "--follow", "--tail=1", active]
    with subprocess.Popen(command, env=cluster.env, stdout=subprocess.PIPE, text=True) as log:
        log.stdout.readline()
        namespace.kubectl("create", "quota", "many", "--hard=pods=100")
        for number in range(6):
            for each in (namespace, doomed):
                each.apply_shell_job(f"j{number}", "sleep 600", worker={"replicas": 3}, output={})
            namespace.kubectl("delete", "qnd", f"j{number}", "--wait=false")
        doomed.kubectl("delete", "qnd,pvc,service", "--all", "--wait=false")
        ShellJob(namespace, "last", "true").wait(phase="Succeeded")
        # As from a scraper that is set to TLS.
        url = f"/api/v1/namespaces/{OPERATOR_NAMESPACE}/pods/https:{active}:8080/proxy/metrics"
        cluster.kubectl("get", "--raw", url, check=False)
        namespace.apply_shell_job("cut-short", "true", worker={"replicas": 3})
        cluster.system.kubectl("delete", "pod", active)
        print(said := log.stdout.read())
    assert "last: Succeeded" in said
    assert "Traceback" not in said
