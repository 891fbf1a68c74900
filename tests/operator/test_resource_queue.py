"""Jobs that compete for a quota or for GPUs."""

import random

import pytest

from qnd_api.status import Lack
from qnd_operator import quotas

BOTH = pytest.mark.parametrize("scarce", ["quota", "gpus"])


def limit(lab, scarce, room):
    lab.api.max_pods, lab.gpus = (room, 1000) if scarce == "quota" else (None, room)


def submit(lab, name, tasks, **spec):
    lab.submit(name, master={"gpus": 1}, worker={"replicas": tasks - 1, "gpus": 1}, **spec)


def finish(lab, name):
    for pod in lab.pods(name):
        lab.exit(pod, 0)


def running(lab, names):
    return [name for name in names if lab.status(name).get("phase") == "Running"]


@BOTH
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.thorough(after=2)
def test_jobs_that_cannot_run_together_run_oldest_first(lab, scarce, seed):
    rng, names = random.Random(seed), list("fedcba")
    limit(lab, scarce, 0)
    for name in names:
        submit(lab, name, 4)
    for name in rng.sample(names, 6):
        lab.reconcile(name)
    limit(lab, scarce, 6)

    order = []
    while len(order) < 6:
        lab.settle(40, shuffle=rng.shuffle)
        (name,) = running(lab, names)
        others = [n for n in names if n not in [*order, name] and lab.pods(n)]
        assert len(others) <= (scarce == "gpus")
        order.append(name)
        finish(lab, name)
        if rng.random() < 0.3:
            lab.restart_operator()

    # Whoever happens to be whole first need not yield.
    assert order[1:] == [name for name in names if name != order[0]]
    assert {(lab.status(n)["restarts"], lab.status(n)["attempt"]) for n in names} == {(0, 1)}


@BOTH
@pytest.mark.parametrize("seed", range(4))
def test_every_job_that_can_fit_ends_whatever_else_waits(lab, scarce, seed):
    rng = random.Random(seed)
    limit(lab, scarce, 5)
    sizes = {f"job{n}": rng.randint(1, 7) for n in range(6)}
    for name, size in sizes.items():
        submit(lab, name, size)
        lab.settle(rng.choice([0, 0, 3]), shuffle=rng.shuffle)

    waiting = {name for name, size in sizes.items() if size <= 5}
    for _ in range(30):
        lab.settle(10, shuffle=rng.shuffle)
        for name in running(lab, sorted(waiting)):
            finish(lab, name)
            waiting.remove(name)
        if not waiting:
            break

    assert not waiting


def test_a_newcomer_leaves_the_room_to_an_older_job(lab):
    limit(lab, "quota", 6)
    submit(lab, "first", 4)
    lab.settle()
    submit(lab, "large", 4)
    lab.settle(100)
    submit(lab, "small", 2)
    lab.settle(100)

    assert (lab.pods("large"), lab.pods("small")) == ({}, {})
    assert lab.status("small")["message"].startswith("older jobs go first; exceeded quota: few")
    writes = len(lab.api.writes)
    lab.settle(100)
    assert lab.api.writes[writes:] == []

    finish(lab, "first")
    lab.settle(5)
    assert running(lab, ["large", "small"]) == ["large", "small"]


def test_a_job_that_is_too_large_starts_once_the_quota_is_raised(lab):
    limit(lab, "quota", 3)
    submit(lab, "job", 4)
    lab.settle(100)
    assert (lab.status()["reason"], lab.pods()) == ("QuotaExceeded", {})

    limit(lab, "quota", 4)
    lab.settle(3)
    assert lab.status()["phase"] == "Running"


def test_alone_a_job_keeps_asking_for_nodes_and_lets_go_only_now_and_then(lab):
    limit(lab, "gpus", 3)
    submit(lab, "job", 4)
    lab.settle(590)
    assert (lab.status()["reason"], len(lab.pods())) == ("NoGPU", 4)
    lab.settle(20)
    assert (lab.status()["reason"], len(lab.pods())) == ("NoGPU", 0)
    lab.settle(30)
    assert len(lab.pods()) == 4


def test_jobs_for_different_pools_do_not_wait_for_each_other(lab):
    limit(lab, "gpus", 1)
    for pool in "ab":
        submit(lab, pool, 3, template={"spec": {"nodeSelector": {"pool": pool}}})
    lab.settle(100)
    assert len(lab.pods()) == 6


def pod(*containers, first=()):
    return {"spec": {"containers": list(containers), "initContainers": list(first)}}


def asks(**sides):
    return {"resources": sides}


@pytest.mark.parametrize(
    ("key", "pods", "total"),
    [
        ("count/pods", [pod(), pod()], 2),
        ("cpu", [pod(asks(requests={"cpu": "500m"}), asks(limits={"cpu": 2}))], 2.5),
        ("limits.cpu", [pod(asks(requests={"cpu": 1}, limits={"cpu": 3})), pod(asks())], 10),
        ("requests.cpu", [pod(asks(limits={"cpu": 1}), first=[asks(limits={"cpu": 4})])], 4),
        ("requests.nvidia.com/gpu", [pod(asks(limits={"nvidia.com/gpu": 2})), pod(asks())], 2),
    ],
)
def test_what_pods_take_of_a_quota(key, pods, total):
    message = f'pods "a" is forbidden: exceeded quota: q, requested: {key}=7,x=1, used: {key}=1'
    lack = quotas.lack_in(message, "lab")
    assert isinstance(lack, Lack)
    assert quotas.demand(pods, lack) == total
