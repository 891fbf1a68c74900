import json

import jinja2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from qnd_api.launch import trainer_container
from qnd_api.status import DefaultImages
from qnd_api.tasks import Role, TaskId
from qnd_operator.events import Event
from qnd_operator.placement import UNREACHABLE_TAINT
from qnd_operator.pods import PodBuilder
from qnd_operator.rendering import render
from qnd_operator.settings import Settings
from qnd_operator.volumes import Disks
from world import make_job

SETTINGS = Settings(default_cpu_request="100m", default_memory_request="1Gi")
EVERY_ROLE = {"ps": {"replicas": 1}, "worker": {"replicas": 1}, "evaluator": {"replicas": 1}}


def build(role, *, shared=False, settings=SETTINGS, **spec):
    job = make_job(**EVERY_ROLE | spec)
    job.status.default_images = DefaultImages(cpu="cpu:1", gpu="gpu:1")
    job.status.planner_state.leader_node = "node-a"
    return PodBuilder(job, settings, Disks(output_is_shared=shared)).build(TaskId(role, 0))


def claims(pod):
    sources = (volume.get("persistentVolumeClaim") for volume in pod["spec"]["volumes"])
    return [source["claimName"] for source in sources if source]


def tolerated(pod):
    return [each["key"] for each in pod["spec"]["tolerations"] if each["effect"] == "NoSchedule"]


def env(container):
    return {variable["name"]: variable.get("value") for variable in container["env"]}


@pytest.mark.parametrize(
    ("pod", "shares"),
    [({}, True), ({"shareProcessNamespace": False}, False), ({"hostPID": True}, None)],
)
def test_the_trainer_is_not_process_1_unless_its_template_says_so(pod, shares):
    assert build(Role.PS, template={"spec": pod})["spec"].get("shareProcessNamespace") is shares


@pytest.mark.parametrize(("module", "level"), [("qnd.fit", "3"), ("other", None)])
def test_without_flags_tensorflow_is_quiet_only_under_the_trainer(module, level):
    pod = build(Role.WORKER, command=["python", "-m", module, "train.py"], injectFlags=False)
    assert env(trainer_container(pod)).get("TF_CPP_MIN_LOG_LEVEL") == level


def test_only_pods_that_ask_for_gpus_see_any():
    spec = {"worker": {"replicas": 1, "gpus": 2}}
    worker, ps = build(Role.WORKER, **spec), build(Role.PS, **spec)

    assert trainer_container(worker)["resources"]["limits"] == {"nvidia.com/gpu": 2}
    assert (tolerated(worker), tolerated(ps)) == (["nvidia.com/gpu"], [])
    assert "NVIDIA_VISIBLE_DEVICES" not in env(trainer_container(worker))
    assert env(trainer_container(ps))["NVIDIA_VISIBLE_DEVICES"] == "void"
    assert trainer_container(ps)["image"] == "gpu:1"


@pytest.mark.parametrize("resource", ["nvidia.com/gpu", "nvidia.com/mig-1g.10gb"])
def test_gpus_in_resources_count_as_gpus(resource):
    pod = build(Role.MASTER, master={"resources": {"limits": {resource: 1}}})
    trainer = trainer_container(pod)

    assert (trainer["image"], env(trainer)["QND_GPUS"]) == ("gpu:1", "1")
    assert "NVIDIA_VISIBLE_DEVICES" not in env(trainer)
    assert set(tolerated(pod)) == {"nvidia.com/gpu", resource}


def test_the_evaluator_may_go_where_the_leader_may():
    spot = {"key": "spot", "operator": "Exists", "effect": "NoSchedule"}
    pod = build(Role.EVALUATOR, master={"template": {"spec": {"tolerations": [spot]}}})
    assert spot in pod["spec"]["tolerations"]


def test_a_pod_waits_for_its_node_as_long_as_the_job_does():
    (toleration,) = build(Role.PS, runPolicy={"nodeLostSeconds": 900})["spec"]["tolerations"]
    assert (toleration["key"], toleration["tolerationSeconds"]) == (UNREACHABLE_TAINT, 900)


def test_meshes_and_autoscalers_leave_a_task_alone_unless_its_template_invites_them():
    metadata = build(Role.PS)["metadata"]
    assert metadata["labels"]["sidecar.istio.io/inject"] == "false"
    assert metadata["annotations"]["karpenter.sh/do-not-disrupt"] == "true"

    template = {"metadata": {"labels": {"sidecar.istio.io/inject": "true"}}}
    assert (
        build(Role.PS, template=template)["metadata"]["labels"]["sidecar.istio.io/inject"] == "true"
    )


def test_without_a_group_the_pod_names_no_id_that_openshift_would_refuse():
    assert build(Role.MASTER)["spec"]["securityContext"]["fsGroup"] == 1000
    text = str(build(Role.MASTER, settings=Settings(fs_group=None)))
    assert not any(f"'{field}'" in text for field in ("fsGroup", "runAsUser", "runAsGroup"))


@pytest.mark.parametrize(
    ("role", "shared", "mounts", "follows"),
    [
        (Role.MASTER, False, True, False),
        (Role.EVALUATOR, False, True, True),
        (Role.WORKER, False, False, False),
        (Role.WORKER, True, True, False),
        (Role.EVALUATOR, True, True, False),
    ],
)
def test_who_gets_the_output_claim(role, shared, mounts, follows):
    pod = build(role, shared=shared)
    assert claims(pod) == (["demo-output"] if mounts else [])
    assert ("node-a" in str(pod["spec"].get("affinity"))) == follows


def test_a_claim_that_is_data_and_output_is_one_volume():
    data = [{"claimName": "disk", "mountPath": "/data"}]
    pod = build(Role.MASTER, data=data, output={"claimName": "disk", "subPath": "runs/1"})
    mounts = {mount["mountPath"]: mount for mount in trainer_container(pod)["volumeMounts"]}

    assert claims(pod) == ["disk"]
    assert (mounts["/data"]["readOnly"], mounts["/output"]["readOnly"]) == (True, False)


def test_a_default_request_never_overrides_or_exceeds_the_users_figures():
    resources = {"limits": {"memory": "64Mi"}}
    pod = build(Role.MASTER, master={"resources": resources})
    assert trainer_container(pod)["resources"] == resources | {"requests": {"cpu": "100m"}}


def test_a_template_can_change_all_but_what_makes_the_pod_a_task():
    template = {
        "metadata": {"labels": {"team": "a", "tfqnd.dev/role": "x"}},
        "spec": {"restartPolicy": "Always", "serviceAccountName": "sa", "priority": 1},
    }
    pod = build(Role.MASTER, template=template, master={"template": {"spec": {"priority": 2}}})

    assert pod["metadata"]["labels"].items() >= {"team": "a", "tfqnd.dev/role": "master"}.items()
    assert (pod["spec"]["restartPolicy"], pod["spec"]["priority"]) == ("Never", 2)
    assert pod["spec"]["automountServiceAccountToken"] is True
    assert build(Role.MASTER)["spec"]["automountServiceAccountToken"] is False


def test_another_image_is_not_forced_to_run_as_ours_does():
    assert "securityContext" not in trainer_container(build(Role.MASTER, image="other"))
    assert trainer_container(build(Role.MASTER))["securityContext"]["runAsNonRoot"]


@pytest.mark.parametrize(
    ("gang", "mark"),
    [
        ({"gang": "Coscheduling"}, ("scheduling.x-k8s.io/pod-group", "demo")),
        ({"gang": "Volcano"}, ("scheduling.k8s.io/group-name", "demo")),
        ({"gang": "Kueue", "queue": "q"}, ("kueue.x-k8s.io/pod-group-total-count", "3")),
    ],
)
def test_the_gang_holds_all_tasks_but_the_evaluator(gang, mark):
    def marks(role):
        metadata = build(role, scheduling=gang)["metadata"]
        return (metadata["labels"] | metadata["annotations"]).items()

    assert mark in marks(Role.PS)
    assert mark not in marks(Role.EVALUATOR)


@given(
    st.text()
    | st.sampled_from(["{{ 7 * 7 }}", "$slot-0", '"\nkind: x', "no", "007", "\x85\u2028😀"])
)
def test_users_text_stays_text_in_a_template(text):
    body = render("event", make_job(), namespace="lab", event=Event("Why", text), time="")
    assert body["message"] == text


def test_a_yaml_alias_gets_its_anchors_values():
    service = render("tensorboard_service", make_job())
    assert service["spec"]["selector"] == service["metadata"]["labels"]


def test_rendered_objects_share_nothing():
    render("service", make_job())["spec"]["ports"].clear()
    assert render("service", make_job())["spec"]["ports"]


def test_a_template_refuses_a_missing_value():
    with pytest.raises(jinja2.UndefinedError, match="storage"):
        render("output_claim", make_job())


def test_our_image_fetches_from_a_store_for_one_that_may_lack_qnd():
    stored = {"url": "s3://a/$(b)", "mountPath": "/data"}
    code = {"url": "s3://a/code", "sha256": "0" * 64}
    keys = [{"secretRef": {"name": "s3"}}]
    pod = build(Role.WORKER, image="own", data=[stored], code=code, envFrom=keys)

    steps = pod["spec"]["initContainers"]
    assert [step["image"] for step in steps] == ["cpu:1", "own", "cpu:1"]
    assert all(step["envFrom"] == keys for step in steps)
    assert steps[-1]["command"][-3:] == ["data", "s3://a/$$(b)", "/qnd/data"]
    assert claims(pod) == []


def test_the_cache_leaves_half_of_a_pods_disk():
    worker = {"replicas": 1, "resources": {"limits": {"ephemeral-storage": "2Ki"}}}

    assert env(trainer_container(build(Role.WORKER, worker=worker)))["QND_CACHE_SIZE"] == "1024"


@pytest.mark.parametrize(
    ("role", "options", "route"),
    [
        (Role.MASTER, {}, {"listens"}),
        (Role.PS, {}, {"leader"}),
        (Role.EVALUATOR, {}, set()),
        (Role.PS, {"shared": True}, set()),
        (Role.PS, {"output": {"url": "s3://a/b"}}, set()),
        (Role.PS, {"output": {"url": "hdfs://a/b"}}, None),
        (Role.PS, {"image": "own"}, None),
        (Role.PS, {"image": "own", "command": ["python3", "a.py"]}, {"leader"}),
        (Role.PS, {"image": "own", "injectRuntime": True}, {"leader"}),
        (Role.PS, {"env": [{"name": "PATH", "value": "/bin"}]}, None),
    ],
)
def test_a_log_goes_to_the_output_or_through_the_leader_if_there_is_a_python(role, options, route):
    told = env(trainer_container(build(role, **{"command": ["sh"]} | options))).get("QND_LOGS")
    assert (told and json.loads(told).keys() & {"listens", "leader"}) == route
