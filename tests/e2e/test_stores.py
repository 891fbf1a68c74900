"""Jobs on three nodes whose code, data and output are in a store that runs on one of them."""

import json
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
import yaml

from cluster import CLUSTER_SCRIPT, ROOT, on_node, preferring, run, wait_until
from command import User
from store import SECRET_KEY
from training import SAMPLE

SCRIPT = """
import os, sys, time

import keras
import numpy as np

keras.utils.set_random_seed(1)
x = np.load(f"{sys.argv[1]}/x.npy")
model = keras.Sequential([keras.Input([4]), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.02, momentum=0.5), "mse")
is_first_leader = (os.getenv("QND_IS_LEADER"), os.getenv("QND_GENERATION")) == ("1", "0")
callbacks = [
    keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: time.sleep(5 * is_first_leader)),
    keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: np.save("kernel", model.weights[0])),
]
model.fit(x, np.sin(x).sum(axis=1), batch_size=32, epochs=30, verbose=0, callbacks=callbacks)
assert os.path.getsize("ballast") > 10**6
"""


def template(folder, **spec):
    job = {"apiVersion": "tfqnd.dev/v1", "kind": "TFQndJob", "spec": spec}
    (folder / "template.yaml").write_text(yaml.safe_dump(job))
    return "--template=template.yaml"


@pytest.mark.exclusive
@pytest.mark.thorough
def test_a_job_goes_on_without_its_unplugged_leader_which_then_does_no_harm(
    namespace, cluster, store, tmp_path
):
    lost, other = cluster.spare_nodes
    user = User(namespace, tmp_path, no_proxy="*", NO_PROXY="*")
    (tmp_path / "data").mkdir()
    np.save(tmp_path / "data/x", np.random.default_rng(0).normal(size=(96, 4)).astype("float32"))
    store.push(tmp_path / "data", "data")
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "ballast").write_bytes(random.Random(0).randbytes(1_100_000))
    roles = {"master": preferring(lost), "worker": {"template": on_node(other)}}
    options = template(tmp_path, **roles, runPolicy={"nodeLostSeconds": 1}), "--env-from-secret=s3"
    places = f"--output={store.url}/run", f"--data={store.url}/data:/data"

    user("submit", "train.py", "--fit", "--workers=1", *options, *places, "--", "/data")
    subprocess.run([sys.executable, "train.py", "data"], cwd=tmp_path, check=True)

    def has_saved():
        status = namespace.status("train")
        assert status.get("phase") not in ("Failed", "Succeeded"), status
        return status.get("checkpointStep")

    wait_until(has_saved, "a checkpoint", timeout=300)
    leader = namespace.get("pod", "train-master-0")
    assert leader["spec"]["nodeName"] == lost
    container = leader["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]

    def old_leader_runs():
        tasks = run(CLUSTER_SCRIPT, "ctr", lost.removeprefix("node-"), "tasks", "list")
        return any(container in line and "RUNNING" in line for line in tasks.splitlines())

    def all_but_logs():
        """The old leader may yet add its last lines to its own."""
        return {each for each in store.client.walk(f"{store.url}/run") if "/logs/" not in each.url}

    with cluster.node_unplugged(lost):
        status = namespace.wait_for_job("train", "Succeeded", timeout=300)
        written = all_but_logs()
        assert old_leader_runs()
    wait_until(lambda: not old_leader_runs(), "the old leader to end")

    assert all_but_logs() == written
    assert (status["progress"]["step"], status["resumedFromStep"] > 0) == (90, True)
    user("pull", "train", "pulled")
    found, expected = (np.load(tmp_path / name) for name in ("pulled/kernel.npy", "kernel.npy"))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)
    shown = namespace.kubectl("get", "qnd/train", "pod/train-master-0", "--output=yaml")
    assert SECRET_KEY not in shown + namespace.logs("train-master-0", "--all-containers")


@pytest.mark.thorough
def test_the_evaluator_and_tensorboard_need_not_be_on_the_leaders_node(
    namespace, cluster, store, tmp_path
):
    user = User(namespace, tmp_path, no_proxy="*", NO_PROXY="*")
    shutil.copy(ROOT / "examples/mnist_simple.py", tmp_path / "train.py")
    store.push(SAMPLE, "data")
    roles = {
        role: {"replicas": 1, "template": on_node(node)}
        for role, node in zip(("master", "evaluator", "ps"), cluster.nodes[::-1], strict=True)
    }
    options = template(tmp_path, **roles, tensorboard={"enabled": True}), "--env-from-secret=s3"
    files = [f"--{kind}_file={store.url}/data/{kind}-*" for kind in ("train", "eval")]

    user(
        "submit",
        "train.py",
        "--name=lost",
        "--env-from-secret=s3",
        "--output=s3://missing/a",
        "--",
        *files,
    )
    user(
        "submit",
        "train.py",
        "--workers=1",
        *options,
        f"--output={store.url}/run",
        "--",
        *files,
        "--train_steps=500",
    )

    assert "has no bucket missing" in namespace.wait_for_job("lost", "Failed")["message"]
    accuracy = namespace.wait_for_job("train", "Succeeded", timeout=300)["metrics"]["accuracy"]
    assert accuracy > 0.7

    def curve():
        service = f"/api/v1/namespaces/{namespace.name}/services/train-tensorboard:6006/proxy"
        path = f"{service}/data/plugin/scalars/scalars?run=eval&tag=accuracy"
        text = namespace.kubectl("get", "--raw", path, check=False)
        return text.startswith("[[") and json.loads(text)

    assert wait_until(curve, "TensorBoard's curve")[-1][2] == pytest.approx(accuracy, abs=1e-5)
