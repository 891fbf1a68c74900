"""Names that are no UTF-8 reach Python with lone surrogates, which most writers refuse."""

import shutil

import pytest
import tensorflow as tf

import qnd
from fitting import start_fit
from qnd.process import exits
from qnd.process.logs import printable
from qnd_api.result import Result
from training import SAMPLE, command_line, evaluation_lines, scalars

NAME, SHOWN = "caf\udce9", r"caf\xe9"


@pytest.mark.parametrize(
    ("text", "encoding", "shown"),
    [
        (NAME, "utf-8", SHOWN),
        ("\ud800", "utf-8", r"\ud800"),
        ("café 名", "utf-8", "café 名"),
        ("café", "ascii", SHOWN),
    ],
)
def test_printable(text, encoding, shown):
    assert printable(text, encoding) == shown


def test_a_metric_is_logged_drawn_and_reported(tmp_path, capsys, monkeypatch):
    def model_fn(features, mode):
        step = tf.compat.v1.train.get_global_step().assign_add(1)
        loss = tf.reduce_mean(features)
        return qnd.EstimatorSpec(mode, loss=loss, train_op=step, eval_metric_ops={NAME: loss})

    def input_fn():
        return tf.data.Dataset.from_tensors([1.0])

    monkeypatch.setenv("QND_RESULT_FILE", str(tmp_path / "result"))
    with command_line(), exits.reported():
        qnd.Estimator(model_fn, tmp_path).train(input_fn, steps=1).evaluate(input_fn)

    assert evaluation_lines(capsys.readouterr().out)[0].metrics[SHOWN] == 1
    assert Result.decode((tmp_path / "result").read_text()).metrics[SHOWN] == 1
    assert scalars(tmp_path / "eval", SHOWN) == {1: 1}


def test_a_scripts_error_is_the_only_one(tasks, tmp_path):
    (tmp_path / "train.py").write_text(f"raise ValueError({NAME!r})")

    (task,) = start_fit(tasks, tmp_path / "train.py", output=tmp_path / "output").values()

    assert (task.wait(), task.result.error) == (1, f"ValueError: {SHOWN}")
    assert task.log.count("Traceback") == 1


def test_such_a_file_is_read_or_else_named(tasks, tmp_path):
    shutil.copy(SAMPLE / "eval-0.tfrecords", tmp_path / f"{NAME}.good")
    (tmp_path / f"{NAME}.bad").write_text("These are no records, whatever the name says.")

    good, bad = (
        tasks.start(kind, f"--train_file={tmp_path}/*.{kind}", "--train_steps=1")
        for kind in ("good", "bad")
    )

    assert good.wait() == 0, good.log
    assert bad.wait() == 1
    assert bad.result.error.startswith(f"{tmp_path}/{SHOWN}.bad is corrupt"), bad.log
    assert "Traceback" not in bad.log
