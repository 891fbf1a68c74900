"""No test has a GPU: the decisions are tables, and logical CPUs or stand-ins do the rest."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import tensorflow as tf

import qnd
from fitting import start_fit, succeed
from qnd.contracts.membership import View
from qnd.distributed.all_reduce import Communicator, new_group
from qnd.process.errors import UserError
from qnd.runtime import gpus, startup
from training import free_ports, progress_lines, tf_config

pytestmark = pytest.mark.thorough

LINE = Path(__file__).parent / "programs/line.py"
GPU, CPU = "/device:GPU:0", "/device:CPU:0"
# A last argument that is a number gives a task that many GPUs. Their work falls back to the CPU.
STAND_INS = """
import sys, tensorflow as tf
seen = ["a GPU"] * (int(sys.argv.pop()) if sys.argv[-1].isdigit() else 0)
visible = tf.config.get_visible_devices
tf.config.get_visible_devices = lambda kind: seen if kind == "GPU" else visible(kind)
tf.config.get_logical_device_configuration = lambda gpu: None
tf.config.experimental.get_memory_growth = lambda gpu: None
"""
KERAS_MODEL = """
import keras, numpy as np, qnd
def build():
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model
x = np.ones([8, 1], "f")
"""
ON_THE_SECOND_GPU = """
import numpy as np, qnd
def model(x):
    with tf.device("/gpu:1"):
        loss = tf.reduce_mean((x - tf.compat.v1.get_variable("mean", [])) ** 2)
    step = tf.compat.v1.train.get_or_create_global_step()
    return x, loss, tf.compat.v1.train.GradientDescentOptimizer(0.1).minimize(loss, step)
qnd.def_run(prepare_filename_queues=False)(model, lambda: np.ones([8, 1], "f"))
"""
WAYS = {
    "fit": "build().fit(x, x, batch_size=4)",
    "from_keras": "run = qnd.def_run(prepare_filename_queues=False)\n"
    "run(qnd.from_keras(build), lambda: (x, x))",
}


@pytest.mark.parametrize(
    ("environ", "choices", "grows"),
    [
        ({}, [None, None], True),
        ({}, [], False),
        ({}, [False, None], False),
        ({}, [None, None, None, ["a memory limit"]], False),
        ({"TF_FORCE_GPU_ALLOW_GROWTH": "false"}, [None, None], False),
    ],
)
def test_memory_grows_unless_the_user_has_chosen(environ, choices, grows):
    assert gpus.should_grow(environ, choices) is grows


@pytest.mark.parametrize(("choice", "shown"), [("None", "true"), ("False", "None")])
def test_a_script_under_fit_may_still_choose(tasks, tmp_path, choice, shown):
    (tmp_path / "train.py").write_text(
        "import os, tensorflow as tf\n"
        "tf.config.get_visible_devices = lambda kind: ['a GPU']\n"
        "tf.config.get_logical_device_configuration = lambda gpu: None\n"
        f"tf.config.experimental.get_memory_growth = lambda gpu: {choice}\n"
        # The allocator reads the variable once, as TensorFlow makes its context.
        "from tensorflow.python import pywrap_tfe\n"
        "make = pywrap_tfe.TFE_NewContext\n"
        "show = lambda: print('growth:', os.environ.get('TF_FORCE_GPU_ALLOW_GROWTH'))\n"
        "pywrap_tfe.TFE_NewContext = lambda options: show() or make(options)\n"
        "tf.ones([])\n"
    )

    master = succeed(start_fit(tasks, tmp_path / "train.py", output=tmp_path / "output"))

    assert f"growth: {shown}\n" in master.log


def test_a_sessions_memory_grows():
    assert startup.session_config(qnd.RunConfig()).gpu_options.allow_growth


@pytest.mark.parametrize(
    ("device", "nccl", "hint"), [(GPU, "", "nccl"), (GPU, "0", "ring"), (CPU, "", "ring")]
)
def test_sums_on_gpus_ask_for_nccl(monkeypatch, device, nccl, hint):
    monkeypatch.setenv("QND_NCCL", nccl)

    with tf.Graph().as_default() as graph:
        Communicator(new_group(), 0, 2, GPU, sums_on=device).sum([tf.ones([2])])

    (op,) = (op for op in graph.get_operations() if op.type == "CollectiveReduceV2")
    assert (op.device, op.get_attr("communication_hint").decode()) == (device, hint)


@pytest.mark.parametrize(("device", "by_ring"), [(GPU, False), (CPU, True)])
def test_only_sums_on_cpus_go_through_the_tasks_own_ring(device, by_ring):
    tasks = SimpleNamespace(is_shared=True, place=(0, 2), announced=View())

    with tf.Graph().as_default() as graph:
        Communicator(new_group(), 0, 2, GPU, sums_on=device, tasks=tasks).sum([tf.ones([2])])

    assert ("PyFunc" in {op.type for op in graph.get_operations()}) == by_ring


@pytest.fixture
def start_with_gpus(tasks, tmp_path):
    def start(way, count):
        """The master has that many, and its worker none."""
        (script := tmp_path / "train.py").write_text(STAND_INS + KERAS_MODEL + WAYS[way])
        own = {"master": [str(count)], "workers": 1}
        if way == "fit":
            return start_fit(tasks, script, output=tmp_path / "output", **own)
        return tasks.start_job("--train_steps=2", "--batch_size=2", script=script, **own)

    return start


@pytest.mark.parametrize("way", WAYS)
def test_a_task_with_a_gpu_trains_with_one_that_has_none(start_with_gpus, way):
    assert succeed(start_with_gpus(way, 1)).result.step == 2


@pytest.mark.parametrize(
    ("way", "message"),
    [("fit", "master-0 sees 2 GPUs"), ("from_keras", "the tasks have 2, 0 GPUs")],
)
def test_a_task_with_two_is_refused_there(start_with_gpus, way, message):
    master = start_with_gpus(way, 2)["master-0"]

    assert (master.wait(), message in master.log) == (1, True), master.log


@pytest.mark.parametrize(
    ("own", "counts", "replicas", "sums_on"),
    [
        (GPU, [1, 1], [1, 1], GPU),
        ("/device:GPU:1", [2, 1], [2, 1], "/device:GPU:1"),
        ("/device:CPU:1", [0, 0], [2, 2], "/device:CPU:1"),
        (GPU, [0, 1], [1, 1], CPU),
    ],
)
def test_all_replicas_sum_on_one_kind_of_device(own, counts, replicas, sums_on):
    assert gpus.device_to_sum_on(own, counts, replicas) == sums_on


def test_several_gpus_cannot_join_a_task_with_none():
    with pytest.raises(UserError, match="the tasks have 0, 2 GPUs"):
        gpus.device_to_sum_on(GPU, [0, 2], [1, 2])


@pytest.mark.parametrize(
    ("master", "workers", "devices"),
    [(0, [2, 2], [GPU, "/device:GPU:1"]), (4, [1], [GPU]), (2, [0, 0], [CPU]), (0, [1, 0], [CPU])],
)
def test_on_ps_the_workers_gpus_count(master, workers, devices):
    tasks = {"chief/replica:0/task:0": master, "ps/replica:0/task:0": 8}
    tasks |= {f"worker/replica:0/task:{index}": count for index, count in enumerate(workers)}
    names = [
        f"/job:{task}/device:{device}"
        for task, count in tasks.items()
        for device in ["CPU:0", *(f"GPU:{number}" for number in range(count))]
    ]

    assert gpus.devices_of_a_worker(names) == devices


@pytest.mark.parametrize(("master", "worker", "steps"), [(1, 2, 6), (2, 1, 12)])
def test_on_ps_a_step_takes_a_batch_for_each_of_the_workers_devices(tasks, master, worker, steps):
    hosts = ([f"localhost:{port}"] for port in free_ports(3))
    cluster = dict(zip(["chief", "ps", "worker"], hosts, strict=True))
    flags = ["--batch_size=8", "--num_epochs=1"]
    job = [
        tasks.start(role, *flags, f"--cpus={cpus}", script=LINE, env=tf_config(cluster, role))
        for role, cpus in {"chief": master, "ps": 1, "worker": worker}.items()
    ]

    assert [task.wait() for task in job] == [0, 0, 0], job[0].log
    assert progress_lines(job[0].log)[-1].step == steps


@pytest.mark.parametrize(
    ("seen", "placements", "says"),
    [
        (0, [""], None),
        (1, [""], None),
        (2, ["", "/job:ps/task:0"], "has 2 GPUs and its graph model uses 1"),
        (2, ["/job:worker/device:GPU:1"], None),
        (4, ["/gpu:0", "/gpu:1", "/gpu:7"], "has 4 GPUs and its graph model uses 2"),
    ],
)
def test_gpus_that_a_graph_leaves_idle(seen, placements, says):
    warning = gpus.idle_gpus(seen, placements)
    assert says in warning if says else warning is None


def test_a_graph_model_says_so(tasks, tmp_path):
    (script := tmp_path / "train.py").write_text(STAND_INS + ON_THE_SECOND_GPU)

    task = tasks.start("task", "--train_steps=1", "3", script=script)

    assert task.wait() == 0, task.log
    assert "warning: this task has 3 GPUs and its graph model uses 2: give each" in task.log
