"""Only so many of a sweep's jobs run at once, whatever the order of the operator's turns."""

import random

import pytest

from qnd_api.kube.resources import JOBS

NAMES = list("edcba")


def submit(lab, name, sweep="s", **spec):
    lab.submit(name, sweep={"name": sweep, "maxParallel": 2}, **spec)


def busy(lab):
    pods = lab.pods().values()
    live = (pod for pod in pods if pod["status"].get("phase") not in ("Succeeded", "Failed"))
    return {pod["metadata"]["labels"]["tfqnd.dev/job"] for pod in live}


def edit(lab, name, **spec):
    body = lab.api.objects[JOBS.path("lab", name)]
    metadata = body["metadata"] | {"generation": body["metadata"]["generation"] + 1}
    lab.api.put(JOBS.path("lab", name), body | {"metadata": metadata, "spec": body["spec"] | spec})


@pytest.mark.parametrize("seed", range(3))
def test_they_run_oldest_first_through_failures_and_a_new_operator(lab, seed):
    rng = random.Random(seed)
    for name in NAMES:
        submit(lab, name, runPolicy={"activeDeadlineSeconds": 100})
    submit(lab, "other", sweep="t")

    for number, name in enumerate(NAMES):
        lab.settle(45, shuffle=rng.shuffle)
        assert busy(lab) - {"other"} == set(NAMES[number : number + 2])
        assert {lab.status(n)["reason"] for n in NAMES[number + 2 :]} <= {"WaitingForSweep"}
        lab.exit(f"{name}-master-0", number % 2)
        if rng.random() < 0.5:
            lab.restart_operator()

    lab.settle()
    assert [lab.status(name)["reason"] for name in NAMES] == [
        *["Completed", "Error"] * 2,
        "Completed",
    ]
    assert busy(lab) == {"other"}


def test_a_suspended_or_deleted_job_gives_up_its_place(lab):
    for name in NAMES:
        submit(lab, name)
    lab.settle()

    edit(lab, "e", suspend=True)
    edit(lab, "c", suspend=True)
    lab.settle(5)
    assert (busy(lab), lab.status("c")["phase"]) == ({"d", "b"}, "Suspended")

    edit(lab, "e", suspend=False)
    lab.settle(5)
    assert (busy(lab), lab.status("e")["reason"]) == ({"d", "b"}, "WaitingForSweep")

    lab.api.remove(JOBS.path("lab", "d"))
    lab.settle(5)
    assert busy(lab) - {"d"} == {"e", "b"}
