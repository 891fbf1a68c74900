"""Programs written for `tf.estimator`."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import qnd
from qnd.process.errors import UserError
from training import ROOT, evaluation_lines, weights

v1 = tf.compat.v1
PORTED = ROOT / "examples/ported_estimator.py"
FROM_2_15 = Path(__file__).parent / "tensorflow-2.15"
program = runpy.run_path(str(PORTED))
model_fn, input_fn = program["model_fn"], program["input_fn"]
POINTS = np.float32([[0, 0], [0.95, 0.95], [0.1, -0.2]])


@pytest.fixture
def estimator(tmp_path):
    """At step 300, where TensorFlow 2.15 left it."""
    folder = shutil.copytree(FROM_2_15 / "model", tmp_path / "model")
    return qnd.Estimator(model_fn, folder, params={"units": 16})


def test_a_checkpoint_of_tensorflow_2_15_is_resumed_whole(estimator):
    before = weights(estimator.model_dir)
    results = estimator.evaluate(input_fn)
    # What 2.15's own evaluation printed.
    assert (results["accuracy"], results["loss"]) == pytest.approx((0.971, 0.097183), abs=1e-4)

    estimator.train(input_fn, steps=1)

    after = weights(estimator.model_dir)
    assert after.keys() == before.keys()
    assert estimator.get_variable_value("global_step") == 301
    assert after["beta2_power"] == pytest.approx(before["beta2_power"] * 0.999)
    np.testing.assert_allclose(
        after["dense/kernel/Adam_1"], before["dense/kernel/Adam_1"], rtol=0.2
    )


def test_predictions_come_in_order_and_the_export_gives_the_same(estimator, tmp_path):
    points = qnd.inputs.numpy_input_fn({"point": POINTS}, batch_size=2)
    assert [row["inside"] for row in estimator.predict(points)] == [1, 0, 1]
    assert len(list(estimator.predict(points, ["inside"], yield_single_examples=False))) == 2

    parsing = qnd.export.build_parsing_serving_input_receiver_fn(
        {"point": tf.io.FixedLenFeature([2], tf.float32)}
    )
    example = tf.train.Example()
    example.features.feature["point"].float_list.value[:] = POINTS[0]
    for receiver_fn, inputs, expected in [
        (program["serving_input_fn"], {"point": POINTS}, [1, 0, 1]),
        (parsing, {"examples": [example.SerializeToString()]}, [1]),
    ]:
        path = estimator.export_saved_model(tmp_path / "export", receiver_fn)
        loaded = tf.saved_model.load(path.decode())
        outputs = loaded.signatures["serving_default"](
            **{k: tf.constant(v) for k, v in inputs.items()}
        )
        assert list(outputs["inside"]) == expected


class Recorder(qnd.SessionRunHook):
    def __init__(self):
        self.calls = []

    def begin(self):
        self.calls.append("begin")
        self._step = v1.train.get_global_step()

    def after_create_session(self, session, coord):
        self.calls.append("session")

    def before_run(self, run_context):
        return qnd.SessionRunArgs({"step": self._step})

    def after_run(self, run_context, run_values):
        self.calls.append(*run_values.results)

    def end(self, session):
        self.calls.append(int(session.run(self._step)))


def test_hooks_see_every_step_and_can_stop(estimator):
    training, evaluating = Recorder(), Recorder()

    estimator.train(input_fn, [training, qnd.StopAtStepHook(last_step=340)])
    estimator.evaluate(input_fn, 2, [evaluating])

    assert training.calls == ["begin", "session", *["step"] * 40, 340]
    assert evaluating.calls == ["begin", "session", "step", "step", 340]


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: qnd.Estimator(model_fn, feature_columns=[]), "feature_columns"),
        (lambda: qnd.WarmStartSettings("a", var_name_to_vocab_info={}), "var_name_to_vocab_info"),
        (lambda: qnd.RunConfig(train_distribute=1), "train_distribute"),
        (lambda: qnd.RunConfig().replace(protocol="a"), "protocol"),
        (lambda: qnd.ModelFnOps("infer", 1, output_alternatives=1), "output_alternatives"),
        (lambda: qnd.TrainSpec(input_fn, saving_listeners=[]), "saving_listeners"),
        (lambda: qnd.Estimator(model_fn, "m").export_saved_model("e", as_text=True), "as_text"),
    ],
)
def test_an_unsupported_argument_is_refused_by_name(call, named):
    with pytest.raises(UserError, match=f"does not support {named}"):
        call()


@pytest.mark.thorough
def test_the_ported_example_trains_on_a_cluster_from_tf_config(tasks):
    job = tasks.start_job("model", "400", script=PORTED, ps=1, workers=1)

    for task in job.values():
        assert task.wait() == 0, task.log
    master = job["master-0"]
    assert evaluation_lines(master.log)[-1].metrics["accuracy"] > 0.9
    assert len(list(master.folder.glob("model/export/circle/*/saved_model.pb"))) == 1
