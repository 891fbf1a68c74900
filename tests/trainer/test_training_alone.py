import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pytest
import tensorflow as tf

import qnd
from qnd_api import variables
from qnd_api.result import Result
from training import evaluation_lines, progress_lines, run_in_process, scalars, steps_taken

v1 = tf.compat.v1
Capture = pytest.CaptureFixture[str]


def numbers() -> Any:
    return tf.data.Dataset.from_tensor_slices(np.arange(10, dtype=np.float32))


def fit_mean(x: Any) -> Any:
    mean = v1.get_variable("mean", initializer=0.0)
    v1.summary.scalar("estimate", mean)
    loss = tf.reduce_mean((x - mean) ** 2)
    optimizer = v1.train.GradientDescentOptimizer(0.1)
    return mean, loss, optimizer.minimize(loss, v1.train.get_global_step())


def train(folder: Path, *args: str, model: Callable[..., Any] = fit_mean) -> None:
    args = (f"--output_dir={folder}", *args)
    run_in_process(args, model, numbers, numbers, prepare_filename_queues=False)


def test_schedules_are_exact(tmp_path: Path, capsys: Capture) -> None:
    train(
        tmp_path,
        "--train_steps=75",
        "--save_checkpoints_steps=10",
        "--min_eval_frequency=3",
        "--save_summary_steps=25",
    )

    log = capsys.readouterr().out
    assert progress_lines(log)[0].step == 1
    assert steps_taken(log) == 75
    assert [line.step for line in evaluation_lines(log)] == [30, 60, 75]
    assert list(scalars(tmp_path / "eval", "loss")) == [30, 60, 75]
    assert list(scalars(tmp_path, "loss")) == list(scalars(tmp_path, "estimate")) == [1, 25, 50, 75]
    kept = [f"{tmp_path}/model.ckpt-{step}" for step in (40, 50, 60, 70, 75)]
    assert list(tf.train.get_checkpoint_state(tmp_path).all_model_checkpoint_paths) == kept
    assert len(list(tmp_path.glob("model.ckpt-*"))) == 2 * len(kept)


@pytest.mark.thorough
def test_a_rerun_resumes(tmp_path: Path, capsys: Capture) -> None:
    train(tmp_path, "--train_steps=30")
    capsys.readouterr()

    for taken, resumed_from in ((2, 30), (0, 32)):
        train(tmp_path, "--train_steps=32")
        log = capsys.readouterr().out
        assert steps_taken(log) == taken
        assert progress_lines(log)[-1].resumed_from == resumed_from
        # The variance of 0 to 9, which two steps from scratch come nowhere near.
        assert evaluation_lines(log)[-1].metrics["loss"] == pytest.approx(8.25, abs=0.2)


def test_a_changed_script_has_its_own_rate_and_fresh_slots(tmp_path, capsys):
    def train(rate, trained):
        def model_fn(features, mode):
            a, b = (v1.get_variable(n, initializer=0.0, trainable=n in trained) for n in "ab")
            variable = v1.get_variable("learning_rate", initializer=rate, trainable=False)
            optimizer = v1.train.MomentumOptimizer(variable, 0.5)
            loss = -(a + b)
            return qnd.EstimatorSpec(
                mode, None, loss, optimizer.minimize(loss, v1.train.get_global_step())
            )

        return qnd.Estimator(model_fn, tmp_path).train(lambda: tf.zeros([1]), steps=1)

    train(1.0, "a")
    estimator = train(0.25, "ab")

    assert [estimator.get_variable_value(name) for name in "ab"] == [1 + 0.25 * 1.5, 0.25]
    log = capsys.readouterr().out
    assert "lacks b/Momentum, which start fresh" in log
    assert "learning rate of 0.25, not the saved 1" in log


def test_timed_checkpoints_and_eval_steps(tmp_path: Path, capsys: Capture) -> None:
    def model(x: Any) -> Any:
        return *fit_mean(x), {"mean": v1.metrics.mean(x)}

    args = ["--train_steps=2", "--save_checkpoints_secs=1e-9", "--eval_steps=2", "--batch_size=2"]
    train(tmp_path, *args, model=model)

    lines = evaluation_lines(capsys.readouterr().out)
    assert [(line.step, line.metrics["mean"]) for line in lines] == [(1, 1.5), (2, 1.5)]


def test_sigterm_saves_first(tmp_path: Path) -> None:
    class Trigger:
        """Raises the signal in the main thread, as the first progress line is printed."""

        def write(self, text: str) -> None:
            if "qnd: step=" in text:
                signal.raise_signal(signal.SIGTERM)

        def flush(self) -> None:
            pass

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.stdout", Trigger())
        with pytest.raises(SystemExit) as exit_:
            train(tmp_path)

    assert exit_.value.code == 143
    assert tf.train.load_variable(str(tmp_path), "global_step") == 1


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: (x, x), "must return (predictions, loss, train_op[, eval_metric_ops])"),
        (lambda x, y: None, "does not fit the input"),
        (lambda x: (x, x[0], tf.no_op()), "train_op never advances the global step"),
        (lambda x: (v1.get_variable("new", [2]), *fit_mean(x)[1:]), "whose new has shape (2,)"),
    ],
)
@pytest.mark.thorough(after=1)
def test_a_mistake_in_the_model_is_one_line(
    model: Callable[..., Any], message: str, tmp_path: Path, capsys: Capture
) -> None:
    train(tmp_path, "--train_steps=1")

    with pytest.raises(SystemExit) as exit_:
        train(tmp_path, "--train_steps=2", model=model)

    (line,) = capsys.readouterr().err.splitlines()
    assert exit_.value.code == 1
    assert message in line


def test_the_users_exception_passes_through_and_is_the_result(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv(variables.RESULT_FILE, str(tmp_path / "result"))

    with pytest.raises(ZeroDivisionError):
        train(tmp_path, model=lambda x: 1 / 0)

    result = Result.decode((tmp_path / "result").read_text())
    assert result.error == "ZeroDivisionError: division by zero"


def test_keras_layers_update_their_state_and_restore(tmp_path: Path) -> None:
    def input_fn() -> Any:
        images = np.random.default_rng(0).normal(5, 1, (8, 4, 4, 1)).astype(np.float32)
        return tf.data.Dataset.from_tensors((images, np.ones((8, 1), np.float32))).repeat()

    def model_fn(features: Any, labels: Any, mode: str, params: dict[str, float]) -> Any:
        training = mode == qnd.ModeKeys.TRAIN
        hidden = keras.layers.BatchNormalization(momentum=0.5)(features, training=training)
        hidden = keras.layers.Flatten()(keras.layers.Conv2D(2, 3)(hidden))
        loss = tf.reduce_mean((keras.layers.Dense(1)(hidden) - labels) ** 2)
        mask = keras.layers.Dropout(0.5)(tf.ones([64]), training=training)
        times_kept = v1.get_variable("times_kept", initializer=tf.zeros([64]), trainable=False)
        step = v1.train.AdamOptimizer(params["rate"]).minimize(loss, v1.train.get_global_step())
        train_op = tf.group(step, times_kept.assign_add(tf.sign(mask)))
        return qnd.EstimatorSpec(mode, loss=loss, train_op=train_op)

    estimator = qnd.Estimator(model_fn, tmp_path, params={"rate": 0.02})
    before = estimator.train(input_fn, steps=1).evaluate(input_fn, steps=1)
    after = estimator.train(input_fn, steps=59).evaluate(input_fn, steps=1)

    assert after["global_step"] == 60
    assert after["loss"] < before["loss"] / 2
    saved = tf.train.load_checkpoint(estimator.latest_checkpoint())
    assert saved.get_tensor("batch_normalization/moving_mean") == pytest.approx(5, abs=0.3)
    # One mask, repeated, would keep each unit always or never.
    assert set(saved.get_tensor("times_kept")) <= set(range(5, 56))


def test_workers_without_a_ps_are_told_to_add_one(tmp_path: Path, capsys: Capture) -> None:
    with pytest.raises(SystemExit):
        train(tmp_path, "--worker_hosts=localhost:1,localhost:2", "--task_type=worker")
    assert "no ps: add one" in capsys.readouterr().err


def test_an_evaluator_takes_over_evaluation(
    tmp_path: Path, capsys: Capture, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv(variables.HAS_EVALUATOR, "1")
    train(tmp_path, "--train_steps=3")
    assert evaluation_lines(capsys.readouterr().out) == []

    train(tmp_path, "--train_steps=3", "--task_type=evaluator")
    assert [line.step for line in evaluation_lines(capsys.readouterr().out)] == [3]
