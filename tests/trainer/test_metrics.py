"""Every metric reaches the log, the result and TensorBoard."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import qnd
from qnd.training.metrics import as_scalars
from qnd_api import variables
from qnd_api.metrics import MAX_METRICS
from qnd_api.progress import EvaluationLine, parse_line
from qnd_api.result import Result
from training import evaluation_lines, run_in_process, scalars

v1 = tf.compat.v1
X = np.eye(3, dtype=np.float32)


def pairs():
    return X, X


def train(folder, model, *args):
    args = [f"--output_dir={folder}", *args]
    return run_in_process(args, model, pairs, pairs, prepare_filename_queues=False)


def graph_model(x, y):
    metrics = {"score": v1.metrics.mean_tensor(tf.constant([1.0, 1.0, 0.0]))}
    return x, tf.reduce_mean(x), v1.train.get_global_step().assign_add(1), metrics


def build(kind=keras.Sequential):
    """It never says the last class."""
    kernel = keras.initializers.Constant(np.diag([1, 1, 0]))
    model = kind([keras.layers.Dense(3, kernel_initializer=kernel)])
    score = keras.metrics.F1Score(threshold=0.5, name="score")
    model.compile(keras.optimizers.SGD(0.0), "mse", metrics=[score])
    return model


@pytest.mark.parametrize("model", [graph_model, qnd.from_keras(build)], ids=["graph", "keras"])
def test_a_metric_per_class_is_reported_and_a_short_run_has_curves(
    tmp_path, model, capsys, monkeypatch
):
    monkeypatch.setenv(variables.RESULT_FILE, str(tmp_path / "result"))
    stopping = ["--early_stopping_patience=1", "--early_stopping_metric=score_2"]

    results = train(tmp_path, model, "--train_steps=7", *stopping)

    assert results["score"] == pytest.approx([1, 1, 0], abs=1e-5)
    (line,) = evaluation_lines(capsys.readouterr().out)
    for metrics in (line.metrics, Result.decode((tmp_path / "result").read_text()).metrics):
        assert [metrics[f"score_{n}"] for n in range(3)] == pytest.approx([1, 1, 0], abs=1e-5)
    assert scalars(tmp_path / "eval", "score_2") == {7: 0}
    assert list(scalars(tmp_path, "loss")) == [1, 7]


class Lossless(keras.Sequential):
    def train_step(self, data):
        return {"cost": super().train_step(data)["loss"]}

    def test_step(self, data):
        return {"cost": super().test_step(data)["loss"]}


def test_a_model_with_no_key_named_loss_has_curves(tmp_path):
    results = train(
        tmp_path, qnd.from_keras(lambda: build(Lossless)), "--num_epochs=3", "--batch_size=1"
    )

    assert results == {"cost": pytest.approx(1 / 9), "global_step": 9}
    assert list(scalars(tmp_path, "cost")) == [1, 9]


def test_elements_never_crowd_a_scalar_out_of_the_status():
    results = {"a": np.zeros([10, 10]), "top_5": np.float32(1), "z": np.array(2), "text": b"x"}
    metrics = as_scalars(results | {"a_0_0": 3, "global_step": 1})

    from_result = Result.decode(Result(metrics=metrics).encode()).metrics
    from_line = parse_line(str(EvaluationLine(step=1, metrics=metrics))).metrics

    assert from_result == from_line
    assert (len(metrics), len(from_line)) == (102, MAX_METRICS)
    assert from_line.items() >= {"top_5": 1, "z": 2, "a_0_0": 3, "a_0_1": 0}.items()


@pytest.mark.parametrize("epochs", [1, None])
def test_data_in_memory_is_evaluated_without_an_eval_file(tmp_path, epochs):
    data = qnd.inputs.numpy_input_fn(X, X, num_epochs=epochs)
    args = [f"--output_dir={tmp_path}", "--train_steps=1"]
    assert run_in_process(args, graph_model, data, data)["loss"] == pytest.approx(1 / 3)
