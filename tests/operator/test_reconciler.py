import asyncio
import json

import pytest

from qnd_api.kube.protocol import ApiError
from qnd_api.kube.resources import CLAIMS, DEPLOYMENTS, JOBS, NETWORK_POLICIES, PODS, SERVICES
from qnd_api.status import JobStatus
from qnd_operator import fencing, placement, workqueue
from qnd_operator.controller import Controller
from qnd_operator.settings import Settings
from world import make_job

WORKER = {"worker": {"replicas": 1}}
BOARD = DEPLOYMENTS.path("lab", "job-tensorboard")


def add_claim(lab, name, mode="ReadWriteOnce", driver="nfs.csi.k8s.io"):
    annotations = {"volume.kubernetes.io/storage-provisioner": driver}
    metadata = {"name": name, "namespace": "lab", "annotations": annotations}
    lab.api.put(CLAIMS.path("lab", name), {"metadata": metadata, "spec": {"accessModes": [mode]}})


def uid(lab, pod):
    return lab.pods()[pod]["metadata"]["uid"]


def test_the_status_is_stored_before_any_pod_is_made_and_then_all_is_quiet(lab):
    lab.submit(**WORKER)
    lab.settle()
    kinds = [path.split("/")[-2] for _, path in lab.api.writes]
    assert kinds.index("tfqndjobs") < kinds.index("pods")
    assert kinds.index("services") < kinds.index("pods")

    lab.api.writes.clear()
    lab.restart_operator()
    lab.settle(1000)
    assert (lab.status()["phase"], lab.api.writes) == ("Running", [])


def test_nothing_is_done_on_a_plan_that_could_not_be_stored(lab):
    lab.submit(**WORKER)
    lab.settle()
    lab.exit("job-worker-0", 75)
    lab.api.objects[JOBS.path("lab", "job")]["metadata"]["resourceVersion"] = "999"
    lab.api.writes.clear()

    with pytest.raises(ApiError):
        lab.reconcile("job")
    assert lab.api.writes == []


@pytest.mark.parametrize("resource", [SERVICES, NETWORK_POLICIES])
@pytest.mark.parametrize("heard", [True, False])
def test_a_deleted_dependent_comes_back(lab, resource, heard):
    lab.submit()
    lab.settle()
    path = resource.path("lab", "job")
    if heard:
        lab.api.remove(path)
    else:
        del lab.api.objects[path]
        lab.run(lab.cache.resync())
    lab.settle()
    assert path in lab.api.objects


@pytest.mark.parametrize(
    "message",
    [
        json.dumps({"error": "caf\udce9.txt", "step": 1, "metrics": {"\ud800": 1}}),
        json.dumps({"error": ["\udce9"], "step": 1, "loss": 1.7976931348623157e308}),
        '{"step": ' + "[" * 900 + "]" * 900 + "}",
        "\x00\ufffd\x1b[2J",
    ],
)
def test_no_last_words_keep_a_job_from_ending(lab, message):
    lab.submit()
    lab.settle()
    lab.exit("job-master-0", 1, message)
    lab.settle()
    assert lab.status()["phase"] == "Failed"


def test_a_reconcile_that_keeps_failing_shows_in_the_events(lab, monkeypatch):
    monkeypatch.setattr(workqueue, "FIRST_RETRY_SECONDS", 0.001)
    lab.submit()

    async def scenario():
        posted = asyncio.Queue()

        async def refuse(path, body):
            raise ApiError(500, "etcd is full")

        async def create(path, body, **_):
            if body["kind"] == "Event":
                posted.put_nowait(body)
            raise ApiError(500, "etcd is full")

        lab.api.replace, lab.api.create = refuse, create
        running = asyncio.create_task(Controller(lab.api, Settings(namespaces=("lab",))).run())
        event = await asyncio.wait_for(posted.get(), 60)
        running.cancel()
        await asyncio.wait([running])
        return event

    event = lab.run(scenario())
    assert (event["reason"], event["type"]) == ("ReconcileFailed", "Warning")
    assert event["message"].endswith("etcd is full")


def test_a_leader_on_googles_store_is_fenced_once_its_image_is_known_to_be():
    job = make_job(output={"url": "gs://bucket/run"})
    job.status = JobStatus.model_validate({"usage": {"master": {"cpu": 1, "peakMemory": 1}}})

    assert asyncio.run(fencing.is_fenced(None, job))


def volume(**source):
    return {"template": {"spec": {"volumes": [{"name": "v", **source}]}}}


@pytest.mark.parametrize(
    ("spec", "recovers"),
    [
        ({}, True),
        ({"data": [{"claimName": "folder", "mountPath": "/d"}]}, True),
        ({"output": {"claimName": "disk"}}, True),
        ({"args": ["--output_dir=$(QND_OUTPUT_DIR)/a"]} | volume(secret={"secretName": "s"}), True),
        ({"output": {"url": "s3://bucket/run"}}, True),
        ({"args": ["--output_dir", "s3://bucket/run"]}, True),
        ({"output": {"url": "s3://bucket/run"}, "injectFlags": False}, False),
        ({"output": {"claimName": "folder"}}, False),
        ({"output": {"claimName": "disk-for-many"}}, False),
        ({"output": {"url": "gs://bucket/run"}}, False),
        ({"output": {"url": "az://bucket/run"}}, True),
        ({"output": {"url": "hdfs://host/run"}}, False),
        ({"args": ["--output_dir", "hdfs://host/run"]}, False),
        ({"env": [{"name": "QND_OUTPUT_DIR", "value": "gs://bucket/run"}]}, False),
        ({"data": [{"claimName": "folder", "mountPath": "/d", "readOnly": False}]}, False),
        (volume(nfs={"server": "a", "path": "/"}), False),
    ],
)
def test_a_lost_leader_is_replaced_only_where_two_can_do_no_harm(lab, spec, recovers):
    add_claim(lab, "folder")
    add_claim(lab, "disk", driver="ebs.csi.aws.com")
    add_claim(lab, "disk-for-many", "ReadWriteMany", driver="ebs.csi.aws.com")
    lab.submit(**WORKER, **spec)
    lab.settle()
    leader = uid(lab, "job-master-0")

    lab.lose_node_of("job-master-0")
    lab.settle(29)
    assert (lab.status()["reason"], lab.status()["ready"]) == ("NodeUnreachable", "1/2")
    lab.settle(2)

    assert (uid(lab, "job-master-0") != leader) == recovers
    assert lab.status()["reason"] == ("Training" if recovers else "LeaderOnLostNode")
    assert (lab.status()["failures"], lab.status()["disruptions"]) == (0, 1)


def test_only_kueues_finalizer_is_taken_off_a_pod_on_a_lost_node(lab):
    lab.submit(**WORKER)
    lab.settle()
    lab.change("job-worker-0", metadata={"finalizers": ["a/b", "kueue.x-k8s.io/managed"]})
    lab.lose_node_of("job-worker-0")
    lab.settle(31)
    assert lab.pods()["job-worker-0"]["metadata"]["finalizers"] == ["a/b"]


def test_a_pod_that_vanishes_with_its_node_takes_the_blame_from_its_peers(lab):
    lab.submit(**WORKER, runPolicy={"backoffLimit": 0})
    lab.settle()
    lab.exit("job-master-0", 75)
    lab.reconcile("job")

    gone = {"type": "DisruptionTarget", "status": "True", "reason": "DeletionByPodGC"}
    lab.change("job-worker-0", phase="Failed", conditions=[gone])
    lab.api.remove(PODS.path("lab", "job-worker-0"))
    lab.settle(10)

    assert [lab.status()[field] for field in ("phase", "failures")] == ["Running", 0]
    assert lab.cache.departed == {}


def board_node(lab):
    return placement.node_of(lab.api.objects[BOARD]["spec"]["template"])


def set_board(lab, *, available):
    lab.api.put(BOARD, lab.api.objects[BOARD] | {"status": {"availableReplicas": available}})
    lab.settle()


def node(lab, pod):
    return lab.pods()[pod]["spec"]["nodeName"]


def test_tensorboard_and_the_evaluator_follow_the_leader_and_then_are_free(lab):
    add_claim(lab, "disk")
    lab.submit(
        output={"claimName": "disk"}, evaluator={"replicas": 1}, tensorboard={"enabled": True}
    )
    lab.settle()
    first = board_node(lab)
    set_board(lab, available=1)

    lab.exit("job-master-0", 75)
    lab.settle(5)
    assert board_node(lab) == node(lab, "job-master-0") != first
    assert placement.node_of(lab.pods()["job-evaluator-0"]) == board_node(lab)

    lab.exit("job-master-0", 0)
    lab.api.remove(PODS.path("lab", "job-evaluator-0"))
    lab.settle(5)
    assert placement.node_of(lab.pods()["job-evaluator-0"]) is None
    assert board_node(lab) == node(lab, "job-evaluator-0")

    lab.exit("job-evaluator-0", 0)
    lab.settle(5)
    assert board_node(lab) == node(lab, "job-evaluator-0")
    set_board(lab, available=0)
    assert board_node(lab) is None


def test_a_tensorboard_that_another_release_made_is_left_alone(lab):
    lab.submit(output={}, tensorboard={"enabled": True})
    lab.settle()
    board = lab.api.objects[BOARD]
    board["metadata"]["annotations"] = {"tfqnd.dev/digest": "0123456789abcdef"}
    lab.api.writes.clear()

    lab.restart_operator()
    lab.settle()
    assert lab.api.writes == []


@pytest.mark.parametrize(
    ("mode", "driver", "rule"),
    [
        ("ReadWriteOnce", "pd.csi.storage.gke.io", "required"),
        ("ReadWriteOnce", "nfs.csi.k8s.io", "preferred"),
        ("ReadOnlyMany", "pd.csi.storage.gke.io", None),
    ],
)
def test_all_jobs_that_read_a_disk_go_to_one_node(lab, mode, driver, rule):
    add_claim(lab, "rows", mode, driver)
    for name in "ab":
        lab.submit(name, **WORKER, data=[{"claimName": "rows", "mountPath": "/data"}])
    lab.settle()

    assert ("OneNode" in lab.events) == bool(rule)
    rules = [pod["spec"].get("affinity", {}).get("podAffinity") for pod in lab.pods().values()]
    assert rules == [rules[0]] * 4
    if rule:
        (term,) = rules[0][f"{rule}DuringSchedulingIgnoredDuringExecution"]
        wanted = term.get("podAffinityTerm", term)["labelSelector"]["matchLabels"].items()
        assert all(wanted <= pod["metadata"]["labels"].items() for pod in lab.pods().values())
    else:
        assert rules[0] is None
