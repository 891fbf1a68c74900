"""Which checkpoint is a job's result, for each command and with an evaluator."""

import json
import re
import runpy
import shutil
import urllib.request
from pathlib import Path

import keras
import pytest
import tensorflow as tf

import qnd
from qnd.storage.checkpoints import Checkpoints
from qnd_api import variables
from qnd_api.result import Result
from training import command_line, evaluation_lines, run_in_process, scalars, steps_taken

pytestmark = pytest.mark.thorough

PROGRAM = Path(__file__).parent / "programs/overshoot.py"
program = runpy.run_path(str(PROGRAM))
MODELS, rows = program["MODELS"], program["rows"]
SAVING = ("--save_checkpoints_steps=10", "--keep_checkpoint_max=1")
STOPPING = (*SAVING, "--early_stopping_patience=2")


def train(folder, *args, kind="graph", best=30):
    args = [f"--output_dir={folder}", *args]
    return run_in_process(
        args, MODELS[kind], rows(10**6), rows(best), prepare_filename_queues=False
    )


def inferred(folder, *args, kind="graph"):
    with command_line(f"--output_dir={folder}", *args):
        return next(qnd.def_infer(prepare_filename_queues=False)(MODELS[kind], rows())).item()


def evaluated(folder, *args, kind="graph"):
    with command_line(f"--output_dir={folder}", *args):
        return qnd.def_evaluate(prepare_filename_queues=False)(MODELS[kind], rows())


def exported(folder):
    model = tf.saved_model.load(str(max(folder.glob("export/*"))))
    serve = model.signatures["serving_default"]
    inputs = dict.fromkeys(serve.structured_input_signature[1], tf.ones([1, 1]))
    return serve(**inputs)["output"].numpy().item()


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    train(folder, *STOPPING)
    return folder


@pytest.fixture
def folder(stopped, tmp_path):
    """It stopped at step 50, and 30 was best."""
    return shutil.copytree(stopped, tmp_path / "output")


@pytest.mark.parametrize("kind", MODELS)
def test_after_early_stopping_all_agree_on_the_best(tmp_path, kind, capsys, monkeypatch):
    monkeypatch.setenv(variables.RESULT_FILE, str(tmp_path / "result"))

    results = train(tmp_path, *STOPPING, "--export", kind=kind)

    assert results == {"loss": 0, "global_step": 30}
    log = capsys.readouterr().out
    assert f"the result is {tmp_path}/model.ckpt-30, which has the best loss" in log
    assert [line.step for line in evaluation_lines(log)] == [10, 20, 30, 40, 50, 30]
    result = Result.decode((tmp_path / "result").read_text())
    assert (result.checkpoint, result.metrics_step, result.metrics) == (50, 30, {"loss": 0})
    assert exported(tmp_path) == inferred(tmp_path, kind=kind) == 30
    if kind == "keras":
        assert keras.models.load_model(tmp_path / "model.keras").get_weights() == [30]
    assert capsys.readouterr().out == ""
    assert evaluated(tmp_path, kind=kind) == results
    assert list(scalars(tmp_path / "eval", "loss")) == [10, 20, 30, 40, 50]


@pytest.mark.parametrize(("which", "step"), [("best", 30), ("latest", 50), ("30", 30), ("50", 50)])
def test_a_flag_picks_the_checkpoint(folder, which, step):
    assert inferred(folder, f"--checkpoint={which}") == step
    assert evaluated(folder, f"--checkpoint={which}")["global_step"] == step


def test_serve_takes_the_result_or_the_flag(folder, tasks, tmp_path):
    script = tmp_path / "serve.py"
    script.write_text(
        f"import runpy, qnd\nqnd.def_serve()(runpy.run_path({str(PROGRAM)!r})['graph_model'])"
    )
    for args, step in [((), 30), (("--checkpoint=latest",), 50)]:
        task = tasks.start(str(step), f"--output_dir={folder}", "--port=0", *args, script=script)
        task.wait_for("serving on")
        url = re.search(r"http://\S+", task.log)[0]
        with urllib.request.urlopen(url, b'{"instances": [[1]]}') as response:
            assert json.load(response) == {"predictions": [[step]]}


@pytest.mark.parametrize(
    ("harm", "args", "message"),
    [
        ("", ["--checkpoint=40"], "no checkpoint of step 40: give --checkpoint one of 30, 50"),
        ("", ["--checkpoint=newest"], "'newest' is not best, latest or a step"),
        ("early_stopping*", ["--checkpoint=best"], "no checkpoint that early stopping has scored"),
        ("model.ckpt-30.data*", [], "model.ckpt-30 is damaged (a data file is missing)"),
    ],
)
def test_no_other_checkpoint_stands_in_for_the_one_asked_for(folder, harm, args, message, capsys):
    for path in folder.glob(harm or "nothing"):
        path.unlink()
    with pytest.raises(SystemExit):
        evaluated(folder, *args)
    assert message in capsys.readouterr().err


def test_a_later_run_without_early_stopping_makes_the_latest_the_result(folder, capsys):
    train(folder, "--train_steps=55", "--export")
    assert exported(folder) == inferred(folder) == 55
    assert inferred(folder, "--checkpoint=best") == 30
    assert "the steps after 50 ran without early stopping" in capsys.readouterr().err

    train(folder, *STOPPING)
    assert steps_taken(capsys.readouterr().out) == 15


def test_a_stopped_job_goes_on_only_when_told_and_a_restart_gives_no_more_patience(folder, capsys):
    assert train(folder, *STOPPING)["global_step"] == 30
    log = capsys.readouterr().out
    assert steps_taken(log) == 0
    flag = re.search(r"to go on, add (\S+)\)", log)[1]

    for until, taken in [(60, 10), (999, 10), (999, 0)]:
        assert train(folder, *STOPPING, flag, f"--train_steps={until}")["global_step"] == 30
        assert steps_taken(capsys.readouterr().out) == taken


def test_the_scores_of_a_damaged_checkpoint_are_void(folder, capsys):
    (folder / "model.ckpt-50.index").write_bytes(b"")
    train(folder, *STOPPING)
    assert steps_taken(capsys.readouterr().out) == 20


def test_a_checkpoint_goes_by_its_name_though_workers_stepped_while_it_was_saved(tmp_path):
    train(tmp_path, *SAVING, "--train_steps=30")
    for path in tmp_path.glob("model.ckpt-30.*"):
        path.rename(str(path).replace("ckpt-30", "ckpt-28"))
    train(tmp_path, *STOPPING, "--train_steps=30")

    train(tmp_path, *STOPPING, "--train_steps=99")

    assert Checkpoints(str(tmp_path)).steps() == [28, 50]
    assert inferred(tmp_path) == 30


def start(tasks, name, *args):
    args = (f"--output_dir={tasks.output}", *STOPPING, "--export", *args)
    return tasks.start(name, *args, script=PROGRAM, env={variables.HAS_EVALUATOR: "1"})


@pytest.mark.parametrize(("best", "result"), [(10, 10), (99, 40)])
def test_the_leader_waits_for_a_slow_evaluator_and_keeps_what_it_may_pick(
    tasks, tmp_path, best, result
):
    tasks.output = tmp_path / "output"
    train(tasks.output, *SAVING, "--train_steps=10")
    args = ("--train_steps=40", f"--best={best}")
    evaluator = start(tasks, "evaluator", *args, "--task_type=evaluator")
    evaluator.wait_for("evaluating")
    master = start(tasks, "master", *args)
    master.wait_for("checkpoint=40")

    (evaluator.folder / "go").touch()

    assert (master.wait(), evaluator.wait()) == (0, 0), master.log + evaluator.log
    assert exported(tasks.output) == inferred(tasks.output) == result
    assert evaluator.result.metrics_step == evaluation_lines(evaluator.log)[-1].step == result
    assert evaluator.result.metrics == {"loss": abs(best - result)}
    assert not list(tasks.output.glob("*.offered"))


def test_the_leader_ends_without_a_dead_evaluator_and_its_choice_stands(
    folder, capsys, monkeypatch
):
    monkeypatch.setenv(variables.HAS_EVALUATOR, "1")
    args = [*SAVING, "--early_stopping_patience=9", "--train_steps=70", "--export"]

    train(folder, *args, "--stall_timeout_secs=5")

    assert "choosing the result without its score of step 70" in capsys.readouterr().err
    assert Checkpoints(str(folder)).steps() == [30, 50, 60, 70]
    scores = folder / "early_stopping.json"
    scores.write_text(json.dumps({"loss": {"30": 1, "70": 0}}))
    assert exported(folder) == inferred(folder) == 30
