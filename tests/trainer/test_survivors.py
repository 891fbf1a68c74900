"""Tasks are struck at exact points under `qnd run`. The others go on, and lose no step."""

import itertools
import json
import os
import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from cluster import wait_until
from command import QND
from training import draws_a_dense_layer, evaluation_lines, progress_lines, weights

PROGRAMS = Path(__file__).parent / "programs"
SUPPORT = str(Path(__file__).parents[1] / "support")


@pytest.fixture
def run(tmp_path):
    def ran(script, options, arguments, faults, returning=(), **env):
        (struck := tmp_path / "struck").mkdir()
        env |= {"PYTHONPATH": SUPPORT, "FAULTS": " ".join(faults), "STRUCK": str(struck)}
        words = [*options, f"--output-dir={tmp_path / 'output'}", "--", *arguments]
        with (path := tmp_path / "output.log").open("w") as file:
            command = [QND, "run", PROGRAMS / script, *words]
            done = subprocess.run(
                command, cwd=tmp_path, env=os.environ | env, stdout=file, stderr=file
            )
        log = path.read_text()
        assert (done.returncode, len(os.listdir(struck))) == (0, len(faults)), log
        # Only a task that was struck has started again.
        struck_tasks = [*returning, *(each.partition(":")[0] for each in faults)]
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
        assert draws_a_dense_layer(tmp_path / "output")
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


def test_a_task_with_its_own_share_joins_within_an_epoch(as_under_python):
    faults = ["worker-0:after_sum:40:SIGKILL", "master-0:after_sum:26:SIGKILL"]

    log = as_under_python("share", 6, ["--workers=1"], faults)

    assert log.count("has joined: 2 of 2 tasks train on") == 2


def points(folder, tag):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    board = EventAccumulator(str(folder / "board/train"), {"tensors": 0}).Reload()
    return sorted((x.step, float(make_ndarray(x.tensor_proto))) for x in board.Tensors(tag))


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
    env = {"MLFLOW_ALLOW_FILE_STORE": "true", "MLFLOW_DISABLE_TELEMETRY": "true"}
    store = (tmp_path / "store").as_uri()

    log = as_under_python("arrays", 6, ["--workers=1"], faults, MLFLOW_TRACKING_URI=store, **env)

    for name, value in env.items():
        monkeypatch.setenv(name, value)
    import mlflow

    (only,) = (client := mlflow.MlflowClient(store)).search_runs(["0"])
    own, rows = (client.get_metric_history(only.info.run_id, each) for each in ("own", "rows"))
    assert (sorted(point.step for point in own), len(rows)) == (list(range(6)), 1)
    for tag, count in {"epoch_loss": 6, "batch_loss": 66}.items():
        found, expected = (points(tmp_path / each, tag) for each in ("output/files", "plain"))
        assert len(expected) == count
        np.testing.assert_allclose(found, expected, atol=1e-4)
    assert {line.step for line in evaluation_lines(log)} == {11 * n for n in range(2, 8)}


@pytest.mark.parametrize("options", [[], ["--min-workers=0"]], ids=["waiting", "elastic"])
@pytest.mark.thorough(after=1)
def test_a_loop_of_the_scripts_own_survives(as_under_python, options):
    faults = ["worker-0:after_sum:17:SIGKILL", "master-0:before_sum:12:SIGKILL"]

    log = as_under_python("loop", 100 if options else 15, ["--workers=1", *options], faults)

    assert log.count("has joined: 2 of 2 tasks train on") == 2


def trained_by_keras(readers, epochs):
    """In this process, on one batch of each reader at a time."""
    import keras
    import tensorflow as tf

    from qnd.contracts.config import RunConfig
    from qnd.inputs.epochs import ReaderState
    from qnd.inputs.source_fn import SourceFn
    from qnd.inputs.training_input import TrainingInput
    from qnd.keras_model.stateless_maps import StatelessMaps

    program = runpy.run_path(str(PROGRAMS / "surviving_from_keras.py"))
    source = SourceFn(function=program["rows"], shuffles=True, epochs=epochs, batch_size=8)
    feed = TrainingInput(source, RunConfig(tf_random_seed=1), {}, None, StatelessMaps)
    states = (ReaderState.of(feed.position(readers), each) for each in range(readers))
    keras.utils.set_random_seed(1)
    model = program["build"]()
    for step in itertools.zip_longest(*(feed.stream(x).without_offsets() for x in states)):
        columns = zip(*filter(None, step), strict=True)
        model.train_on_batch(*(tf.concat(each, 0) for each in columns))
    return model


FOLLOWER, LEADER = "worker-0:after_sum:43:SIGKILL", "master-0:before_sum:61:SIGKILL"
LATE = ["worker-0:after_sum:250:SIGKILL", "master-0:before_sum:700:SIGKILL"]


@pytest.mark.filterwarnings("ignore:Skipping variable loading for optimizer")
@pytest.mark.parametrize(
    ("workers", "fewest", "epochs", "faults", "shuffles"),
    [
        (1, None, 5, [FOLLOWER, LEADER], False),
        (1, 0, 5, [FOLLOWER], False),
        (2, 1, 61, [FOLLOWER, "worker-1:before_sum:32:SIGKILL", LEADER], False),
        (2, 0, 5, ["worker-1:before_sum:44:SIGTERM"], False),
        (1, 0, 40, LATE, "last"),
        (1, 0, 40, LATE, "filtered"),
    ],
    ids=["waiting", "alone", "covering", "notice", "own-shuffle-and-noise", "noise-and-filter"],
)
@pytest.mark.thorough(after=1)
def test_from_keras_ends_as_plain_keras_whoever_is_there(
    run, tmp_path, monkeypatch, workers, fewest, epochs, faults, shuffles
):
    if shuffles:
        monkeypatch.setenv("OWN_SHUFFLE", shuffles)
    options = [f"--workers={workers}", *[f"--min-workers={fewest}"] * (fewest is not None)]
    flags = ["--batch_size=8", "--seed=1", f"--num_epochs={epochs}"]

    log = run("surviving_from_keras.py", options, flags, faults)

    others = "wait with the state" if fewest is None else "train on"
    assert f"has left: {workers} of {workers + 1} tasks {others}" in log
    if shuffles != "filtered":  # That input function is called for each share that is opened.
        assert log.count("loading the rows") <= log.count("the script starts")
    assert "noise starts again" not in log
    assert set(weights(tmp_path / "output")["counting/seen"]) == {epochs}
    assert draws_a_dense_layer(tmp_path / "output")
    model = trained_by_keras(workers + 1, epochs)
    expected = model.get_weights()
    model.load_weights(tmp_path / "output/model.keras")
    for ours, theirs in zip(model.weights, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=1e-5, err_msg=ours.path)


@pytest.mark.parametrize("fewest", [None, 1])
@pytest.mark.thorough
def test_from_keras_trains_on_each_row_once_an_epoch_as_it_is_scaled(run, tmp_path, fewest):
    log = tmp_path / "output.log"

    def scale():
        for said, workers in {"loss=": 1, "worker-1 has left: 2 of 2 tasks train on": 2}.items():
            wait_until(lambda x=said: log.exists() and x in log.read_text(), said, timeout=300)
            size = Path(re.findall(r"master-0 .* its size is in (.*)", log.read_text())[0])
            size.write_text(json.dumps({"workers": workers, "min_workers": fewest}))

    options = ["--workers=2", *[f"--min-workers={fewest}"] * bool(fewest)]
    flags = ["--batch_size=8", "--num_epochs=300"]
    with ThreadPoolExecutor() as pool:
        pool.submit(scale)
        run("surviving_from_keras.py", options, flags, [], ["worker-1"])

    assert "worker-1 has joined: 3 of 3 tasks train on" in log.read_text()
    assert set(weights(tmp_path / "output")["counting/seen"]) == {300}
