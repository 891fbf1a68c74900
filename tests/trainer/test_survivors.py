"""Tasks are struck at exact points under `qnd run`. The others go on, and lose no step."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from command import QND
from training import evaluation_lines, progress_lines, weights

PROGRAMS = Path(__file__).parent / "programs"
SUPPORT = str(Path(__file__).parents[1] / "support")


@pytest.fixture
def run(tmp_path):
    def ran(script, options, arguments, faults, name="output", **env):
        (struck := tmp_path / f"{name}-struck").mkdir()
        env |= {"PYTHONPATH": SUPPORT, "FAULTS": " ".join(faults), "STRUCK": str(struck)}
        words = [*options, f"--output-dir={tmp_path / name}", "--", *arguments]
        with (path := tmp_path / f"{name}.log").open("w") as file:
            command = [QND, "run", PROGRAMS / script, *words]
            done = subprocess.run(
                command, cwd=tmp_path, env=os.environ | env, stdout=file, stderr=file
            )
        log = path.read_text()
        assert (done.returncode, len(os.listdir(struck))) == (0, len(faults)), log
        # Only a task that was struck has started again.
        struck_tasks = [each.partition(":")[0] for each in faults]
        for task, starts in count_starts(log).items():
            assert starts <= 1 + struck_tasks.count(task), log
        assert "round=2" not in log, log
        assert "Traceback" not in log, log
        return log

    return ran


def count_starts(log):
    tasks = re.findall(r"^(\S+) +\| qnd: the script starts", log, re.MULTILINE)
    assert tasks, log
    return {task: tasks.count(task) for task in tasks}


@pytest.fixture
def as_under_python(run, tmp_path):
    def compared(kind, epochs, options, faults, **env):
        (folder := tmp_path / "plain").mkdir()
        plain = {"PYTHONPATH": SUPPORT} | env
        if "MLFLOW_TRACKING_URI" in env:
            plain["MLFLOW_TRACKING_URI"] += "-plain"
        command = [sys.executable, PROGRAMS / "surviving.py", kind, str(epochs)]
        with subprocess.Popen(command, cwd=folder, env=os.environ | plain):
            log = run("surviving.py", ["--fit", *options], [kind, str(epochs)], faults, **env)
        found, expected = (
            json.loads((each / "result.json").read_text())
            for each in (tmp_path / "output/files", folder)
        )
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4)
        names = [
            sorted(x.name for x in each.iterdir()) for each in (tmp_path / "output/files", folder)
        ]
        assert names[0] == names[1]
        steps = [line.step for line in progress_lines(log)]
        assert steps == sorted(steps), log
        return log

    return compared


@pytest.mark.parametrize("kind", ["records", "arrays", "py"])
@pytest.mark.thorough(after=1)
def test_the_others_train_on_while_a_task_is_replaced(as_under_python, kind):
    faults = [
        "worker-0:after_sum:40:SIGKILL",
        "worker-1:before_sum:33:SIGKILL",
        "master-0:after_sum:26:SIGKILL",
    ]

    log = as_under_python(kind, 30, ["--workers=2", "--min-workers=1"], faults)

    assert log.count("has left: 2 of 3 tasks train on") == 2
    assert log.count("has joined: 3 of 3 tasks train on") == 3


@pytest.mark.parametrize(
    "faults",
    [
        [
            "master-0:epoch_end:2:SIGKILL",
            "master-0:joining:1:SIGKILL",
            "master-0:train_end:1:SIGKILL",
        ],
        ["master-0:validation:3:SIGKILL", "worker-0:validation:4:SIGKILL"],
        ["master-0:before_sum:50:SIGTERM", "master-0:after_fit:1:SIGKILL"],
        ["worker-0:before_sum:3:SIGKILL", "worker-0:after_sum:60:SIGSTOP"],
    ],
    ids=["callbacks", "validation", "notice", "first step"],
)
@pytest.mark.thorough(after=1)
def test_callbacks_files_and_trackers_end_as_if_nothing_had_happened(
    as_under_python, tmp_path, monkeypatch, faults
):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    env = {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}
    store = (tmp_path / "store").as_uri()

    log = as_under_python("arrays", 6, ["--workers=1"], faults, MLFLOW_TRACKING_URI=store, **env)

    for name, value in env.items():
        monkeypatch.setenv(name, value)
    import mlflow

    (only,) = (client := mlflow.MlflowClient(store)).search_runs(["0"])
    own, rows = (client.get_metric_history(only.info.run_id, each) for each in ("own", "rows"))
    assert (sorted(point.step for point in own), len(rows)) == (list(range(6)), 1)
    board = EventAccumulator(str(tmp_path / "output/files/board/train"), {"tensors": 0}).Reload()
    assert sorted(event.step for event in board.Tensors("epoch_loss")) == list(range(6))
    assert {line.step for line in evaluation_lines(log)} == {11 * n for n in range(2, 8)}


@pytest.mark.parametrize("options", [[], ["--min-workers=0"]], ids=["waiting", "elastic"])
@pytest.mark.thorough(after=1)
def test_a_loop_of_the_scripts_own_survives(as_under_python, options):
    faults = ["worker-0:after_sum:17:SIGKILL", "master-0:before_sum:12:SIGKILL"]

    log = as_under_python("loop", 100 if options else 15, ["--workers=1", *options], faults)

    assert log.count("has joined: 2 of 2 tasks train on") == 2


FLAGS = ["--batch_size=8", "--seed=1"]


def test_from_keras_ends_with_the_weights_of_an_undisturbed_run(run, tmp_path):
    faults = ["worker-0:after_sum:43:SIGKILL", "master-0:before_sum:61:SIGKILL"]

    for name, struck in {"output": faults, "calm": []}.items():
        run("surviving_from_keras.py", ["--workers=1"], [*FLAGS, "--num_epochs=5"], struck, name)

    found, expected = (weights(tmp_path / each) for each in ("output", "calm"))
    for name in (name for name, value in expected.items() if not isinstance(value, bytes)):
        np.testing.assert_allclose(found[name], expected[name], atol=1e-6, err_msg=name)


@pytest.mark.thorough
def test_from_keras_trains_on_each_row_once_an_epoch_with_whoever_is_there(run, tmp_path):
    faults = ["worker-0:after_sum:43:SIGKILL", "master-0:before_sum:61:SIGKILL"]
    options = ["--workers=2", "--min-workers=1"]

    log = run("surviving_from_keras.py", options, [*FLAGS, "--num_epochs=400"], faults)

    assert "worker-0 has left: 2 of 3 tasks train on" in log
    assert set(weights(tmp_path / "output")["counting/seen"]) == {400}
