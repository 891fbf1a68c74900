import asyncio
import json

import pytest
from prometheus_client import REGISTRY

from qnd_api.kube.resources import EVENTS, JOBS, NODES, PODS
from qnd_operator import metrics, poller

LONG = "x" * 2**20 + "\n"
STEP = "qnd: step=7 loss=0.5\n"


def inspect(lab, name="job"):
    """One round."""

    async def scenario():
        running = asyncio.create_task(lab.poller.run())
        # Nothing in a round waits for more than its turn in the loop.
        for _ in range(50):
            await asyncio.sleep(0)
        running.cancel()
        await asyncio.wait([running])

    lab.run(scenario())
    lab.settle()
    return lab.status(name)


@pytest.fixture
def job(lab, monkeypatch):
    monkeypatch.setattr(poller, "REQUESTS_PER_SECOND", float("inf"))
    lab.submit()
    lab.settle()
    return lab


@pytest.mark.parametrize(
    "log",
    [STEP, STEP + LONG, LONG + STEP, f"qnd: step=1\n{LONG}{STEP}{LONG * 3}", STEP + "qnd: step=12"],
    ids=["alone", "before", "after", "between", "unfinished"],
)
def test_the_last_whole_progress_line_is_found(job, log):
    job.api.logs["job-master-0"] = log
    assert inspect(job)["progress"] == {"step": 7, "loss": 0.5}


def test_a_metric_that_is_cut_short_is_dropped(job):
    job.api.logs["job-master-0"] = f"qnd: evaluated step=1 a=1 b=1{'0' * 5000}e-5000\n"
    assert inspect(job)["metrics"] == {"a": 1}


def test_progress_outlasts_the_lines_that_told_of_it(job):
    job.api.logs["job-master-0"] = STEP + "qnd: evaluated step=7 a=1\n"
    inspect(job)
    job.api.logs["job-master-0"] = "qnd: step=8\n"
    status = inspect(job)
    assert (status["progress"]["step"], status["metrics"]) == (8, {"a": 1})


@pytest.mark.parametrize("log", [f"ValueError: no\n{LONG}", f"{LONG}ValueError: no{LONG}"])
def test_a_long_line_does_not_hide_the_error(job, log):
    job.api.logs["job-master-0"] = log
    job.exit("job-master-0", 1)
    job.settle()
    assert "ValueError: no" in job.status()["lastFailure"]["logTail"]


def test_a_pod_that_does_not_start_is_explained_until_it_does(job):
    job.change("job-master-0", phase="Pending", containerStatuses=[])
    warning = {"metadata": {}, "reason": "FailedMount", "message": "no driver"}
    job.api.put(EVENTS.path("lab", "a"), warning)
    assert inspect(job)["message"] == "master-0: no driver"

    node = job.pods()["job-master-0"]["spec"]["nodeName"]
    taint = {"key": "node.kubernetes.io/unreachable", "effect": "NoSchedule"}
    job.api.put(NODES.path(None, node), {"metadata": {}, "spec": {"taints": [taint]}})
    assert inspect(job)["reason"] == "NodeUnreachable"

    job.change("job-master-0", containerStatuses=[{"name": "trainer", "state": {"running": {}}}])
    job.settle(100)
    assert (job.status()["reason"], job.status()["restarts"]) == ("Training", 0)
    assert PODS.path("lab", "job-master-0") in job.api.objects


def usage_line(seconds, memory=900):
    worker = f"worker cpu=1.90/0.1 memory={memory}Mi/256Mi input=2%"
    return f"qnd: usage over {seconds} s: master cpu=0.{seconds} memory=500Mi, {worker}\n"


def test_usage_reaches_the_status_and_the_metrics_and_costs_no_write(lab, monkeypatch):
    monkeypatch.setattr(poller, "REQUESTS_PER_SECOND", float("inf"))

    def writes_for(name, usage):
        lab.submit(name, worker={"replicas": 1})
        lab.settle()
        lab.api.writes.clear()
        # Usage changes at each poll, and the step at every fourth.
        for poll in range(10, 42):
            lab.api.logs[f"{name}-master-0"] = f"{usage(poll)}qnd: step={poll // 4}\n"
            inspect(lab, name)
        return len(lab.api.writes)

    assert writes_for("plain", lambda _: "") == writes_for("job", usage_line) == 9

    status = lab.status()
    assert status["usage"]["master"] == {"cpu": 0.4, "peakMemory": 500 << 20}
    assert status["advice"] == "the worker uses 1.9 cores and requests 0.1: give --cpu 2"
    metrics.show_usage(lab.api.under(JOBS.path("lab")))
    labels = {"namespace": "lab", "tfqndjob": "job", "role": "worker"}
    names = ("cpu_cores", "cpu_requested_cores", "peak_memory_bytes", "input_ratio", "gpu_ratio")
    shown = [REGISTRY.get_sample_value(f"qnd_usage_{name}", labels) for name in names]
    assert shown == [1.9, 0.1, 900 << 20, 0.02, None]

    lab.exit("job-master-0", 0, json.dumps({"step": 11, "usage": usage_line(5, memory=300)}))
    lab.settle()
    status = lab.status()
    assert status["usage"]["master"]["cpu"] == 0.5
    assert (status["usage"]["worker"]["peakMemory"], status.get("advice")) == (900 << 20, None)
    metrics.show_usage(lab.api.under(JOBS.path("lab")))
    assert REGISTRY.get_sample_value("qnd_usage_cpu_cores", labels) is None
