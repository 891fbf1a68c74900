"""An export holds a large Keras model once."""

import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import qnd
from qnd.engines.keras.engine import KerasEngine
from qnd.keras_model import blank_weights
from qnd.storage import tensor_slices
from training import run_in_process

ROWS, WIDTH = 1 << 18, 128
IDS = np.array([0, 7, ROWS - 1, 7])


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.thorough(after=1)
@pytest.mark.parametrize("use_ema", [False, True])
def test_an_export_needs_little_more_than_the_model_and_has_its_outputs(
    tmp_path, monkeypatch, use_ema
):
    def build():
        table = keras.layers.Embedding(ROWS, WIDTH)
        # It has weights but no sum, which a graph's fused kernel may round in another order.
        head = keras.layers.PReLU("random_normal")
        model = keras.Sequential([keras.Input([], dtype="int64"), table, head])
        model.compile(keras.optimizers.SGD(0.5, use_ema=use_ema), "mse")
        return model

    def measured(*arguments, export=KerasEngine.export):
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts anew.
        before = memory("VmRSS")
        export(*arguments)
        growths.append(memory("VmHWM") - before)

    def rows():
        return tf.data.Dataset.from_tensor_slices((IDS, np.ones([4, WIDTH], "f")))

    growths = []
    monkeypatch.setattr(KerasEngine, "export", measured)
    flags = [f"--output_dir={tmp_path}", "--train_steps=2", "--batch_size=4", "--export"]
    run_in_process(flags, qnd.from_keras(build), rows, prepare_filename_queues=False)

    (folder,) = (each.parent for each in tmp_path.rglob("saved_model.pb"))
    exported = tf.saved_model.load(str(folder))
    (outputs,) = exported.serve(IDS).values()
    np.testing.assert_array_equal(outputs, keras.models.load_model(tmp_path / "model.keras")(IDS))
    assert max(growths) < 1.3 * ROWS * WIDTH * 4


def test_a_large_weight_that_no_checkpoint_has_keeps_its_first_values(monkeypatch):
    monkeypatch.setattr(tensor_slices, "SLICE_BYTES", 0)
    draw, unlisted = keras.initializers.RandomNormal(seed=1), []

    def make():
        unlisted.append(keras.Variable(draw, shape=[5, 3]))
        return keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])

    blank_weights.build(make)

    np.testing.assert_array_equal(unlisted[-1].numpy(), draw([5, 3]))
