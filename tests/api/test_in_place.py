"""What the planner leaves to the hosts, and what it still decides."""

import pytest

from qnd_api.progress import ProgressLine, RoundLine, parse_line
from qnd_api.result import Result
from qnd_api.tasks import Cause
from world import World, make_job


def in_place(policy=None, **spec):
    return World.running(
        **{"workers": 2} | spec, runPolicy={"restartInPlace": True, **(policy or {})}
    )


def crash(world, total):
    line = RoundLine(round=total + 1, tasks=3, crashes=total, blame="worker-1", exit_code=137)
    world.change("master-0", round=parse_line(str(line)))
    world.settle()


@pytest.mark.parametrize(
    ("shape", "lost", "also"),
    [
        ({}, "worker-1", []),
        ({}, "master-0", []),
        ({"ps": 1}, "ps-0", []),
        ({"masters": 0}, "worker-0", []),
        ({"evaluators": 1}, "master-0", ["evaluator-0"]),
        ({"scheduling": {"gang": "Kueue", "queue": "q"}}, "worker-1", ["master-0", "worker-0"]),
    ],
)
@pytest.mark.parametrize("how", [World.evict, lambda world, name: world.exit(name, 137)])
def test_only_the_lost_pod_is_replaced(shape, lost, also, how):
    world = in_place(**shape)
    before = world.uids()

    how(world, lost)
    world.settle(10)

    assert {name for name, uid in world.uids().items() if before[name] != uid} == {lost, *also}
    assert (world.status.reason, world.status.restarts) == ("Training", 1)


def test_a_host_that_gives_up_restarts_the_attempt():
    world = in_place()

    world.exit("master-0", 75)
    world.settle(10)

    assert (world.status.attempt, world.status.failures) == (2, 1)


def test_each_crash_counts_once_until_the_job_gets_further():
    world = in_place({"backoffLimit": 2})
    before = world.uids()

    crash(world, 2)
    world.change("master-0", progress=ProgressLine(step=5, crashes=2))
    world.settle()
    assert (world.status.failures, world.status.restarts, world.uids()) == (2, 2, before)
    assert world.status.restart_cause == "worker-1's trainer was killed by signal 9"

    world.change("master-0", progress=ProgressLine(step=9, checkpoint=9, crashes=2))
    crash(world, 4)
    assert (world.status.phase, world.status.failures) == ("Running", 2)

    crash(world, 5)
    assert (world.status.reason, world.status.failures) == ("BackoffLimitExceeded", 3)


@pytest.mark.parametrize(("policy", "phase"), [("Never", "Failed"), ("OnFailure", "Succeeded")])
def test_a_crash_that_is_heard_of_only_at_the_end_still_counts(policy, phase):
    world = in_place({"restartPolicy": policy})

    world.exit("master-0", 0, result=Result(step=9, crashes=1))
    world.settle()

    assert (world.status.phase, world.status.failures) == (phase, 1)


def test_a_leader_that_is_lost_as_it_ends_gets_its_followers_back():
    world = in_place()

    world.exit("worker-0", 0)
    world.evict("master-0")
    world.settle()
    world.exit("worker-1", 0)
    world.settle(20)

    assert world.status.ready == "3/3"


@pytest.mark.parametrize(
    ("fewest", "phase", "reason"), [(1, "Running", "ShortHanded"), (2, "Pending", "Unschedulable")]
)
def test_a_job_runs_with_the_fewest_workers_and_says_so(fewest, phase, reason):
    world = World(worker={"replicas": 2, "minReplicas": fewest})
    assert len(world.reconcile().start) == 1 + fewest
    world.reconcile()
    world.change("worker-0", blocker=Cause("Unschedulable", "no node has room"))
    world.settle(1000)

    assert (world.status.phase, world.status.reason, world.status.ready) == (phase, reason, "2/3")
    assert ("training with 1 of 2 workers" in world.status.message) == (fewest == 1)

    world.change("worker-0", blocker=None)
    world.settle()
    assert (world.status.reason, world.status.restarts) == ("Training", 0)


def test_turning_it_on_restarts_a_job_and_leaving_it_off_does_not():
    specs = [{}, {"runPolicy": {"restartInPlace": False}}, {"runPolicy": {"restartInPlace": True}}]
    stored, off, on = (make_job(**spec).spec.revision for spec in specs)

    assert stored == off != on
