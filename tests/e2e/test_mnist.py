"""The whole path: chart, manifest, operator, pods, TensorFlow, and the output disk."""

import os
import re
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cluster import ROOT, on_node, run, wait_until
from qnd_api.progress import EvaluationLine, ProgressLine, parse_line

FASHION_MNIST = Path(os.environ.get("QND_FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
STEPS = 5000
GPUS = {"mnist-master-0": "1", "mnist-ps-0": None, "mnist-worker-0": "1", "mnist-worker-1": "1"}


@pytest.fixture
def records(tmp_path):
    if not FASHION_MNIST.is_dir():
        pytest.skip("install dataset-fashion-mnist, or set QND_FASHION_MNIST to its IDX files")
    converter = ROOT / "examples" / "fashion_mnist_to_tfrecords.py"
    run(sys.executable, converter, FASHION_MNIST, tmp_path / "records")
    return tmp_path / "records"


@pytest.mark.timeout(1200, func_only=True)
@pytest.mark.thorough
def test_fashion_mnist_trains_on_ps_master_and_workers(records, cluster, namespace, tmp_path):
    first, second, third = (cluster.nodes * 3)[:3]
    level = "pod-security.kubernetes.io/enforce=restricted"
    namespace.kubectl("label", "namespace", namespace.name, level)
    namespace.create_claim("fashion-mnist", records, shared=first != second)

    namespace.apply_job(
        "mnist",
        command=["python", "examples/mnist_simple.py"],
        args=[
            f"--train_steps={STEPS}",
            "--train_file=/data/train-*.tfrecords",
            "--eval_file=/data/eval-*.tfrecords",
        ],
        data=[{"claimName": "fashion-mnist", "mountPath": "/data"}],
        # The GPUs are fake, and the trainer would refuse to go on without them.
        env=[{"name": "QND_GPUS", "value": "0"}],
        # So each step that a worker takes has crossed from one node to another.
        master={"gpus": 1, "template": on_node(first)},
        ps={"replicas": 1, "template": on_node(second)},
        worker={"replicas": 2, "gpus": 1, "template": on_node(third)},
    )

    status = namespace.wait_for_job("mnist", "Succeeded", timeout=400)
    namespace.kubectl("wait", "qnd/mnist", "--for=condition=Succeeded", "--timeout=10s")
    assert status["metrics"]["accuracy"] >= 0.84
    assert not status.get("failures")

    def ended_pods():
        pods = namespace.pods("mnist")
        return all(pod["status"]["phase"] != "Running" for pod in pods.values()) and pods

    pods = wait_until(ended_pods, "all tasks to end")
    assert pods.keys() == GPUS.keys()
    assert [pods[name]["spec"]["nodeName"] for name in GPUS] == [first, second, third, third]
    for name, pod in pods.items():
        (container,) = pod["spec"]["containers"]
        assert container["resources"]["requests"].get("nvidia.com/gpu") == GPUS[name], name
        (state,) = pod["status"]["containerStatuses"]
        assert state["state"]["terminated"]["reason"] == "Completed", name

    for worker in ("mnist-worker-0", "mnist-worker-1"):
        last_line = namespace.logs(worker).splitlines()[-1]
        assert re.fullmatch(r"qnd: this task took [1-9]\d* steps", last_line), worker

    lines = [parse_line(line) for line in namespace.logs("mnist-master-0").splitlines()]
    progress = [line for line in lines if isinstance(line, ProgressLine)]
    assert progress[0].step < progress[-1].steps == STEPS <= progress[-1].step
    evaluation = [line for line in lines if isinstance(line, EvaluationLine)][-1]
    assert evaluation.step >= STEPS
    assert evaluation.metrics["accuracy"] == pytest.approx(status["metrics"]["accuracy"], abs=1e-4)

    namespace.download_claim("mnist-output", tmp_path / "output")
    assert last_scalar(tmp_path / "output", "loss") > 0
    accuracy = last_scalar(tmp_path / "output" / "eval", "accuracy")
    assert accuracy == pytest.approx(status["metrics"]["accuracy"], abs=1e-4)


def last_scalar(folder, tag):
    """Read as TensorBoard's scalar dashboard does."""
    return EventAccumulator(str(folder)).Reload().Scalars(tag)[-1].value
