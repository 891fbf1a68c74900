"""Jobs that cannot all be whole at once, under a real quota and a real scheduler."""

import json

import pytest

from cluster import on_node, wait_until
from shell_jobs import ShellJob

# The leader ends once the test says so, and the others when they are stopped.
WAITING = "trap exit TERM; until [ -s /output/exit ]; do sleep 0.2; done"


@pytest.fixture
def device(namespace, cluster):
    """A kind of device that no other test asks for, and a function that gives each node some."""
    name = f"test.tfqnd.dev/{namespace.name[-6:]}"

    def provide(count):
        patch = json.dumps({"status": {"capacity": {name: count}, "allocatable": {name: count}}})
        for node in namespace.list("nodes", "kubernetes.io/hostname"):
            words = ["patch", "node", node["metadata"]["name"], "--subresource=status"]
            cluster.kubectl(*words, "--type=merge", "--patch", patch)

    yield name, provide
    provide(None)


def run_in_turn(namespace, jobs):
    """End each job once it runs, and give the order in which they did."""
    order = []

    def next_to_run():
        statuses = {job["metadata"]["name"]: job.get("status", {}) for job in namespace.list("qnd")}
        return [n for n, s in statuses.items() if s.get("phase") == "Running" and n not in order]

    while len(order) < len(jobs):
        (name,) = wait_until(next_to_run, "the next job to be whole")
        order.append(name)
        assert len(jobs[name].pods()) == 4
        namespace.kubectl("delete", "qnd", name)
    return order


@pytest.mark.thorough
def test_six_jobs_of_four_tasks_under_a_quota_of_six_pods(namespace):
    namespace.kubectl("create", "quota", "few", "--hard=pods=1")
    wait_until(lambda: namespace.get("quota", "few").get("status"), "the quota to count")
    jobs = {name: ShellJob(namespace, name, WAITING, worker={"replicas": 3}) for name in "abcdef"}
    for job in jobs.values():
        job.wait(reason="QuotaExceeded")

    namespace.patch("quota", "few", {"spec": {"hard": {"pods": "6"}}})

    assert run_in_turn(namespace, jobs) == list("abcdef")


@pytest.mark.thorough
def test_jobs_that_each_hold_some_of_the_devices(namespace, device):
    name, provide = device
    each = {"resources": {"limits": {name: 1}}}
    one_node = on_node("node-0")
    provide("3")
    jobs = {
        job: ShellJob(
            namespace, job, WAITING, master=each, worker=each | {"replicas": 3}, template=one_node
        )
        for job in "abc"
    }
    for job in "bc":
        wait_until(lambda job=job: not jobs[job].pods(), f"{job} to give its pods back")
        assert name in jobs[job].status["message"]

    provide("6")

    assert sorted(run_in_turn(namespace, jobs)) == list("abc")
