"""The Keras example on real pods, under both strategies that span machines."""

import pytest

from cluster import on_node, wait_until

DATA = "examples/data/fashion-mnist"


@pytest.mark.parametrize(
    ("ps", "in_place"), [(0, None), (0, False), (1, False)], ids=["survivors", "all anew", "ps"]
)
@pytest.mark.thorough
def test_the_keras_example_survives_a_deleted_worker(cluster, namespace, ps, in_place):
    args = [f"--train_file={DATA}/train-*", f"--eval_file={DATA}/eval-*", "--filters=8"]
    namespace.apply_job(
        "cnn",
        command=["python", "examples/fashion_keras.py"],
        args=[*args, "--train_steps=500", "--decay_steps=500"],
        master={"template": on_node(cluster.nodes[0])},
        ps={"replicas": ps},
        runPolicy={} if in_place is None else {"restartInPlace": in_place},
        # The only one, so that no step can be taken until it has been replaced.
        worker={"replicas": 1, "template": on_node(cluster.nodes[-1])},
    )

    def is_training():
        assert namespace.status("cnn").get("phase") != "Failed"
        return "loss=" in namespace.kubectl("logs", "cnn-master-0", check=False)

    wait_until(is_training, "the first step", timeout=300)
    namespace.kubectl("delete", "pod", "cnn-worker-0", "--wait=false")

    status = namespace.wait_for_job("cnn", "Succeeded", timeout=400)
    assert (status["disruptions"], status["failures"], status["progress"]["step"]) == (1, 0, 500)
    assert status["metrics"]["accuracy"] > 0.78
    if ps:
        assert status["attempt"] == 1
        assert "worker-0 has rejoined" in namespace.logs("cnn-master-0")
    elif in_place is None:
        assert (status["attempt"], "resumedFromStep" in status) == (1, False)
        assert "worker-0 has joined: 2 of 2 tasks train on" in namespace.logs("cnn-master-0")
    else:
        assert status["resumedFromStep"] > 0
    pods = namespace.pods("cnn")
    nodes = [pods[f"cnn-{task}"]["spec"]["nodeName"] for task in ("master-0", "worker-0")]
    assert nodes == [cluster.nodes[0], cluster.nodes[-1]]
    for pod in pods:
        namespace.wait_for_pod(pod, "Succeeded")
