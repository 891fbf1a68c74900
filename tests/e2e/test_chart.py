"""What the chart and the images promise, checked against a real API server and node."""

import tomllib

import pytest
import yaml

from cluster import CHART, OPERATOR, OPERATOR_NAMESPACE, ROOT, CommandError, wait_until

pytestmark = pytest.mark.every_version

OPERATOR_ACCOUNT = f"system:serviceaccount:{OPERATOR_NAMESPACE}:qnd-operator"


def render(cluster, *settings, options=()):
    sets = (f"--set={each}" for each in settings)
    text = cluster.helm("template", "qnd", CHART, *sets, *options)
    return [document for document in yaml.safe_load_all(text) if document]


def can(namespace, user, request):
    answer = namespace.kubectl("auth", "can-i", *request.split(), f"--as={user}", check=False)
    return {"yes": True, "no": False}[answer.split()[0]]


def test_the_default_tag_is_the_one_that_the_image_command_builds():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]

    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


@pytest.mark.parametrize(
    ("setting", "is_known"),
    [("tag=7", "true"), ("trainer.tag=old", "false"), ("trainerGpu.name=mine", "false")],
)
def test_only_our_own_images_are_known_to_restart_in_place(cluster, setting, is_known):
    text = cluster.helm("template", CHART, f"--set-string=images.{setting}")

    assert f'tfqnd.dev/restart-in-place: "{is_known}"' in text


def test_values_reach_the_operator(cluster):
    objects = render(
        cluster,
        "images.registry=registry.example/ml,images.tag=v2,images.trainer.tag=v3",
        "images.pullSecrets={login},jobs.gpuResource=amd.com/gpu,jobs.defaultRequests.cpu=",
        "operator.qps=0,operator.nodeSelector.pool=system",
    )

    (pod,) = (each["spec"]["template"]["spec"] for each in objects if each["kind"] == "Deployment")
    assert pod["imagePullSecrets"] == [{"name": "login"}]
    assert pod["nodeSelector"] == {"pool": "system"}
    assert pod["containers"][0]["image"] == "registry.example/ml/qnd-operator:v2"
    assert set(pod["containers"][0]["args"]) >= {
        "--trainer-image=registry.example/ml/qnd-trainer:v3",
        "--trainer-gpu-image=registry.example/ml/qnd-trainer-gpu:v2",
        "--image-pull-secret=login",
        "--gpu-resource=amd.com/gpu",
        "--default-cpu-request=",
        "--qps=0",
    }


@pytest.mark.parametrize(
    ("settings", "apis", "group"),
    [
        ([], "v1", "1000"),
        (["jobs.fsGroup="], "v1", ""),
        (["jobs.fsGroup=0"], "v1", "0"),
        ([], "security.openshift.io/v1", ""),
        (["jobs.fsGroup=1000680000"], "security.openshift.io/v1", "1000680000"),
    ],
)
def test_openshift_chooses_the_group_unless_one_is_given(cluster, settings, apis, group):
    objects = render(cluster, *settings, options=[f"--api-versions={apis}"])

    (pod,) = (each["spec"]["template"]["spec"] for each in objects if each["kind"] == "Deployment")
    (container,) = pod["containers"]
    assert f"--fs-group={group}" in container["args"]
    named = pod["securityContext"] | container["securityContext"]
    assert not named.keys() & {"runAsUser", "runAsGroup", "fsGroup"}


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("watchNamespace=a", "watchNamespace"),
        ("operator.qps=-1", "qps"),
        ("jobs.fsGroup=staff", "fsGroup"),
        ("jobs.defaultRequests.memory=1GB", "memory"),
    ],
)
def test_a_bad_value_is_refused_by_name(cluster, setting, named):
    with pytest.raises(CommandError, match=f"(?s)schema.*{named}"):
        render(cluster, setting)


def test_a_second_release_can_do_without_anything_cluster_wide(cluster):
    objects = render(cluster, "watchNamespaces={a,b},crd.install=false,userRoles.install=false")

    kinds = {each["kind"] for each in objects}
    assert kinds == {"ServiceAccount", "Role", "RoleBinding", "Deployment"}


def test_the_operator_passes_the_restricted_level(namespace):
    level = "pod-security.kubernetes.io/enforce=restricted"
    namespace.kubectl("label", "namespace", namespace.name, level)
    spec = namespace.cluster.system.get(*OPERATOR.split("/"))["spec"]["template"]["spec"]
    spec |= {"serviceAccountName": "default", "serviceAccount": "default"}

    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "operator"}, "spec": spec}
    assert "created" in namespace.apply(pod, "--dry-run=server")


def test_the_operator_cannot_read_secrets_edit_jobs_or_delete_output(namespace):
    assert can(namespace, OPERATOR_ACCOUNT, "patch tfqndjobs --subresource=status")
    assert can(namespace, OPERATOR_ACCOUNT, "create secrets")
    secrets = (f"{verb} secrets" for verb in ("get", "list", "watch", "patch", "update", "delete"))
    for request in (*secrets, "patch tfqndjobs", "delete persistentvolumeclaims"):
        assert not can(namespace, OPERATOR_ACCOUNT, request), request


@pytest.mark.parametrize(
    ("role", "edits"),
    [("view", False), ("edit", True), ("qnd-operator-view", False), ("qnd-operator-edit", True)],
)
def test_users_roles_cover_jobs(namespace, role, edits):
    namespace.kubectl("create", "rolebinding", "ada", f"--clusterrole={role}", "--user=ada")

    wait_until(lambda: can(namespace, "ada", "watch tfqndjobs"), "the binding to take effect")
    assert can(namespace, "ada", "get pods --subresource=log")
    assert can(namespace, "ada", "create tfqndjobs") == edits
    assert can(namespace, "ada", "patch tfqndjobs --subresource=scale") == edits
    assert can(namespace, "ada", "create pods --subresource=portforward") == edits
    assert not can(namespace, "ada", "patch tfqndjobs --subresource=status")


def test_the_trainer_image_holds_what_jobs_rely_on(namespace):
    script = """
        set -ex
        test "$(id -u):$(id -g):$PWD" = 1000:1000:/app
        touch "$HOME/file"
        ls examples/mnist_simple.py examples/data/fashion-mnist
        for program in python tensorboard tar; do command -v $program; done
        pip install --no-index --target /tmp/packages /usr/share/python-wheels/pip-*.whl ||
            pip install --no-index --target /tmp/packages /usr/local/lib/*/ensurepip/_bundled/pip-*
        test -d /tmp/packages/pip
    """
    image = f"--image={namespace.cluster.trainer_image}"
    namespace.kubectl("run", "shell", image, "--restart=Never", "--", "sh", "-c", script)

    namespace.wait_for_pod("shell", "Succeeded")


@pytest.mark.exclusive
@pytest.mark.thorough
def test_with_watched_namespaces_the_operator_has_rights_only_there(cluster, make_namespace):
    watched, other = make_namespace(), make_namespace()
    cluster.install_chart(f"--set=watchNamespaces={{{watched.name}}}")

    watched.apply_shell_job("hello", "true")

    watched.wait_for_job("hello", "Succeeded")
    assert not can(other, OPERATOR_ACCOUNT, "list pods")


@pytest.mark.exclusive
@pytest.mark.thorough
def test_upgrade_and_uninstall_leave_a_running_job_alone(cluster, namespace):
    namespace.apply_shell_job("long", "until [ -e /output/done ]; do sleep 0.2; done")
    uid = namespace.wait_for_pod("long-master-0", "Running")["metadata"]["uid"]

    cluster.install_chart("--set=images.trainer.tag=next,jobs.defaultRequests.cpu=50m")
    cluster.uninstall_chart()
    assert "deletionTimestamp" not in namespace.get("qnd", "long")["metadata"]
    cluster.install_chart()

    namespace.kubectl("exec", "long-master-0", "--", "touch", "/output/done")
    namespace.wait_for_job("long", "Succeeded")
    assert namespace.get("pod", "long-master-0")["metadata"]["uid"] == uid
