"""Random orders of faults, node moves, edits and operator crashes."""

import random

import pytest

from world import World


def random_world(rng):
    workers = rng.randint(0, 3)
    return World(
        ps=rng.randint(0, 2),
        workers=workers,
        evaluators=rng.randint(0, 1),
        masters=rng.randint(0, 1) if workers else 1,
        runPolicy={"backoffLimit": 1000},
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
    assert not any(task.leads and not task.exited for task in result.abandon)
    assert not {task.name for task in result.start} & set(world.status.ledger.finished)
    assert result.wake_at is None or result.wake_at > world.now
    assert not before.ended or before.phase == world.status.phase
    leader = next((task for task in tasks.values() if task.leads), None)
    ps = [tasks.get(name) for name in {*before.ledger.created, *tasks} if name.startswith("ps")]
    if leader and leader.running and all(task and task.running for task in ps):
        lost_node = leader.stopping and (world.now - leader.stop_deadline).total_seconds() >= 60
        assert lost_node or not any(task.id.role == "ps" for task in result.stop)


def finish(world):
    world.edit(suspend=False)
    world.settle(1000)
    assert world.status.phase == "Running"
    assert {task.name for task in world.job.spec.tasks} == set(world.tasks)
    for name in world.tasks:
        world.exit(name, 0)
    world.settle()
    assert world.status.phase == "Succeeded"


@pytest.mark.parametrize("seed", range(4))
def test_a_job_outlives_any_order_of_transient_faults(seed):
    rng = random.Random(seed)
    for _ in range(25):
        world, faults = random_world(rng), 0
        for _ in range(80):
            name = rng.choice(list(world.tasks) or [None])
            move = rng.choices(["plan", "obey", "wait", "fault", "edit"], [8, 12, 2, 2, 1])[0]
            if move == "plan":
                checked_reconcile(world, act=rng.random() < 0.8)
            elif move == "wait":
                world.wait(rng.choice([1, 4, 20]))
            elif move == "edit":
                edits = [{"suspend": rng.random() < 0.5}, {"args": [str(rng.random())]}]
                world.edit(**rng.choice(edits))
            elif name and move == "obey":
                world.obey(name)
            elif name and world.tasks[name].running:
                faults += 1
                fault = rng.choice([world.evict, world.delete, world.tasks.pop, 75, 137])
                fault(name) if callable(fault) else world.exit(name, fault)
        finish(world)
        assert world.status.failures + world.status.disruptions == world.status.restarts <= faults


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
