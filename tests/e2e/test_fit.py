"""An ordinary Keras script on real pods, from `qnd submit --fit` to `qnd pull`."""

import os
import subprocess
import sys

import numpy as np
import pytest

from cluster import wait_until
from command import qnd

SCRIPT = """
import argparse, os, time

import keras
import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, required=True)
epochs = parser.parse_args().epochs


def crawl_until_told(batch, logs):
    if os.environ.get("QND_IS_LEADER") == "1" and not os.path.exists("/dev/shm/go"):
        print("crawling", flush=True)
        time.sleep(1)


print("the script has begun", flush=True)
keras.utils.set_random_seed(1)
x = np.random.default_rng(0).normal(size=(400, 4)).astype("float32")
y = np.sin(x).sum(axis=1)
model = keras.Sequential([keras.Input([4]), keras.layers.Dense(8, "tanh"), keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.02, momentum=0.9), "mse", metrics=["mae"])
crawl = keras.callbacks.LambdaCallback(on_train_batch_end=crawl_until_told)
history = model.fit(x, y, batch_size=32, epochs=epochs, validation_split=0.2, callbacks=[crawl])
model.save("model.keras")
print(history.history["val_mae"][-1])
"""


def weights(path):
    import keras

    return np.concatenate([each.ravel() for each in keras.models.load_model(path).get_weights()])


@pytest.mark.thorough
def test_a_script_outlives_scaling_and_a_deleted_pod_with_plain_pythons_model(namespace, tmp_path):
    def user(*arguments):
        done = qnd("-n", namespace.name, *arguments, cwd=tmp_path, env=namespace.cluster.env)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    def await_line(text):
        def is_said():
            assert namespace.status("train").get("phase") not in ("Failed", "Succeeded")
            return text in namespace.kubectl("logs", "train-master-0", check=False)

        wait_until(is_said, text, timeout=300)

    def uids():
        return {name: pod["metadata"]["uid"] for name, pod in namespace.pods("train").items()}

    level = "pod-security.kubernetes.io/enforce=restricted"
    namespace.kubectl("label", "namespace", namespace.name, level)
    (tmp_path / "train.py").write_text(SCRIPT)

    submitted = user("submit", "train.py", "--fit", "--workers=1", "--", "--epochs=60")
    assert "warning" not in submitted
    plain = subprocess.check_output([sys.executable, "train.py", "--epochs=60"], cwd=tmp_path)
    await_line("crawling")
    scaled = qnd("-n", namespace.name, "scale", "train", "--ps=1", env=namespace.cluster.env)
    assert (scaled.returncode, "cannot use ps" in scaled.stderr) == (2, True)
    before = uids()
    namespace.kubectl("delete", "secret", "--all")
    user("scale", "train", "--workers=2")
    await_line("worker-1 has joined: 3 of 3 tasks train on")
    assert uids().items() > before.items()
    user("scale", "train", "--workers=1")
    await_line("worker-1 has left: 2 of 2 tasks train on")
    namespace.kubectl("delete", "pod", "train-worker-0", "--wait=false")
    await_line("worker-0 has joined: 2 of 2 tasks train on")
    namespace.kubectl("exec", "train-master-0", "--", "touch", "/dev/shm/go")

    status = namespace.wait_for_job("train", "Succeeded", timeout=300)
    assert (status["disruptions"], status["failures"], status["progress"]["step"]) == (1, 0, 600)
    assert {name for name, uid in uids().items() if before[name] != uid} == {"train-worker-0"}
    assert namespace.logs("train-master-0").count("the script has begun") == 1
    assert "resumedFromStep" not in status
    assert status["progress"]["loss"] > 0
    assert status["metrics"]["mae"] == pytest.approx(float(plain.split()[-1]), abs=1e-4)

    # Plain Python's model is in the way, and must outlive the pull.
    pulled = user("pull", "train", ".")
    assert "it is now model.old1.keras" in pulled
    assert "qnd pull --all train" in pulled
    assert sorted(os.listdir(tmp_path)) == ["model.keras", "model.old1.keras", "train.py"]
    expected = weights(tmp_path / "model.old1.keras")
    np.testing.assert_allclose(weights(tmp_path / "model.keras"), expected, rtol=0, atol=1e-4)

    user("submit", "train.py", "--resume", "--workers=0", "--", "--epochs=61")
    further = namespace.wait_for_job("train", "Succeeded", timeout=300)
    assert (further["resumedFromStep"], further["progress"]["step"]) == (600, 610)

    user("delete", "train")
    user("pull", "train", "again")
    assert os.listdir(tmp_path / "again") == ["model.keras"]
    user("pull", "--all", "train", "whole")
    assert {"files", "fit", "eval"} <= set(os.listdir(tmp_path / "whole"))
