"""Storage that fails. A link to itself gives a real read error, and /dev/full a real full disk."""

import contextlib
import shutil
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf

import qnd
from qnd.contracts.data_position import DataPosition
from qnd.contracts.engine import Snapshot
from qnd.contracts.model_function import as_model_fn
from qnd.process import logs
from qnd.process.errors import NanError
from qnd.storage import background, files, saving
from qnd.storage.checkpoints import Checkpoints, position_of
from training import command_line, run_in_process

v1 = tf.compat.v1
DATA, INDEX = "model.ckpt-20.data-00000-of-00001", "model.ckpt-20.index"


def pairs():
    return np.ones([8, 1], np.float32), np.ones([8, 1], np.float32)


def graph_model(x, y):
    loss = tf.reduce_mean((x * v1.get_variable("weight", initializer=0.0) - y) ** 2)
    optimizer = v1.train.GradientDescentOptimizer(0.01)
    return x, loss, optimizer.minimize(loss, v1.train.get_global_step())


def build():
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


MODELS = {"graph": graph_model, "keras": qnd.from_keras(build)}


def train(folder, steps, model=graph_model):
    args = [f"--output_dir={folder}", f"--train_steps={steps}", "--save_checkpoints_steps=10"]
    args.append("--early_stopping_patience=5")
    return run_in_process(args, model, pairs, pairs, prepare_filename_queues=False)


def evaluate(folder, *args):
    with command_line(f"--output_dir={folder}", *args):
        return qnd.def_evaluate(prepare_filename_queues=False)(graph_model, pairs)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train(folder, 20)
    return folder


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "output")


def make_unreadable(path):
    """Returns the cure."""
    away = path.parents[1] / f"away-{path.name}"
    path.rename(away)
    path.symlink_to(path)

    def cure():
        path.unlink()
        away.rename(path)

    return cure


def cure_when_noticed(monkeypatch, cure):
    warnings = []

    def warn(text):
        warnings.append(text)
        cure()

    monkeypatch.setattr(logs, "warn", warn)
    return warnings


@pytest.mark.parametrize("name", [DATA, INDEX, "early_stopping.json"])
@pytest.mark.thorough(after=1)
def test_a_passing_read_error_is_waited_out(folder, name, monkeypatch, capsys):
    warnings = cure_when_noticed(monkeypatch, make_unreadable(folder / name))

    train(folder, 21)

    assert [text.startswith("cannot read") for text in warnings] == [True]
    assert f"resuming from {folder}/model.ckpt-20\n" in capsys.readouterr().out
    assert '"10"' in (folder / "early_stopping.json").read_text()


@pytest.mark.parametrize("kind", MODELS)
def test_a_read_error_in_the_restore_itself_is_waited_out(tmp_path, kind, monkeypatch):
    folder = tmp_path / "output"
    input_fn = qnd.inputs.numpy_input_fn(*pairs(), num_epochs=None)
    train(folder, 20, MODELS[kind])
    estimator = qnd.Estimator(as_model_fn(MODELS[kind]), folder)
    warnings = cure_when_noticed(monkeypatch, make_unreadable(folder / DATA))

    results = estimator.evaluate(input_fn, 1, checkpoint_path=f"{folder}/model.ckpt-20")

    assert (results["global_step"], len(warnings)) == (20, 1)


@pytest.mark.parametrize("name", [DATA, INDEX, "early_stopping_run.json", "."])
def test_a_lasting_read_error_is_neither_damage_nor_absence(folder, name, monkeypatch, capsys):
    monkeypatch.setattr(files, "RETRY_SECONDS", 0)
    cure = make_unreadable(folder / name)

    for command in [evaluate] + [lambda folder: train(folder, 21)] * (name != "."):
        with pytest.raises(SystemExit, match="75"):
            command(folder)
        assert f"error: cannot read {folder}" in capsys.readouterr().err

    cure()
    assert not list(folder.glob("*.damaged"))
    assert evaluate(folder)["global_step"] == 20


def test_an_evaluator_does_not_take_an_unreadable_folder_for_an_empty_one(
    folder, monkeypatch, capsys
):
    monkeypatch.setattr(files, "RETRY_SECONDS", 0)
    make_unreadable(folder)
    args = [f"--output_dir={folder}", "--task_type=evaluator"]
    with pytest.raises(SystemExit, match="75"):
        run_in_process(args, graph_model, pairs, pairs, prepare_filename_queues=False)
    assert "symbolic links" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["checkpoint", "inputs.json", "early_stopping.json"])
def test_a_full_disk_leaves_a_small_file_as_it_was(folder, name, capsys):
    before = (folder / name).read_text()
    (folder / f"{files.UNFINISHED}{name}").symlink_to("/dev/full")

    with pytest.raises(SystemExit, match="1"):
        train(folder, 21)

    (line,) = capsys.readouterr().err.splitlines()
    assert f"cannot write {folder / name} (No space left on device): free some" in line
    assert (folder / name).read_text() == before
    assert not list(folder.glob("unfinished*"))


# Files can grow to 200 kB from the moment that the first argument names.
LIMITED = """
import resource, sys, keras, numpy as np, tensorflow as tf, qnd
from qnd.process import logs

moment, kind = sys.argv.pop(1), sys.argv.pop(1)
say = logs.line

def line(text):
    say(text)
    if moment in str(text):
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

def graph(x, y):
    v1 = tf.compat.v1
    weight = v1.get_variable("weight", [100_000 if kind == "graph" else 1])
    v1.summary.text("text", tf.constant("x" * (70_000 if kind == "chatty" else 1)))
    return x * weight[0], tf.reduce_mean(x), v1.train.get_global_step().assign_add(1)

def build():
    model = keras.Sequential([keras.layers.Dense(25_000), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-6), "mse")
    return model

logs.line = line
model = qnd.from_keras(build) if kind == "keras" else graph
qnd.def_run(prepare_filename_queues=False)(model, lambda: (np.ones([4, 1], np.float32),) * 2)
"""


@pytest.mark.parametrize(
    ("kind", "moment", "what", "kept"),
    [
        ("graph", "checkpoint=2", "model.ckpt-4", [2]),
        ("keras", "checkpoint=2", "model.ckpt-4", [2]),
        ("chatty", "checkpoint=2", "events.out", [2]),
        ("graph", "checkpoint=4", "export/", [4]),
        ("keras", "checkpoint=4", "model.keras", [4]),
    ],
)
def test_a_file_that_does_not_fit_gets_one_line_and_leaves_no_litter(
    tasks, tmp_path, kind, moment, what, kept
):
    script = tmp_path / "limited.py"
    script.write_text(LIMITED)
    args = ["--train_steps=4", "--save_checkpoints_steps=2", "--keep_checkpoint_max=1", "--export"]
    task = tasks.start("task", moment, kind, *args, "--save_summary_steps=1", script=script)

    assert task.wait() == 1, task.log

    assert task.result.error.startswith(f"cannot write output/{what}"), task.log
    assert "(File too large): free some space" in task.result.error
    assert "Traceback" not in task.log
    output = task.folder / "output"
    checkpoints = Checkpoints(str(output))
    assert (checkpoints.steps(), checkpoints.find_damage(kept[0])) == (kept, None)
    assert not [*output.rglob("*unfinished*"), *output.rglob("*temp*"), *output.glob("export/*")]
    assert not list(output.glob("model.keras"))


def snapshot(position=None, **more):
    def write(prefix):
        tf.raw_ops.SaveV2(prefix=prefix, tensor_names=["a"], shape_and_slices=[""], tensors=[1.0])

    return Snapshot(write=write, position=position, **more)


POSITION = DataPosition.beginning(seed=1, data="a", epochs=None, readers=1)


def test_a_checkpoint_counts_only_once_it_has_passed_its_check(tmp_path):
    checkpoints = Checkpoints(str(tmp_path))

    def check():
        assert list(tmp_path.iterdir())
        assert checkpoints.steps() == []
        return "a"

    with pytest.raises(NanError):
        saving.save(checkpoints, 1, snapshot(POSITION, nan_variable=check))

    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("poisoned", [None, "a"])
def test_a_save_in_the_background_keeps_its_turn_and_tells_how_it_went(tmp_path, poisoned):
    checkpoints, may_end, seen = Checkpoints(str(tmp_path)), threading.Event(), []
    held = snapshot(POSITION, nan_variable=lambda: may_end.wait(60) and poisoned)

    saving.save(checkpoints, 1, held, may_go_on=True)
    background.later(str(tmp_path), lambda: seen.append(checkpoints.steps()))
    assert (checkpoints.steps(), seen) == ([], [])
    may_end.set()

    with pytest.raises(NanError) if poisoned else contextlib.nullcontext():
        background.wait()
    assert seen == ([] if poisoned else [[1]])
    assert bool(list(tmp_path.iterdir())) != bool(poisoned)


def test_a_place_goes_with_its_checkpoint(tmp_path):
    checkpoints = Checkpoints(str(tmp_path), keep=1)
    saving.save(checkpoints, 1, snapshot(POSITION))
    saving.save(checkpoints, 2, snapshot(POSITION))
    assert position_of(checkpoints.path(2)) == POSITION

    saving.save(checkpoints, 2, snapshot())
    checkpoints.tidy()

    assert not list(tmp_path.glob("place-*"))


def test_what_a_killed_save_left_is_removed(tmp_path):
    checkpoints = Checkpoints(str(tmp_path))
    saving.save(checkpoints, 1, snapshot(POSITION))
    checkpoints.tidy()
    (tmp_path / "model.ckpt-2.notes").touch()
    before = set(tmp_path.iterdir())
    (tmp_path / "place-2.json").touch()
    for name in ("data-00000-of-00001", "index.tempstate7"):
        (tmp_path / f"model.ckpt-2.{name}").touch()
        (tmp_path / f"unfinished-model.ckpt-2.{name}").touch()

    assert checkpoints.to_resume_from() == checkpoints.path(1)

    assert set(tmp_path.iterdir()) == before
