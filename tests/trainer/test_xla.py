"""`jit_compile=True` takes effect wherever XLA can compile the step, and is harmless elsewhere."""

import pytest

from fitting import start_fit, succeed

MODEL = """
import keras, numpy as np, tensorflow as tf
class Witness(keras.layers.Layer):
    def call(self, x):
        if tf.__internal__.get_enclosing_xla_context():
            print("traced for XLA")
        return x
def build():
    model = keras.Sequential([keras.layers.Dense(1), Witness()])
    model.compile("sgd", "mse", jit_compile=True)
    return model
x = np.ones([8, 1], "f")
"""
FIT = """
model = build()
model.fit(x, x, batch_size=4)
assert model.jit_compile
"""
FROM_KERAS = """
import qnd
qnd.def_run(prepare_filename_queues=False)(qnd.from_keras(build), lambda: (x, x))
"""


@pytest.mark.parametrize("workers", [0, 1])
def test_fit_is_traced_for_xla_as_under_python(tasks, tmp_path, workers):
    (script := tmp_path / "train.py").write_text(MODEL + FIT)

    master = succeed(start_fit(tasks, script, output=tmp_path / "output", workers=workers))

    assert "traced for XLA" in master.log


@pytest.mark.parametrize(
    ("workers", "flags", "is_compiled"),
    [(0, [], True), (1, [], True), (0, ["--lazy_updates"], False)],
)
def test_from_keras_is_traced_for_xla_unless_its_updates_are_lazy(
    tasks, tmp_path, workers, flags, is_compiled
):
    (script := tmp_path / "train.py").write_text(MODEL + FROM_KERAS)

    job = tasks.start_job(
        "--train_steps=2", "--batch_size=2", *flags, script=script, workers=workers
    )

    assert ("traced for XLA" in succeed(job).log) == is_compiled
