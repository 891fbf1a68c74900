"""What the planner leaves to the hosts, and what it still decides."""

import pytest

from qnd_api import crd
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


FIT = ["python", "-m", "qnd.fit", "train.py"]


@pytest.mark.parametrize(
    ("command", "chosen", "is_on"),
    [
        (FIT, None, True),
        (["sh", "-c", "cd /x && python -m qnd.fit train.py"], None, True),
        (FIT, False, False),
        (["python", "train.py"], None, False),
        (["python", "train.py"], True, True),
    ],
)
def test_it_is_the_default_for_fit_and_a_choice_survives_every_form(command, chosen, is_on):
    policy = {} if chosen is None else {"restartInPlace": chosen}
    spec = make_job(command=command, runPolicy=policy).spec

    for form in (spec.to_json(), spec.to_short_json()):
        assert form.get("runPolicy", {}).get("restartInPlace", "unset") == policy.get(
            "restartInPlace", "unset"
        )
        assert type(spec).model_validate(form).restarts_in_place == is_on


@pytest.mark.parametrize(
    "own",
    [
        {"image": "mine"},
        {"template": {"spec": {"containers": [{"name": "trainer", "image": "a"}]}}},
    ],
)
def test_in_a_users_image_it_is_the_default_only_if_the_command_names_the_python(own):
    commands = [FIT, ["sh", "-c", ". venv/bin/activate && python -m qnd.fit train.py"]]

    assert [make_job(command=x, **own).spec.restarts_in_place for x in commands] == [True, False]


@pytest.mark.parametrize(
    ("changes", "is_on"),
    [
        ({}, True),
        ({"image": "mine"}, True),
        ({"master": {"replicas": 0}, "worker": {"replicas": 2}}, True),
        ({"runPolicy": {"restartInPlace": False}}, False),
        ({"worker": {}}, False),
        ({"worker": {}, "evaluator": {"replicas": 1}}, False),
        ({"ps": {"replicas": 1}}, False),
        ({"injectFlags": False}, False),
        ({"command": ["sh", "train.sh"]}, False),
    ],
)
def test_it_is_the_default_for_all_reduce_by_a_program_that_has_qnd(changes, is_on):
    job = make_job(**{"command": ["python", "train.py"], "worker": {"replicas": 1}} | changes)

    assert job.spec.restarts_in_place == is_on


def test_the_api_server_fills_in_no_choice():
    (version,) = crd.definition()["spec"]["versions"]
    spec = version["schema"]["openAPIV3Schema"]["properties"]["spec"]
    field = spec["properties"]["runPolicy"]["properties"]["restartInPlace"]

    assert field.keys() == {"type", "description"}


def counts(world):
    workers = world.status.roles["worker"]
    return world.status.ready, workers.desired, workers.running


@pytest.mark.parametrize("shape", [{}, {"masters": 0}, {"ps": 1}, {"evaluators": 1}])
@pytest.mark.parametrize(
    "worker", [{"replicas": 2}, {"replicas": 5}, {"replicas": 4, "minReplicas": 2}]
)
def test_scaling_keeps_the_other_pods_and_counts_as_no_fault(shape, worker):
    world = in_place(workers=3, **shape)
    before, size = world.uids(), worker["replicas"]

    world.edit(worker=worker)
    world.settle(100)

    status, total = world.status, len(before) - 3 + size
    assert world.tasks.keys() == {task.name for task in world.job.spec.tasks}
    assert all(before.get(name, uid) == uid for name, uid in world.uids().items())
    assert (status.reason, status.attempt, status.restarts) == ("Training", 1, 0)
    assert counts(world) == (f"{total}/{total}", size, size)


@pytest.mark.parametrize(
    ("shape", "workers"),
    [
        ({"workers": 0}, 1),
        ({"workers": 1}, 0),
        ({"masters": 0, "workers": 1}, 2),
        ({"scheduling": {"gang": "Volcano"}}, 3),
        ({"policy": {"restartInPlace": False}}, 3),
    ],
)
def test_scaling_restarts_a_job_that_is_alone_or_a_gang(shape, workers):
    world = in_place(**shape)

    world.edit(worker={"replicas": workers})
    world.settle(100)

    assert (world.status.reason, world.status.attempt) == ("Training", 2)


def test_a_worker_that_is_wanted_again_waits_for_its_old_pod_to_go():
    world = in_place()
    before = world.uids()
    world.edit(worker={"replicas": 1})
    world.reconcile()
    assert world.stopping() == {"worker-1"}

    world.edit(worker={"replicas": 2})
    assert not world.reconcile().start
    assert world.status.phase == "Running"
    world.settle(100)

    assert {name for name, uid in world.uids().items() if before[name] != uid} == {"worker-1"}
    assert (world.status.reason, world.status.restarts) == ("Training", 0)


@pytest.mark.parametrize("has_stopped", [False, True])
@pytest.mark.parametrize("size", [1, 3])
def test_a_job_that_is_scaled_while_suspended_resumes_with_that_size(has_stopped, size):
    world = in_place()
    world.edit(suspend=True)
    (world.settle if has_stopped else world.reconcile)()

    world.edit(worker={"replicas": size})
    world.settle(100)
    assert (world.status.phase, world.tasks) == ("Suspended", {})

    world.edit(suspend=False)
    world.settle(100)
    assert (world.status.reason, world.status.restarts) == ("Training", 0)
    assert counts(world) == (f"{size + 1}/{size + 1}", size, size)


def test_a_job_that_grows_trains_on_and_says_what_it_waits_for():
    world = in_place()
    world.edit(worker={"replicas": 3})
    world.reconcile()
    assert world.status.message == "training with 2 of 3 workers; the others are starting"

    world.change("worker-2", blocker=Cause("Unschedulable", "no node has room"))
    world.settle(10_000)

    assert (world.status.phase, counts(world)) == ("Running", ("3/4", 3, 2))
    assert world.status.message == "training with 2 of 3 workers; worker-2: no node has room"
