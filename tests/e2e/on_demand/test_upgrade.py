"""`helm upgrade` from the last release, with its own chart and images, under a running job."""

import os
import sys

import pytest

from cluster import CHART, OPERATOR_NAMESPACE, RELEASE, ROOT, on_node, run, wait_until
from cluster_setup import push_options

LAST_RELEASE = "3afbeda"
DATA = "examples/data/fashion-mnist"


@pytest.fixture
def released(cluster, tmp_path):
    """The cluster as the last release's instructions leave it."""
    if not os.environ.get("QND_E2E_REGISTRY"):
        pytest.skip("needs QND_E2E_REGISTRY, as scripts/check-release.sh sets it")
    run("git", "-C", ROOT, "archive", f"--output={tmp_path}/release.tar", LAST_RELEASE)
    run("tar", "-xf", tmp_path / "release.tar", "-C", tmp_path)
    options = [*push_options(cluster.provider), "--tag=released"]
    run(sys.executable, tmp_path / "scripts/images.py", *options, timeout=1800)
    cluster.uninstall_chart()
    cluster.kubectl("delete", "crd", "tfqndjobs.tfqnd.dev")
    cluster.system.kubectl("delete", "lease", "qnd-operator", "--ignore-not-found")
    values = f"--set=images.registry={cluster.values['images']['registry']},images.tag=released"
    chart = tmp_path / "charts/qnd-operator"
    cluster.helm("install", RELEASE, chart, f"--namespace={OPERATOR_NAMESPACE}", values, "--wait")


def image_of(pod):
    return pod["spec"]["containers"][0]["image"]


@pytest.mark.exclusive
def test_an_upgrade_restarts_no_pod(released, cluster, namespace):
    def trains_past(step):
        def reached():
            status = namespace.status("run")
            assert status.get("phase") != "Failed"
            return (now := status.get("progress", {}).get("step", 0)) > step and now

        return wait_until(reached, f"a step past {step}", timeout=300)

    def containers():
        return {
            pod["metadata"]["name"]: (
                pod["metadata"].get("deletionTimestamp"),
                [each.get("containerID") for each in pod["status"].get("containerStatuses", [])],
            )
            for pod in namespace.list("pods")
        }

    namespace.apply_job(
        "run",
        command=["python", "examples/mnist_simple.py"],
        args=[f"--train_file={DATA}/train-*", f"--eval_file={DATA}/eval-*"],
        ps={"replicas": 1},
        evaluator={"replicas": 1},
        tensorboard={"enabled": True},
        # So that only one node has to pull TensorFlow.
        template=on_node(cluster.nodes[-1]),
    )
    trains_past(0)
    namespace.kubectl("rollout", "status", "deployment/run-tensorboard", "--timeout=120s")
    before, board = containers(), namespace.get("deployment", "run-tensorboard")
    assert len(before) == 4
    pulls = [each["message"] for each in namespace.list("events") if each["reason"] == "Pulled"]
    assert any("Successfully pulled" in message for message in pulls)

    assert all(image_of(pod).endswith(":released") for pod in cluster.system.list("pods"))
    tag = f"--set=images.tag={cluster.values['images']['tag']}"
    # With --reuse-values the new chart gets none of its new defaults.
    scope = f"--namespace={OPERATOR_NAMESPACE}"
    cluster.helm("upgrade", RELEASE, CHART, scope, "--reuse-values", tag, "--wait")
    wait_until(
        lambda: not any(image_of(pod).endswith(":released") for pod in cluster.system.list("pods")),
        "the end of the old operator",
    )

    cluster.wait_for_operator()
    assert len(cluster.system.list("pods")) == 2
    trains_past(trains_past(trains_past(0)))
    assert containers() == before
    assert namespace.get("deployment", "run-tensorboard")["spec"] == board["spec"]
    status = namespace.status("run")
    assert (status["phase"], status["attempt"], status["restarts"]) == ("Running", 1, 0)
