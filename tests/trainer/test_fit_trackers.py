"""Reporting to a service happens once. MLflow is the real one, with a store in a folder."""

import os
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import keras
import pytest

from fitting import start_fit, succeed
from qnd.adapter import wandb_hooks
from qnd.fit.callbacks import Callbacks
from qnd.fit.trackers import wandb_runs
from qnd.fit.trackers.leader_only import only_reports, report_as_the_leader
from qnd.fit.workdir import write_hooks
from qnd.fit.workdir.workspace import Workspace

SCRIPT = Path(__file__).parent / "programs/fit_reporting.py"


@pytest.fixture
def mlflow(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "named")
    import mlflow

    return mlflow


def test_a_follower_drops_only_callbacks_that_cannot_steer(mlflow):
    callbacks = keras.callbacks
    reporters = [callbacks.TensorBoard, callbacks.RemoteMonitor, mlflow.keras.MlflowCallback]
    checkpoint = type("Checkpoint", (callbacks.ModelCheckpoint,), {"__module__": "wandb.keras"})

    for kind in reporters:
        assert only_reports(kind())
        assert not only_reports(type("Own", (kind,), {"__module__": "__main__"})())
    assert not only_reports(callbacks.EarlyStopping())
    assert not only_reports(checkpoint("best.keras"))


def test_tensorboard_goes_on_from_the_state_of_a_call_that_had_ended(tmp_path):
    def begun():
        board = keras.callbacks.TensorBoard(tmp_path, update_freq=1, write_graph=False)
        callbacks = Callbacks([board], 0, is_leader=True, root=str(tmp_path))
        callbacks.all.set_model(model := keras.Sequential())
        callbacks.note_settings(model, [])
        board.on_train_begin()
        callbacks.note_beginning()
        return callbacks, board

    first, board = begun()
    board.on_train_batch_begin(0)
    board.on_train_end()
    second, board = begun()

    second.load(first.state(arrays := {}), arrays)
    board.on_train_batch_begin(0)
    board.on_train_end()

    assert board._global_train_batch == 2


@pytest.mark.parametrize(
    ("arguments", "env", "resumes"),
    [
        ({"project": "mine"}, {}, True),
        ({"id": "own"}, {}, False),
        ({"resume": "never"}, {}, False),
        ({"settings": {"run_id": "own"}}, {}, False),
        ({}, {"WANDB_SWEEP_ID": "sweep"}, False),
    ],
)
def test_a_new_leader_resumes_each_wandb_run_unless_the_script_chooses(
    monkeypatch, arguments, env, resumes
):
    stored, hooks, given = {"wandb": ["first", "second"]}, [], []

    def init(**named):
        given.append(named)
        return SimpleNamespace(id=named.get("id", "new"))

    monkeypatch.setattr(os, "environ", os.environ | env)
    monkeypatch.setattr(wandb_hooks, "intercept_init", hooks.append)
    monkeypatch.setattr(wandb_hooks, "allow_config_changes", lambda: None)
    wandb_runs.resume_in_the_leader(
        SimpleNamespace(runs_of=stored.get, note_runs=stored.__setitem__)
    )

    made = [hooks[0](init, **arguments).id for _ in range(3)]

    added = [{"id": each, "resume": "allow"} if resumes else {} for each in ("first", "second")]
    assert given == [arguments | each for each in (*added, {})]
    assert stored == {"wandb": made}


@pytest.mark.thorough
def test_a_database_still_finds_the_artifacts_after_the_job(
    mlflow, tmp_path, tmp_path_factory, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        report_as_the_leader("output")
        workspace = Workspace("output", str(tmp_path_factory.mktemp("scratch")))
        with chdir("."), mock.patch.object(write_hooks, "_overlay", None):
            workspace.enter()
            client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/mlflow.db")
            run = client.create_run(client.create_experiment("new")).info
            client.log_text(run.run_id, "written", "note.txt")

    assert [file.path for file in client.list_artifacts(run.run_id)] == ["note.txt"]


def test_two_tasks_report_once(mlflow, tasks, tmp_path):
    store = (tmp_path / "store").as_uri()
    client = mlflow.MlflowClient(store, store)
    earlier = client.create_run(client.create_experiment("earlier")).info
    client.log_text(earlier.run_id, "base", "base.txt")
    client.create_registered_model("base")
    client.create_model_version("base", earlier.artifact_uri, earlier.run_id)

    args = [store, earlier.run_id, str(tmp_path / "logs")]
    env = {name: os.environ[name] for name in os.environ if name.startswith(("MLFLOW", "DO_NOT"))}
    succeed(start_fit(tasks, SCRIPT, *args, output=tmp_path / "output", workers=1, env=env))

    def steps(experiment, *metrics):
        (run,) = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
        histories = (client.get_metric_history(run.info.run_id, name) for name in metrics)
        return [sorted(point.step for point in history) for history in histories]

    assert steps("named", "loss", "own") == [[0, 1], [0, 1]]
    assert steps("earlier", "by_client", "resumed") == [[0], [0]]
    assert steps("automatic", "loss") == [[0, 1]]
    assert len(client.search_model_versions("name = 'tuned'")) == 1
    assert len(list(tmp_path.glob("logs/train/*"))) == 1
