import pytest

from qnd_api import exit_codes
from qnd_api.progress import ProgressLine
from qnd_api.result import Result
from qnd_api.tasks import Cause
from world import World

ALL = {"master-0", "ps-0", "worker-0", "worker-1", "evaluator-0"}


def full_job(**spec):
    return World.running(ps=1, workers=2, evaluators=1, **spec)


def replaced_since(world, before):
    assert world.status.phase == "Running"
    return {name for name, uid in world.uids().items() if before.get(name) != uid}


@pytest.mark.parametrize(
    ("shape", "lost", "replaced"),
    [
        ({}, "worker-1", {"worker-1"}),
        ({}, "evaluator-0", {"evaluator-0"}),
        ({}, "ps-0", ALL),
        ({}, "master-0", ALL),
        ({"ps": 0}, "worker-1", ALL - {"ps-0"}),
        ({"masters": 0}, "worker-0", ALL - {"master-0"}),
        ({"masters": 0}, "worker-1", {"worker-1"}),
        ({"scheduling": {"gang": "Kueue", "queue": "q"}}, "worker-1", ALL),
    ],
)
@pytest.mark.parametrize("how", [World.evict, World.delete, lambda w, name: w.tasks.pop(name)])
def test_a_disruption_replaces_only_what_it_must(shape, lost, replaced, how):
    world = World.running(**{"ps": 1, "workers": 2, "evaluators": 1} | shape)
    before = world.uids()

    how(world, lost)
    world.settle()

    assert replaced_since(world, before) == replaced
    assert (world.status.failures, world.status.disruptions, world.status.restarts) == (0, 1, 1)


@pytest.mark.parametrize(
    ("policy", "code", "oom", "phase", "reason"),
    [
        ("OnTransientFailure", 75, False, "Running", "Training"),
        ("OnTransientFailure", 137, False, "Running", "Training"),
        ("OnTransientFailure", 1, False, "Failed", "Error"),
        ("OnTransientFailure", 128, False, "Failed", "Error"),
        ("OnTransientFailure", 255, False, "Failed", "Error"),
        ("OnTransientFailure", 137, True, "Failed", "OOMKilled"),
        ("OnFailure", 1, False, "Running", "Training"),
        ("OnFailure", 137, True, "Running", "Training"),
        ("Never", 75, False, "Failed", "TransientError"),
    ],
)
@pytest.mark.parametrize("task", ["master-0", "worker-1"])
def test_an_exit_counts_once_and_recovers_as_the_policy_says(
    task, policy, code, oom, phase, reason
):
    world = full_job(runPolicy={"restartPolicy": policy})

    world.exit(task, code, out_of_memory=oom)
    world.settle(60)

    status = world.status
    assert (status.phase, status.reason, status.failures) == (phase, reason, 1)
    assert (status.last_failure.pod, status.last_failure.exit_code) == (f"demo-{task}", code)


def test_never_fails_on_a_disruption_too():
    world = full_job(runPolicy={"restartPolicy": "Never"})
    world.evict("worker-0")
    world.settle()
    assert (world.status.phase, world.status.message) == ("Failed", "worker-0 was evicted")


def test_the_back_off_doubles_until_the_limit_is_passed():
    world = World.running(runPolicy={"backoffLimit": 3})
    waits = []
    for _ in range(3):
        world.exit("master-0", 75)
        waits.append((world.settle().wake_at - world.now).total_seconds())
        assert (world.status.phase, world.status.reason) == ("Restarting", "BackOff")
        world.settle(waits[-1])
    world.exit("master-0", 75)
    world.settle()

    assert waits == [1, 2, 4]
    assert (world.status.phase, world.status.reason) == ("Failed", "BackoffLimitExceeded")


@pytest.mark.parametrize(("checkpoint", "failures"), [(100, 1), (200, 0)])
def test_only_a_newer_checkpoint_forgives_failures(checkpoint, failures):
    world = World.running()
    world.exit("master-0", 75, result=Result(step=150, checkpoint=100))
    world.settle(10)

    world.change("master-0", progress=ProgressLine(step=250, checkpoint=checkpoint))
    world.settle()

    assert (world.status.failures, world.status.restarts) == (failures, 1)


@pytest.mark.parametrize("output", [{"ephemeral": True}, {}])
def test_getting_as_far_as_before_is_no_progress(output):
    world = World.running(output=output, runPolicy={"backoffLimit": 2})
    for _ in range(3):
        for checkpoint in (50, 100):
            world.change("master-0", progress=ProgressLine(step=checkpoint, checkpoint=checkpoint))
            world.settle()
        world.exit("master-0", 137)
        world.settle(10)
    assert world.status.reason == "BackoffLimitExceeded"


@pytest.mark.parametrize(("checkpoint", "failures"), [(140, 1), (160, 0)])
def test_with_ephemeral_output_a_checkpoint_must_pass_the_highest_step(checkpoint, failures):
    world = World.running(output={"ephemeral": True})
    world.exit("master-0", 75, result=Result(step=150, checkpoint=100))
    world.settle(10)
    world.change("master-0", progress=ProgressLine(step=checkpoint, checkpoint=checkpoint))
    world.settle()
    assert world.status.failures == failures


@pytest.mark.parametrize("code", [0, 137, 143])
@pytest.mark.parametrize(
    ("reason", "phase"), [("OutOfDisk", "Failed"), ("DiskPressure", "Running")]
)
def test_an_eviction_for_its_own_files_is_a_failure(code, reason, phase):
    world = World.running(workers=1)
    world.exit("master-0", code, overuse=Cause(reason, "used too much"))
    world.settle(10)
    assert (world.status.phase, world.status.failures) == (phase, 1)
    assert world.status.last_failure.reason == reason


@pytest.mark.parametrize("task", ["master-0", "worker-1"])
def test_an_exit_waits_for_the_kubelet_to_say_why(task):
    world = full_job()
    world.exit(task, 143, lingers=True)
    world.settle(1)
    world.change(task, lingers=False, overuse=Cause("OutOfDisk", "used too much"))
    world.settle(10)
    assert (world.status.phase, world.status.reason) == ("Failed", "OutOfDisk")


@pytest.mark.parametrize("task", ["master-0", "worker-1"])
def test_a_node_shuts_down_only_once(task):
    world = full_job()
    counts = []
    for node in ("spot-a", "spot-b", "spot-b"):
        world.exit(task, 143, node=node)
        world.settle(10)
        counts.append((world.status.disruptions, world.status.failures))
    assert counts == [(1, 0), (2, 0), (2, 1)]


@pytest.mark.parametrize(("seconds", "replaced"), [(99, set()), (100, {"worker-1"})])
def test_a_node_may_come_back_within_node_lost_seconds(seconds, replaced):
    world = full_job(runPolicy={"nodeLostSeconds": 100})
    before = world.uids()
    world.change("worker-1", node_unreachable=True)
    world.settle()
    assert (world.status.reason, world.status.ready) == ("NodeUnreachable", "4/5")

    world.settle(seconds)
    world.change("worker-1", node_unreachable=False)
    world.settle(1000)
    assert replaced_since(world, before) == replaced


def test_a_job_that_kueue_did_not_take_says_so():
    world = World.running(scheduling={"gang": "Kueue", "queue": "q"})
    world.change("master-0", skipped_queue=True)
    world.settle()
    assert (world.status.phase, world.status.reason) == ("Running", "NotQueued")


@pytest.mark.parametrize("symptom", ["master-0", "worker-0"])
def test_a_disruption_that_is_seen_late_takes_the_blame(symptom):
    world = full_job()
    world.exit(symptom, 75)
    world.reconcile()

    world.wait(2)
    world.evict("ps-0")
    world.settle(60)

    assert (world.status.failures, world.status.disruptions, world.status.attempt) == (0, 1, 2)


def test_the_first_exit_is_blamed_even_if_it_is_seen_last():
    world = full_job()
    killed_at = world.now
    world.wait(1)
    world.exit("worker-0", 1)
    world.reconcile()

    world.change("ps-0", exit_code=137, exited_at=killed_at)
    world.settle(60)

    assert (world.status.phase, world.status.last_failure.pod) == ("Running", "demo-ps-0")


def test_an_error_is_blamed_and_not_the_tasks_that_lost_their_peer():
    world = full_job()
    world.exit("ps-0", 75)
    world.reconcile()

    world.wait(2)
    world.exit("master-0", 1, result=Result(step=7, error="the loss is NaN"))
    world.settle()

    assert world.status.message == "master-0 exited with code 1: the loss is NaN"
    assert (world.status.phase, world.status.failures) == ("Failed", 1)


def test_how_a_task_answers_a_stop_is_not_held_against_it():
    world = full_job()
    world.exit("worker-0", 75)
    world.exit("ps-0", 75)
    world.reconcile()

    world.wait(2)
    world.exit("master-0", 1)
    world.settle(60)

    assert (world.status.phase, world.status.failures) == ("Running", 1)


@pytest.mark.parametrize("edit", [{"suspend": True}, {"args": ["-v"]}, {"worker": {"replicas": 3}}])
def test_the_leader_saves_before_the_others_are_stopped(edit):
    world = full_job()

    world.edit(**edit)
    world.reconcile()
    world.reconcile()
    assert world.stopping() == {"master-0"}

    world.exit("master-0", 143)
    world.reconcile()
    assert world.stopping() == ALL
    world.settle()
    assert (world.status.attempt, world.status.restarts) == (2, 0)


def test_an_evicted_leader_keeps_its_ps_until_it_has_saved():
    world = full_job()
    world.evict("master-0")
    world.reconcile()
    assert world.stopping() == {"master-0"}


def test_nobody_waits_for_a_save_that_a_dead_ps_has_made_impossible():
    world = full_job()
    world.exit("ps-0", 137)
    world.reconcile()
    assert world.stopping() == ALL - {"ps-0"}


@pytest.mark.parametrize(
    "edit",
    [
        {"runPolicy": {"backoffLimit": 1}},
        {"tensorboard": {"enabled": True}},
        {"networkPolicy": False},
        {"output": {"storage": "20Gi"}},
    ],
)
def test_an_edit_that_does_not_shape_the_pods_restarts_nothing(edit):
    world = full_job()
    before = world.uids()
    world.edit(**edit)
    world.settle(60)
    assert replaced_since(world, before) == set()


def test_a_pod_on_a_lost_node_is_abandoned():
    world = full_job()
    before = world.uids()
    world.change("ps-0", node_unreachable=True)
    world.exit("master-0", 75)

    world.settle()

    assert replaced_since(world, before) == ALL
    assert (world.status.failures, world.status.disruptions) == (0, 1)


def test_a_leader_on_a_lost_node_is_waited_for():
    world = full_job()
    world.change("master-0", node_unreachable=True)
    world.evict("master-0")

    world.settle(86400)
    assert set(world.tasks) == {"master-0"}
    assert (world.status.phase, world.status.reason) == ("Restarting", "LeaderOnLostNode")

    del world.tasks["master-0"]
    world.settle()
    assert (world.status.phase, world.status.disruptions) == ("Running", 1)


def test_a_task_that_was_never_made_is_no_loss():
    world = World(ps=1, workers=1)
    world.reconcile(act=False)
    world.settle()
    assert (world.status.phase, world.status.restarts, world.status.attempt) == ("Running", 0, 1)


def test_a_kill_is_blamed_before_an_error_and_a_lost_peer_last():
    assert sorted([75, 134, 1, 137], key=exit_codes.blame_rank) == [137, 1, 134, 75]
