"""Random orders of faults, node moves, edits and operator crashes."""

import functools
import random

import pytest

from qnd_api.planner import Capacity
from qnd_api.planner.queueing import Competitor
from qnd_api.progress import ProgressLine
from qnd_api.status import Lack, Shortage
from world import NOON, World

LACK = Lack(resource="pods", reason="QuotaExceeded", message="", quota="lab/few")


def random_world(rng, *, in_place=False):
    workers = rng.randint(0, 3)
    return World(
        ps=rng.randint(0, 2),
        workers=workers,
        evaluators=rng.randint(0, 1),
        masters=rng.randint(0, 1) if workers else 1,
        runPolicy={"backoffLimit": 1000, "restartInPlace": in_place},
    )


def checked_reconcile(world, *, act):
    tasks, before = dict(world.tasks), world.status
    result = world.reconcile(act=False)
    counted = (world.status.failures, world.status.disruptions, world.status.attempt)
    world.reconcile(act=act)

    # An operator that starts again, and sees the same, counts nothing twice.
    assert counted == (world.status.failures, world.status.disruptions, world.status.attempt)
    assert sum(task.leads and not task.exited for task in world.tasks.values()) <= 1
    assert len({task.attempt for task in world.tasks.values()}) <= 1
    assert world.fenced or not any(task.leads and not task.exited for task in result.abandon)
    assert all(task.node_unreachable or task.stop_deadline < world.now for task in result.abandon)
    assert not {task.name for task in result.start} & set(world.status.planner_state.finished)
    assert result.wake_at is None or result.wake_at > world.now
    assert not before.ended or before.phase == world.status.phase
    leader = next((task for task in tasks.values() if task.leads), None)
    ps = [
        tasks.get(name) for name in {*before.planner_state.created, *tasks} if name.startswith("ps")
    ]
    gave_back = world.status.planner_state.shortage or before.planner_state.shortage
    if not gave_back and all(t and t.running and not t.node_unreachable for t in (leader, *ps)):
        lost_node = leader.stopping and (world.now - leader.stop_deadline).total_seconds() >= 60
        assert lost_node or not any(task.id.role == "ps" for task in result.stop)


def finish(world):
    world.edit(suspend=False)
    world.capacity = None
    for name in world.tasks:
        world.change(name, node_unreachable=False)
    world.settle(1000)
    assert world.status.phase == "Running"
    assert {task.name for task in world.job.spec.tasks} == set(world.tasks)
    for name in world.tasks:
        world.exit(name, 0)
    world.settle()
    assert world.status.phase == "Succeeded"


def random_capacity(rng):
    elder = Competitor(
        shortage=Shortage(lack=LACK, since=NOON), older=True, holds=rng.random() < 0.5
    )
    return Capacity(
        refusal=rng.choice([None, LACK]),
        competitors=rng.choice([[], [elder]]),
        fits=rng.random() < 0.7,
        will_free=rng.random() < 0.5,
    )


@pytest.mark.parametrize("seed", range(4))
def test_a_job_outlives_any_order_of_transient_faults(seed):
    rng = random.Random(seed)
    for _ in range(25):
        world, faults = random_world(rng, in_place=rng.random() < 0.5), 0
        world.fenced = rng.random() < 0.5
        for _ in range(80):
            name = rng.choice(list(world.tasks) or [None])
            move = rng.choices(
                ["plan", "obey", "wait", "fault", "edit", "quota"], [8, 12, 2, 2, 1, 1]
            )[0]
            if move == "plan":
                checked_reconcile(world, act=rng.random() < 0.8)
            elif move == "wait":
                world.wait(rng.choice([1, 4, 20]))
            elif move == "edit":
                edits = [{"suspend": rng.random() < 0.5}, {"args": [str(rng.random())]}]
                world.edit(**rng.choice(edits))
            elif move == "quota":
                world.capacity = random_capacity(rng)
            elif name and world.tasks[name].node_unreachable:
                world.change(name, node_unreachable=rng.random() < 0.8)
            elif name and move == "obey":
                world.obey(name)
            elif name and world.tasks[name].running:
                faults += 1
                unplug = functools.partial(world.change, node_unreachable=True)
                fault = rng.choice(
                    [world.evict, world.delete, world.tasks.pop, unplug, 75, 137, 143]
                )
                fault(name) if callable(fault) else world.exit(name, fault)
        finish(world)
        assert world.status.failures + world.status.disruptions == world.status.restarts <= faults


@pytest.mark.parametrize("ephemeral", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_a_job_fails_just_when_it_has_long_got_no_further(seed, ephemeral):
    rng = random.Random(seed)
    world = World.running(output={"ephemeral": ephemeral}, runPolicy={"backoffLimit": 2})
    highest = in_a_row = 0
    while in_a_row <= 2:
        assert world.status.phase == "Running"
        checkpoints = sorted(rng.sample(range(1, 60), rng.randint(0, 3)))
        for step in checkpoints:
            world.change("master-0", progress=ProgressLine(step=step, checkpoint=step))
            checked_reconcile(world, act=True)
        in_a_row = 1 if max(checkpoints, default=0) > highest else in_a_row + 1
        highest = max([highest, *checkpoints])
        world.exit("master-0", 137)
        world.settle(10)
        assert world.status.failures == in_a_row
    assert world.status.reason == "BackoffLimitExceeded"


@pytest.mark.parametrize("seed", range(4))
def test_one_eviction_counts_once_however_its_symptoms_arrive(seed):
    rng = random.Random(seed)
    for _ in range(50):
        world = random_world(rng)
        world.settle()
        victim = rng.choice([t.name for t in world.tasks.values() if t.leads or t.id.role == "ps"])
        peers = [n for n in world.tasks if n != victim and not n.startswith("evaluator")]
        events = [victim, *rng.sample(peers, rng.randint(0, len(peers)))]
        rng.shuffle(events)
        for name in events:
            world.evict(name) if name == victim else world.exit(name, 75)
            if rng.random() < 0.7:
                checked_reconcile(world, act=rng.random() < 0.8)
        finish(world)
        assert (world.status.failures, world.status.disruptions) == (0, 1)
