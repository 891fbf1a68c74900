import pytest

from qnd_api.progress import EvaluationLine, ProgressLine
from qnd_api.result import Result
from qnd_api.tasks import Cause
from world import World

NO_GPU = Cause("NoGPU", "no node has one")


def conditions(world):
    return {condition.type: condition.status for condition in world.status.conditions}


def test_the_job_succeeds_with_its_leader_and_reports_its_result():
    world = World.running(ps=1, workers=1)
    world.change("master-0", progress=ProgressLine(step=5, steps=9, loss=2.0))
    world.change("worker-0", progress=ProgressLine(step=6))
    world.settle()
    assert (world.status.progress.step, world.status.ready) == (5, "3/3")

    world.exit("master-0", 0, lingers=True, result=Result(step=9, metrics={"accuracy": 0.5}))
    world.settle()

    assert (world.status.progress.step, world.status.metrics) == (9, {"accuracy": 0.5})
    assert conditions(world) == {"Running": "False", "Succeeded": "True"}


def test_the_metrics_may_be_those_of_an_earlier_checkpoint():
    world = World.running()
    world.exit("master-0", 0, result=Result(step=9, metrics={"loss": 0.5}, metrics_step=3))
    world.settle()
    assert (world.status.progress.step, world.status.metrics_step) == (9, 3)


def test_a_leader_that_was_told_to_stop_has_not_succeeded():
    world = World.running()
    world.delete("master-0")
    world.exit("master-0", 0)
    world.settle()
    assert (world.status.phase, world.status.attempt) == ("Running", 2)


def test_a_finished_task_is_not_run_again():
    world = World.running(ps=1, workers=1)
    world.exit("worker-0", 0)
    world.settle()
    del world.tasks["worker-0"]
    world.settle(60)
    assert (set(world.tasks), world.status.restarts) == ({"master-0", "ps-0"}, 0)


def test_the_evaluator_starts_once_the_leader_has_a_node():
    world = World(evaluators=1)
    world.reconcile()
    assert not world.reconcile().start
    world.change("master-0", node="node-b")
    assert [task.name for task in world.reconcile().start] == ["evaluator-0"]


def test_after_training_only_the_evaluator_matters():
    world = World.running(ps=1, evaluators=1)
    world.exit("master-0", 0)
    world.exit("ps-0", 1)
    world.evict("evaluator-0")
    world.settle(60)
    world.change("evaluator-0", evaluation=EvaluationLine(step=9, metrics={"loss": 1.0}))
    world.settle()
    assert (world.status.reason, world.status.metrics_step) == ("Evaluating", 9)

    world.exit("evaluator-0", 0)
    world.settle()
    assert (world.status.phase, world.status.attempt) == ("Succeeded", 1)


@pytest.mark.parametrize(
    ("policy", "code", "left"),
    [
        ("Running", 0, {"master-0"}),
        ("Running", 1, {"master-0"}),
        ("All", 0, set()),
        ("All", 1, set()),
        ("None", 0, {"master-0", "ps-0"}),
        ("None", 1, {"master-0", "ps-0"}),
    ],
)
def test_clean_pod_policy(policy, code, left):
    world = World.running(ps=1, runPolicy={"cleanPodPolicy": policy})
    world.exit("master-0", code)

    world.settle(14)
    assert code or "ps-0" in world.tasks
    world.settle(1)

    assert set(world.tasks) == left
    assert world.status.phase == ("Failed" if code else "Succeeded")


def test_the_deadline_stops_the_leader_first_whatever_the_clean_pod_policy():
    world = World.running(ps=1, runPolicy={"activeDeadlineSeconds": 60, "cleanPodPolicy": "None"})
    assert (world.reconcile().wake_at - world.now).total_seconds() == 60

    world.wait(60)
    world.reconcile()
    assert (world.status.reason, world.stopping()) == ("DeadlineExceeded", {"master-0"})
    world.settle()
    assert not world.tasks


def test_a_suspended_job_has_no_tasks_and_no_running_clock():
    world = World.running(ps=1, runPolicy={"activeDeadlineSeconds": 60})
    world.edit(suspend=True)
    world.settle(1000)
    assert (world.tasks, conditions(world)["Suspended"]) == ({}, "True")

    world.edit(suspend=False, args=["-v"])
    world.settle(59)
    assert (world.status.phase, world.status.attempt, world.status.restarts) == ("Running", 2, 0)


def test_a_job_that_cannot_start_says_why_and_times_out():
    world = World(runPolicy={"pendingTimeoutSeconds": 60})
    world.reconcile()
    world.change("master-0", queued=True)
    world.settle(1000)

    world.change("master-0", queued=False, blocker=NO_GPU)
    world.settle(59)
    assert (world.status.phase, world.status.message) == ("Pending", "master-0: no node has one")
    world.settle(1)
    assert world.status.reason == "PendingTimeout"
    assert "no node has one" in world.status.message


def test_the_pending_timeout_is_for_the_first_start_only():
    world = World.running(runPolicy={"pendingTimeoutSeconds": 60})
    del world.tasks["master-0"]
    world.reconcile()
    world.change("master-0", blocker=NO_GPU)
    world.settle(1000)
    assert (world.status.phase, world.status.reason) == ("Restarting", "NoGPU")


def test_the_job_is_deleted_at_its_ttl_and_is_final_until_then():
    world = World.running(runPolicy={"ttlSecondsAfterFinished": 100})
    world.exit("master-0", 0)
    world.settle()
    world.edit(args=["-v"], suspend=True)

    assert not world.settle(99).delete_job
    assert world.settle(1).delete_job
    assert (world.status.phase, world.status.attempt) == ("Succeeded", 1)


def test_the_status_says_that_fewer_workers_would_do_for_as_long_as_the_leader_does():
    world, said = World.running(workers=1), []
    for step, needed in enumerate([1, None, 1]):
        world.change("master-0", progress=ProgressLine(step=step, tasks_needed=needed))
        world.settle()
        said.append(world.status.progress.tasks_needed)
    world.exit("master-0", 0, result=Result(step=9))
    world.settle()

    assert [*said, world.status.progress.tasks_needed] == [1, None, 1, 1]
