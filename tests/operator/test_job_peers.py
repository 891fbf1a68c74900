"""A job's Secret, the size that its leader is told, and conflicts in making its objects."""

import json
import logging

import pytest

from qnd_api import names, variables
from qnd_api.kube.protocol import ApiError, refusal
from qnd_api.kube.resources import SECRETS
from qnd_api.launch import trainer_container
from qnd_operator.controller import Controller
from qnd_operator.settings import Settings
from qnd_operator.store import JobKey

IN_PLACE = {"worker": {"replicas": 2}, "runPolicy": {"restartInPlace": True}}
QUOTA_FULL = ApiError(403, "is forbidden: exceeded quota: few, requested: secrets=1", "Forbidden")
NO_RIGHT = ApiError(403, 'secrets is forbidden: cannot create resource "secrets"', "Forbidden")
QUOTA_CONFLICT = {
    "reason": "Conflict",
    "message": 'Operation cannot be fulfilled on resourcequotas "few": it has been modified',
}


def secrets(lab):
    return lab.api.under(SECRETS.path("lab"))


def variable(pod, name):
    return next((each for each in trainer_container(pod)["env"] if each["name"] == name), None)


def refuse(lab, kind, error):
    """Returns what ends that."""
    create = lab.api.create

    async def refusing(path, body, **options):
        if body["kind"] == kind:
            raise error
        return await create(path, body, **options)

    lab.api.create = refusing
    return lambda: setattr(lab.api, "create", create)


def test_each_job_has_a_secret_that_comes_first_and_shows_nowhere_else(lab):
    for name in ("job", "other"):
        lab.submit(name, worker={"replicas": 1})
    lab.settle()

    first, second = secrets(lab)
    ((key, text),) = first["stringData"].items()
    assert len(text) >= 32
    assert [each for each in lab.api.objects.values() if text in json.dumps(each)] == [first]
    assert [owner["uid"] for owner in first["metadata"]["ownerReferences"]] == ["uid-job"]
    assert second["metadata"]["name"] != first["metadata"]["name"]
    source = {"secretKeyRef": {"name": first["metadata"]["name"], "key": key}}
    found = [variable(pod, variables.SECRET)["valueFrom"] for pod in lab.pods("job").values()]
    assert found == [source] * 2
    kinds = [path.split("/")[-2] for _, path in lab.api.writes]
    assert kinds.index("secrets") < kinds.index("pods")


def test_a_job_of_one_training_task_has_no_secret_until_it_grows(lab):
    lab.submit(evaluator={"replicas": 1}, output={})
    lab.settle()
    assert not secrets(lab)
    assert not any(variable(pod, variables.SECRET) for pod in lab.pods().values())

    lab.edit(worker={"replicas": 1})
    lab.settle(100)

    assert len(secrets(lab)) == 1
    assert variable(lab.pods()["job-master-0"], variables.SECRET)


@pytest.mark.parametrize("error", [None, QUOTA_FULL])
def test_a_new_operator_keeps_the_secret_of_a_running_job(lab, error):
    lab.submit(**IN_PLACE)
    lab.settle()
    before = secrets(lab)
    if error:
        refuse(lab, "Secret", error)

    lab.restart_operator()
    lab.exit("job-worker-0", 137)
    lab.settle(100)

    assert (secrets(lab), lab.status()["reason"], lab.status()["restarts"]) == (
        before,
        "Training",
        1,
    )


@pytest.mark.parametrize("is_new_operator", [False, True])
@pytest.mark.parametrize("is_waiting", [False, True])
def test_a_deleted_secret_is_made_again_for_the_next_task(lab, is_new_operator, is_waiting):
    lab.submit(**IN_PLACE)
    lab.settle()
    (before,) = secrets(lab)
    lab.api.remove(SECRETS.path("lab", name := before["metadata"]["name"]))
    if is_new_operator:
        lab.restart_operator()

    if is_waiting:
        state = {"reason": "CreateContainerConfigError", "message": f'secret "{name}" not found'}
        container = {"name": names.CONTAINER, "state": {"waiting": state}}
        lab.change("job-worker-0", phase="Pending", containerStatuses=[container])
    else:
        lab.exit("job-worker-0", 137)
    lab.settle(10)

    (after,) = secrets(lab)
    assert (after["stringData"] != before["stringData"]) == is_new_operator
    assert ("NewSecret" in lab.events) == is_new_operator


@pytest.mark.parametrize(
    ("error", "has_run", "reason"),
    [
        (QUOTA_FULL, False, "QuotaExceeded"),
        (NO_RIGHT, False, "AdmissionRefused"),
        (NO_RIGHT, True, "AdmissionRefused"),
    ],
)
def test_a_refused_secret_holds_up_the_pods_and_says_so(lab, error, has_run, reason):
    allow = refuse(lab, "Secret", error)
    lab.submit(worker={"replicas": int(not has_run)})
    if has_run:
        lab.settle()
        lab.edit(worker={"replicas": 1})
    lab.settle(100)
    assert (lab.status()["reason"], lab.pods()) == (reason, {})
    assert "Secret job-" in lab.status()["message"]

    allow()
    lab.settle(100)

    assert (lab.status()["reason"], len(secrets(lab))) == ("Training", 1)


def test_only_the_leader_is_told_of_a_new_size_and_only_once(lab):
    def sizes():
        told = ((name, pod["metadata"].get("annotations", {})) for name, pod in lab.pods().items())
        return {name: json.loads(x[key]) for name, x in told if (key := names.SIZE_ANNOTATION) in x}

    lab.submit(**IN_PLACE)
    lab.settle()
    assert sizes() == {"job-master-0": {"workers": 2, "min_workers": None}}
    leader = lab.pods()["job-master-0"]
    (volume,) = (each for each in leader["spec"]["volumes"] if "downwardAPI" in each)
    (item,) = volume["downwardAPI"]["items"]
    (mount,) = (x for x in trainer_container(leader)["volumeMounts"] if x["name"] == volume["name"])
    assert names.SIZE_ANNOTATION in item["fieldRef"]["fieldPath"]
    assert variable(leader, variables.SIZE_FILE)["value"] == f"{mount['mountPath']}/{item['path']}"
    lab.api.writes.clear()

    lab.edit(worker={"replicas": 1, "minReplicas": 0})
    lab.settle(100)

    assert sizes() == {"job-master-0": {"workers": 1, "min_workers": 0}}
    writes = [(verb, path.split("/")[-1]) for verb, path in lab.api.writes if "/pods/" in path]
    assert writes == [("delete", "job-worker-1"), ("patch", "job-master-0")]


@pytest.mark.parametrize("kind", ["Pod", "Secret", "Service"])
def test_a_conflict_on_a_quota_is_retried_in_silence(lab, caplog, kind):
    allow = refuse(lab, kind, refusal(409, json.dumps(QUOTA_CONFLICT).encode()))
    lab.submit(worker={"replicas": 1})
    controller = Controller(lab.api, Settings(namespaces=("lab",)))

    for _ in range(3):
        with pytest.raises(ApiError) as caught:
            lab.reconcile("job")
        controller._report(JobKey("lab", "job"), caught.value)
        assert lab.status()["reason"] == "Starting"
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]

    allow()
    lab.reconcile("job")
    lab.settle()
    assert lab.status()["reason"] == "Training"


def test_a_pod_whose_name_is_taken_holds_up_the_job(lab):
    refuse(lab, "Pod", refusal(409, b'{"reason": "AlreadyExists", "message": "it exists"}'))
    lab.submit()
    lab.settle(10)

    assert lab.status()["reason"] == "NameTaken"


@pytest.mark.parametrize(
    ("error", "level", "has_traceback"),
    [
        (ApiError(409, "modified", "Conflict"), logging.DEBUG, False),
        (ApiError(404, "the job is gone", "NotFound"), logging.DEBUG, False),
        (ApiError(409, "it exists", "AlreadyExists"), logging.WARNING, False),
        (KeyError("a bug"), logging.WARNING, True),
    ],
)
def test_only_a_bug_puts_a_traceback_in_the_log(lab, caplog, error, level, has_traceback):
    caplog.set_level(logging.DEBUG, "qnd_operator")

    Controller(lab.api, Settings(namespaces=("lab",)))._report(JobKey("lab", "job"), error)

    assert [(x.levelno, bool(x.exc_info)) for x in caplog.records] == [(level, has_traceback)]
