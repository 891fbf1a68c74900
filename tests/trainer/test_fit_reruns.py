"""A second run on an output never passes the first one's result off as its own."""

import itertools
import json
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest

from fitting import RESUME, contents, fit_arguments, start_fit, succeed

STORED = Path(__file__).parents[1] / "stored"
PRELUDE = """
import json, os, signal, sys
import keras, numpy as np, tensorflow as tf
keras.utils.set_random_seed(1)
x = np.random.normal(size=[16, 2]).astype("float32")
y = x.sum(1, keepdims=True)
model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
model.compile("sgd", "mse")
def strike(batch, logs):
    if int(model.optimizer.iterations) == int(os.environ.get("STOP", 0)):
        os.kill(os.getpid(), signal.SIGTERM)
stop = keras.callbacks.LambdaCallback(on_train_batch_end=strike)
def write(*numbers):
    parts = [*model.get_weights(), int(model.optimizer.iterations), *numbers]
    open("found.json", "w").write(json.dumps(np.concatenate([*map(np.ravel, parts)]).tolist()))
"""


class Project:
    """Each run gets a copy of the folder, as a pod does."""

    def __init__(self, tasks, tmp_path):
        self._tasks, self._numbers = tasks, itertools.count()
        self.folder, self.output = tmp_path / "project", tmp_path / "output"
        self.folder.mkdir()

    def write(self, body):
        (self.folder / "train.py").write_text(PRELUDE + textwrap.dedent(body))

    def run(self, *args, is_plain=False, **env):
        words = ["train.py"] if is_plain else fit_arguments("train.py")
        env |= {} if is_plain else {"QND_OUTPUT_DIR": str(self.output)}
        name = f"run-{next(self._numbers)}"
        task = self._tasks.start(
            name, *words[1:], *args, script=words[0], env=env, files=self.folder
        )
        task.wait()
        return task

    def succeed(self, *args, **options):
        return succeed({"master-0": self.run(*args, **options)})

    def assert_as_plain(self, *args, **env):
        plain = self.succeed(*args, is_plain=True, **env).folder
        ours, theirs = (
            json.loads((x / "found.json").read_text()) for x in (self.output / "files", plain)
        )
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, equal_nan=False)

    def assert_refused(self, cause, *args, **env):
        before = contents(self.output / "files"), contents(self.output / "fit")
        task = self.run(*args, **env)
        assert (task.wait(), cause in task.log) == (1, True), task.log
        assert ("--resume" in task.result.error, "--fresh" in task.result.error) == (
            not env.get("QND_RESUME"),
            True,
        )
        assert (contents(self.output / "files"), contents(self.output / "fit")) == before


@pytest.fixture
def project(tasks, tmp_path):
    return Project(tasks, tmp_path)


def test_only_an_unchanged_run_that_was_interrupted_resumes_unasked(project):
    body = """
        import helper
        y = y * helper.SCALE + np.load("shift.npy")
        y[-1] += float(os.environ.get("LAST_LABEL", 0))
        lines = tf.data.TextLineDataset("weights.txt").map(tf.strings.to_number)
        rows = tf.data.Dataset.zip(*map(tf.data.Dataset.from_tensor_slices, (x, y)), lines)
        model.fit(rows.batch(4), epochs=2, callbacks=[stop])
        write()
        """
    project.write(body)
    np.save(project.folder / "shift.npy", 0.0)
    (project.folder / "helper.py").write_text("SCALE = 1")
    (project.folder / "weights.txt").write_text("1\n" * 16)
    assert project.run(STOP="3").wait() == 143
    kept = contents(project.folder)

    for change, cause in [
        (
            lambda: project.write(body.replace("batch(4)", "batch(2 + 2)")),
            "script or its arguments",
        ),
        (lambda: (project.folder / "helper.py").write_text("SCALE = 2"), "helper.py changed"),
        (lambda: np.save(project.folder / "shift.npy", 1.0), "shift.npy changed"),
        (lambda: (project.folder / "weights.txt").write_text("1\n" * 15 + "2\n"), "the data of"),
    ]:
        change()
        project.assert_refused(cause)
        for name, content in kept.items():
            (project.folder / name).write_bytes(content)
    project.assert_refused("script or its arguments", "--flag")
    project.assert_refused("the data of", LAST_LABEL="1")

    (project.folder / "notes.txt").write_text("The script does not read this.")
    assert project.succeed().result.resumed_from == 3
    project.assert_as_plain()
    project.assert_refused("it had finished")
    project.assert_refused("(its data)", LAST_LABEL="1", **RESUME)


def test_a_restart_of_the_same_job_resumes_whatever_has_changed(project):
    project.write("""
        model.fit(x + float(os.environ.get("ROUNDING", 0)), y, 4, callbacks=[stop])
        """)
    assert project.run(STOP="2", QND_ATTEMPT_ID="job-1").wait() == 143

    for attempt, step in [(2, 2), (3, 4)]:
        again = project.succeed("--edited", ROUNDING="1e-6", QND_ATTEMPT_ID=f"job-{attempt}")
        assert (again.result.resumed_from, "warning" in again.log) == (step, False)
    project.assert_refused("it had finished", "--edited", QND_ATTEMPT_ID="other-1")


def test_more_epochs_train_on_as_if_they_had_been_given_at_first(project):
    project.write("""
        model.compile(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5), "mse")
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.8),
            keras.callbacks.EarlyStopping("loss", 0, 9, mode="max", restore_best_weights=True),
            keras.callbacks.CSVLogger("log.csv"),
        ]
        first = model.fit(x, y, 4, epochs=int(sys.argv[1]), callbacks=callbacks)
        model.optimizer.learning_rate = float(first.history["loss"][-1]) / 9
        second = model.fit(x, y, 4, verbose=0)
        logged = np.loadtxt("log.csv", delimiter=",", skiprows=1, usecols=[0, 2])
        write(first.history["loss"], second.history["loss"], logged)
        """)
    project.succeed("2")

    more = project.succeed("4", **RESUME)

    project.assert_as_plain("4")
    assert ("Epoch 2/4" in more.log, "Epoch 3/4" in more.log) == (False, True)
    assert "fit number 2 starts again" in more.log
    assert [x.name for x in project.output.glob("fit/call-2/*.index")] == ["model.ckpt-20.index"]
    project.assert_refused("(its epochs)", "3", **RESUME)


def test_a_script_that_resumes_itself_goes_on(project, tmp_path):
    project.write("""
        os.makedirs(folder := os.environ["CHECKPOINTS"], exist_ok=True)
        if done := len(os.listdir(folder)):
            model = keras.models.load_model(f"{folder}/{done}.keras")
        callbacks = [stop, keras.callbacks.ModelCheckpoint(folder + "/{epoch}.keras")]
        callbacks += [keras.callbacks.CSVLogger("log.csv", append=True)]
        model.fit(x, y, 4, epochs=4, initial_epoch=done, shuffle=False, callbacks=callbacks)
        write(np.loadtxt("log.csv", delimiter=",", skiprows=1, usecols=[0, 1]))
        """)
    own = {"CHECKPOINTS": str(tmp_path / "checkpoints")}
    for step in ("6", "10"):
        stopped = project.run(STOP=step, **own)
        assert stopped.wait() == 143, stopped.log

    last = project.succeed(**own)

    assert ("the script's own initial_epoch" in last.log, last.result.step) == (True, 16)
    project.assert_as_plain(CHECKPOINTS=str(tmp_path / "plain"))


@pytest.mark.parametrize(
    "first",
    [
        "try: model.fit(x, y, 4, epochs=3, callbacks=[stop])\nexcept: pass",
        # The script's own handler takes the stop, as between two calls.
        "signal.signal(signal.SIGTERM, lambda *_: stops.append(1)); stops = []\n"
        "if 'STOP' in os.environ: os.kill(os.getppid(), signal.SIGTERM)\n"
        "while 'STOP' in os.environ and not stops: pass\n"
        "if not stops: model.fit(x, y, 4, epochs=3)\nopen('early', 'w').close()",
    ],
    ids=["except", "handler"],
)
def test_nothing_is_kept_of_a_script_that_swallows_a_stop(project, first):
    project.write(f"{first}\nmodel.fit(x, y, 4, epochs=4)\nwrite()")

    assert project.run(STOP="2").wait() == 143

    assert contents(project.output / "files") == {}
    assert not list(project.output.glob("fit/call-2/*"))
    assert project.succeed().result.step == 28
    project.assert_as_plain()


def test_nothing_is_kept_of_a_script_that_swallows_a_lost_peer(tasks, tmp_path):
    (script := tmp_path / "train.py").write_text(
        PRELUDE
        + textwrap.dedent("""
        def die(batch, logs):
            if os.environ["QND_IS_LEADER"] == "0" and batch == 1:
                os.kill(os.getpid(), signal.SIGKILL)
        try:
            model.fit(x, y, 4, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=die)])
        except:
            pass
        write()
        """)
    )

    job = start_fit(tasks, script, output=tmp_path / "output", workers=1)

    assert [task.wait() for task in job.values()] == [75, -9]
    assert contents(tmp_path / "output/files") == {}


def test_a_finished_output_of_the_first_format_is_not_run_again_unasked(tasks, tmp_path):
    output = shutil.copytree(STORED / "fit-format-1", tmp_path / "output")
    shutil.rmtree(output / "fit/call-2")

    master = start_fit(tasks, STORED / "fit_script.py", output=output)["master-0"]

    assert (master.wait(), "it had finished" in master.result.error) == (1, True)


def test_a_folder_that_is_named_by_the_time_is_found_again(project, tmp_path):
    project.write("""
        stamp, outside = os.environ["NOW"], os.environ["OUTSIDE"]
        os.makedirs(folder := f"runs/{stamp}")
        open(f"{folder}/settings", "w").close()
        paths = [f"{folder}/best.keras", f"best-{stamp}.keras", f"{outside}/{stamp}/best.keras"]
        worst = dict(monitor="loss", mode="max", save_best_only=True)
        callbacks = [keras.callbacks.ModelCheckpoint(each, **worst) for each in paths]
        model.fit(x, y, 4, epochs=3, callbacks=[stop, *callbacks])
        write(*(keras.models.load_model(each).get_weights()[0] for each in paths))
        """)
    outside = {"OUTSIDE": str(tmp_path / "outside")}
    assert project.run(STOP="6", NOW="20260101-115959", **outside).wait() == 143

    project.succeed(NOW="20260101-120003", **outside)

    project.assert_as_plain(NOW="20260101-130000", **outside)
    assert set(contents(project.output / "files")) == {
        *("runs/20260101-120003/best.keras", "runs/20260101-120003/settings"),
        *("best-20260101-120003.keras", "found.json"),
    }
    assert [each.name for each in (project.output / "files/runs").iterdir()] == ["20260101-120003"]


def test_a_run_that_fails_leaves_the_files_as_they_were(project):
    project.write("""
        open("report.txt", "w").write("begun")
        assert "FAIL" not in os.environ
        model.fit(x, y, 4, callbacks=[keras.callbacks.ModelCheckpoint("best.keras")])
        open("report.txt", "w").write("whole")
        """)
    project.succeed()
    good = contents(project.output / "files")

    failed = project.run(FAIL="1", **RESUME)
    (blob,) = (project.output / "fit/blobs").iterdir()
    blob.write_bytes(b"damaged")
    damaged = project.run(**RESUME)

    assert (failed.wait(), damaged.wait()) == (1, 1)
    assert contents(project.output / "files") == good
    assert contents(project.output / "failed") == {"report.txt": b"begun"}
    assert "saved copy of best.keras is missing or damaged" in damaged.result.error
    blob.write_bytes(good["best.keras"])
    project.succeed(**RESUME)


def test_the_output_holds_only_the_copies_that_its_saves_name(project):
    project.write("""
        from qnd.training.save_schedule import SaveSchedule
        SaveSchedule.is_due = lambda *_: True
        def count(epoch, logs):
            folder = os.environ["QND_OUTPUT_DIR"] + "/fit/blobs"
            print("copies", len(os.listdir(folder)) if epoch > 1 else 0)
        callbacks = [keras.callbacks.ModelCheckpoint("last.keras")]
        callbacks += [keras.callbacks.LambdaCallback(on_epoch_end=count)]
        model.fit(x, y, 16, epochs=8, callbacks=callbacks, verbose=0)
        """)

    lines = project.succeed().log.splitlines()

    assert [int(x.split()[1]) for x in lines if x.startswith("copies")] == [0, 0, *[2] * 6]
    assert len(contents(project.output / "fit/blobs")) == 1
