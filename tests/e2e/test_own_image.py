"""`injectRuntime` on real pods, whose nodes have no route out."""

import json

import numpy as np
import pytest

from cluster import wait_until
from command import User
from packages import write_notebook, write_wheel

LOCKED_DOWN = {
    "securityContext": {
        "runAsUser": 4321,
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    },
    "containers": [
        {
            "name": "trainer",
            "securityContext": {
                "readOnlyRootFilesystem": True,
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
            },
        }
    ],
}
CELLS = [
    "%pip install --no-index --find-links=/index motto tensorflow",
    """import os, time, keras, motto, numpy as np, own_module, tensorflow as tf, wcmatch
print("found", *(m.__version__ for m in (tf, keras, wcmatch)), own_module.WORD, motto.VERSION)""",
    """def hold(epoch, logs):
    if epoch == 2 and not os.path.exists("/index/released"):
        print("holding", flush=True)
        while not os.path.exists("/index/released"):
            time.sleep(0.1)
model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, kernel_initializer="zeros")])
model.compile(keras.optimizers.SGD(0.1), "mse")
hold = keras.callbacks.LambdaCallback(on_epoch_begin=hold)
model.fit(np.ones([4, 1]), np.ones([4, 1]), epochs=4, callbacks=[hold])
model.save("model.keras")""",
]


@pytest.mark.thorough
def test_a_notebook_trains_in_a_locked_down_image_and_keeps_its_versions_through_a_fault(
    namespace, store, tmp_path
):
    import keras

    def is_holding():
        assert namespace.status("train").get("phase") != "Failed"
        return "holding" in namespace.kubectl("logs", "train-master-0", check=False)

    level = "pod-security.kubernetes.io/enforce=restricted"
    namespace.kubectl("label", "namespace", namespace.name, level)
    user, index = User(namespace, tmp_path, no_proxy="*", NO_PROXY="*"), tmp_path / "index"
    write_wheel(index, "motto", 1)
    namespace.create_claim("index", shared=True)
    user("push", "index", "index")
    (tmp_path / "project").mkdir()
    write_notebook(tmp_path / "project/train.ipynb", *CELLS)
    (tmp_path / "pod.json").write_text(json.dumps({"spec": LOCKED_DOWN}))

    user(
        *("submit", "project/train.ipynb", "--fit", "--workers=1", "--restart-in-place"),
        *(f"--image={namespace.cluster.own_image}", "--template=pod.json", "--data=index:/index"),
        *(f"--output={store.url}/run", "--env-from-secret=s3", "--env=QND_ALL_OUTPUT=1"),
    )
    wait_until(is_holding, "half of the epochs", timeout=400)
    leader = namespace.get("pod", "train-master-0")["metadata"]["uid"]
    write_wheel(index, "motto", 2)
    user("push", "index", "index")
    namespace.kubectl("delete", "pod", "train-worker-0", "--now")
    (index / "released").touch()
    user("push", "index", "index")

    status = namespace.wait_for_job("train", "Succeeded", timeout=400)
    assert (status["disruptions"], status["failures"], status["attempt"]) == (1, 0, 1)
    assert namespace.get("pod", "train-master-0")["metadata"]["uid"] == leader
    assert "found 2.19.1 3.10.0 10.1 mine 1\n" in namespace.logs("train-worker-0")
    user("pull", "--all", "train", "whole")
    (run,) = json.loads((tmp_path / "whole/origin.json").read_text())["runs"]
    assert status["requirements"] == run["requirements"] == ["motto==1"]
    user("pull", "train", "model")
    weights = keras.models.load_model(tmp_path / "model/model.keras").get_weights()
    # Each step leaves 0.6 of the error.
    np.testing.assert_allclose(np.concatenate(weights, axis=None), (1 - 0.6**4) / 2, atol=1e-6)


def test_an_image_that_cannot_train_fails_its_job_and_kubectl_says_why(namespace):
    own = namespace.cluster.own_image
    shared = {"injectRuntime": True, "output": {"ephemeral": True}}
    old = "mkdir /tmp/{keras,keras-2.15.0.dist-info}; touch /tmp/keras/__init__.py"
    old += "; echo 'Version: 2.15.0' >/tmp/keras-2.15.0.dist-info/METADATA"
    old += "; cd /tmp; touch a.py; python -m qnd.fit a.py"
    jobs = {
        "no-python": (namespace.cluster.busybox_image, ["python", "a.py"], "image has no python3"),
        "old": (own, ["bash", "-c", old], "and found TensorFlow 2.19.1 and Keras 2.15.0"),
    }
    for name, (image, command, _) in jobs.items():
        namespace.apply_job(name, image=image, command=command, **shared)

    for name, (*_, reason) in jobs.items():
        assert namespace.wait_for_job(name, "Failed", timeout=300)["restarts"] == 0
        assert reason in namespace.kubectl("get", "qnd", name)
