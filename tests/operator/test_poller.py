import asyncio

import pytest

from qnd_api.kube.resources import EVENTS, NODES, PODS
from qnd_operator import poller

LONG = "x" * 2**20 + "\n"
STEP = "qnd: step=7 loss=0.5\n"


def inspect(lab):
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
    return lab.status()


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
