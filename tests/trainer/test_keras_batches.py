"""The batches of all replicas make one, or are taken in turn, and Keras steps on them alike."""

import itertools
import runpy
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from fitting import succeed
from qnd.engines.keras.stepping import Stepper
from qnd.keras_model import building
from qnd.keras_model.step import batches
from training import weights

pytestmark = pytest.mark.thorough

POOLED = Path(__file__).parent / "programs/pooled.py"
PROGRAM = runpy.run_path(str(POOLED))
# As (ps, workers, devices).
SHAPES = {"tasks": (0, 1, 1), "devices": (0, 0, 2), "ps": (1, 1, 2)}
POOLS, IN_TURN = [6, 6, 6, 1], [3, 3, 3, 3, 3, 3, 1]
REMARKS = "runs whole", "make no single batch", "uses one device", "fits only the size of one"
WHOLE, TURNS, ONE_DEVICE, ONE_SIZE = REMARKS


@pytest.mark.parametrize(
    ("form", "noise", "shape", "sizes", "says"),
    [
        ("mixed", "normal", "tasks", POOLS, []),
        ("padded", "normal", "tasks", POOLS, []),
        ("widening", "normal", "tasks", IN_TURN, [TURNS]),
        ("graphs", "normal", "tasks", IN_TURN, [WHOLE, TURNS]),
        ("dense", "categorical", "tasks", POOLS, [WHOLE]),
        ("padded", "normal", "ps", POOLS[:3], []),
        ("mixed", "none", "ps", POOLS, []),
        ("graphs", "normal", "ps", IN_TURN, [ONE_DEVICE]),
        ("dense", "of one size", "tasks", IN_TURN[:6], [ONE_SIZE]),
        ("dense", "of one size", "ps", IN_TURN[:6], [ONE_DEVICE, ONE_SIZE]),
        ("dense", "normal", "tasks", POOLS, []),
        ("mixed", "normal", "devices", POOLS, []),
        ("dense", "categorical", "devices", POOLS, [WHOLE]),
    ],
)
def test_a_job_ends_as_keras_does_on_its_steps(tasks, tmp_path, form, noise, shape, sizes, says):
    ps, workers, devices = SHAPES[shape]
    env = {"FORM": form, "NOISE": noise, "DEVICES": str(devices), "SEEN": str(tmp_path)}
    flags = [f"--output_dir={tmp_path}/output", "--seed=1", "--num_epochs=1", "--batch_size=3"]
    if sum(sizes) < PROGRAM["ROWS"]:
        flags.append(f"--train_steps={6 if ONE_DEVICE in says else 3}")

    master = succeed(tasks.start_job(*flags, script=POOLED, ps=ps, workers=workers, env=env))

    steps = PROGRAM["steps_seen"](tmp_path)
    assert len({*itertools.chain(*steps)}) == sum(sizes)
    assert list(map(len, steps)) == sizes
    assert [each for each in REMARKS if each in master.log] == says, master.log
    assert "Please report" not in master.log
    found = weights(tmp_path / "output")
    for variable in PROGRAM["replay"](form, noise, steps).trainable_weights:
        (name,) = (each for each in found if each.endswith(f"/{variable.name}"))
        np.testing.assert_allclose(found[name], variable, atol=1e-5, err_msg=name)


def ones(*shapes):
    return [tf.ones(each) for each in shapes]


@pytest.mark.parametrize(
    ("parts", "can_join"),
    [
        ([ones([2, 3], [2]), ones([1, 3], [1])], True),
        ([ones([2, 3]), ones([2, 4])], False),
        ([ones([2, 3], []), ones([2, 3], [])], False),
        ([ones([5, 3], [2]), ones([5, 3], [2])], False),
        ([ones([2, 3], [2]), ones([5, 3], [2])], False),
        ([[tf.ragged.constant([[1], []]), None], [tf.ragged.constant([[1, 2]]), None]], True),
        ([[tf.ragged.constant([[1], []]), *ones([3])]], False),
        ([[tf.TensorSpec([None, 3]), tf.TensorSpec([2])]], True),
        ([[tf.TensorSpec([None, None])]], False),
        ([[tf.TensorSpec(None)]], False),
    ],
)
def test_only_batches_of_like_rows_can_be_joined(parts, can_join):
    assert batches.can_join(parts) == can_join


@pytest.mark.parametrize("stateful", [False, True])
def test_a_layer_with_a_state_for_each_row_fits_only_one_batch(stateful):
    model = keras.Sequential([keras.Input([2, 1], 3), keras.layers.GRU(1, stateful=stateful)])
    model.compile("sgd", "mse")
    building.complete(model, batch := tuple(ones([3, 2, 1], [3, 1])))

    assert Stepper(model, None).fits_together([batch], 2) != stateful


COUNTING = """
import keras, numpy as np, qnd, tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
def replicas():
    return tf.distribute.get_strategy().num_replicas_in_sync
def build():
    model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile({})
    return model
rows = np.ones([8, 1], "f")
qnd.def_run(prepare_filename_queues=False)(qnd.from_keras(build), lambda: (rows, rows))
"""


@pytest.fixture
def start_counting(tasks, tmp_path):
    def start(arguments):
        (script := tmp_path / "train.py").write_text(COUNTING.format(arguments))
        return tasks.start("task", "--train_steps=1", "--batch_size=2", script=script)

    return start


@pytest.mark.parametrize(
    "loss",
    ["lambda y, p: abs(y - p) / replicas()", "lambda y, p, n=replicas(): abs(y - p) / n"],
    ids=["in the step", "as it is built"],
)
def test_an_own_loss_that_counts_replicas_is_refused(start_counting, loss):
    task = start_counting(f"'sgd', {loss}")

    assert task.wait() == 1, task.log
    assert "asks for num_replicas_in_sync" in task.result.error
    assert "Traceback" not in task.log


def test_a_learning_rate_may_be_scaled_by_them(start_counting):
    task = start_counting("keras.optimizers.SGD(0.25 * replicas()), 'mae'")

    assert task.wait() == 0, task.log
    assert weights(task.folder / "output")["dense/kernel"] == 0.5
