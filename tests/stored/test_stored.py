"""What earlier releases stored must open in this one. Add to these files; never rewrite them."""

import json
import runpy
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest
import tensorflow as tf

import qnd
from fitting import start_fit, succeed
from qnd_api.job import TFQndJob
from qnd_api.metrics import HISTORY_FILE
from qnd_api.planner import plan
from qnd_api.tasks import TaskState
from training import Tasks, command_line, run_in_process, steps_taken

HERE = Path(__file__).parent


@pytest.mark.parametrize("path", sorted(HERE.glob("job-*.json")), ids=lambda path: path.name)
def test_a_stored_job_that_is_running_is_left_alone(path):
    stored = json.loads(path.read_text())
    job = TFQndJob.model_validate(stored)
    running = {"attempt": job.status.attempt, "started": True, "node": "node-0"}
    tasks = [
        TaskState(id=t, uid=t.name, leads=t == job.spec.leader, **running) for t in job.spec.tasks
    ]

    result = plan(job, tasks, datetime.now(UTC))

    assert (result.start, result.stop, result.status) == ((), (), job.status)
    assert result.status.to_json().keys() >= stored["status"].keys()


def test_a_stored_keras_checkpoint_evaluates_resumes_and_exports(tmp_path):
    folder = shutil.copytree(HERE / "keras-0.1", tmp_path / "model")
    with command_line():
        program = runpy.run_path(str(HERE.parent / "trainer/programs/line.py"))
        estimator = qnd.Estimator(qnd.from_keras(program["build"]), folder)

        def input_fn():
            return program["batches"](8)

        assert estimator.evaluate(input_fn)["mae"] == pytest.approx(0.713858, abs=1e-5)
        assert Path(estimator.export_saved_model(tmp_path).decode(), "saved_model.pb").exists()
        estimator.train(input_fn, steps=1)

    assert estimator.get_variable_value("optimizer/sgd/iteration") == 41


models = runpy.run_path(str(HERE / "models.py"))


def train(folder, model, *args):
    functions = (model, models["training_rows"], models["eval_rows"])
    args = [f"--output_dir={folder}", "--export", *args]
    return run_in_process(args, *functions, prepare_filename_queues=False)


def answers(export):
    model = tf.saved_model.load(str(export))
    serve = model.signatures["serving_default"]
    (name,) = serve.structured_input_signature[1]
    return name, serve(**{name: tf.constant(models["X"])})["output"].numpy().ravel().tolist()


def test_a_stored_job_that_stopped_early_is_still_stopped_and_can_go_on(tmp_path, capsys):
    folder = shutil.copytree(HERE / "graph-0.1", tmp_path / "model")
    for args, step, loss in [((), 40, 3.4145), (("--checkpoint=best",), 20, 0.0121121)]:
        with command_line(f"--output_dir={folder}", *args):
            evaluate = qnd.def_evaluate(prepare_filename_queues=False)
            results = evaluate(models["graph_model"], models["eval_rows"])
        assert results == pytest.approx({"global_step": step, "loss": loss}, rel=1e-4)
    assert "--checkpoint best picks the best" in capsys.readouterr().err
    stopping = ["--save_checkpoints_steps=10", "--early_stopping_patience=2"]

    for args, taken in [((), 0), (("--early_stopping_patience_from=40",), 20)]:
        assert train(folder, models["graph_model"], *stopping, *args)["global_step"] == 20
        assert steps_taken(capsys.readouterr().out) == taken

    stored, *_, newest = sorted(folder.glob("export/*"), key=lambda path: int(path.name))
    assert answers(newest) == answers(stored)
    assert tf.train.load_variable(str(folder), "beta1_power") == pytest.approx(0.9**61, rel=1e-4)


def test_a_stored_keras_export_answers_as_a_new_one_does(tmp_path):
    folder = shutil.copytree(HERE / "keras-export-0.1", tmp_path / "model")

    results = train(folder, qnd.from_keras(models["build"]), "--train_steps=20")

    assert results["loss"] == pytest.approx(2.43731, rel=1e-4)
    stored, new = sorted(folder.glob("export/*"), key=lambda path: int(path.name))
    assert answers(new) == answers(stored)


def test_a_stored_run_of_early_stopping_names_the_result(tmp_path, capsys):
    folder = shutil.copytree(HERE / "graph-stopped", tmp_path / "model")

    with command_line(f"--output_dir={folder}"):
        evaluate = qnd.def_evaluate(prepare_filename_queues=False)
        results = evaluate(models["graph_model"], models["eval_rows"])

    assert results == pytest.approx({"global_step": 20, "loss": 0.0121121}, rel=1e-4)
    assert "model.ckpt-20, the job's result" in capsys.readouterr().err


def test_a_stored_vocabulary_owners_ragged_input_and_place_come_back(tmp_path, capsys):
    folder = shutil.copytree(HERE / "keras-learnt", tmp_path / "model")
    words = runpy.run_path(str(HERE / "words.py"))
    changed = qnd.from_keras(lambda: words["build"]((9, 9, 9, 8, 8, 7), ("right", "left")))

    with command_line():
        export = qnd.Estimator(changed, folder).export_saved_model(tmp_path).decode()
    loaded = tf.saved_model.load(export)
    predicted = loaded.serve(words["IDS"])["output"]
    assert float(tf.reduce_mean((predicted - 1) ** 2)) == pytest.approx(2.5202, rel=1e-4)

    args = [f"--output_dir={folder}", "--num_epochs=1"]
    run_in_process(args, changed, words["rows"], words["rows"], **words["OPTIONS"])
    assert steps_taken(capsys.readouterr().out) == 5 - 3


def test_a_stored_loop_goes_on_after_its_last_step(tmp_path):
    output = shutil.copytree(HERE / "loop-format-2", tmp_path / "output")

    with Tasks(tmp_path) as tasks:
        master = succeed(start_fit(tasks, HERE / "loop_script.py", output=output))

    assert master.log.count("computed\n") == 2
    assert json.loads((output / "files/found.json").read_text()) == [1.5, 3, 7.5, 22.5, 78.75]


@pytest.fixture
def resume_as_plain_python(tmp_path, monkeypatch):
    """For a sample that was stopped at step 5. Gives the leader and the output."""

    def resume(sample, script, warnings=0):
        output = shutil.copytree(HERE / sample, tmp_path / "output")

        with Tasks(tmp_path) as tasks:
            job = start_fit(tasks, HERE / script, output=output)
            monkeypatch.chdir(tmp_path)
            expected = runpy.run_path(str(HERE / script))["found"]
            master = succeed(job)

        assert (master.result.resumed_from, master.log.count("qnd: warning")) == (5, warnings)
        found = json.loads((output / "files/found.json").read_text())
        assert found == pytest.approx(expected, 1e-5)
        return master, output

    return resume


@pytest.mark.parametrize("sample", ["fit-format-1", "fit-format-2", "fit-format-3"])
def test_a_stored_fit_goes_on_to_plain_pythons_result(resume_as_plain_python, sample):
    """The others were made in the same way as the first, by a later qnd."""
    master, output = resume_as_plain_python(sample, "fit_script.py")

    assert "fit number 1 had finished before" in master.log
    assert str(master.result.metrics_source) == "fit 2, epoch 3, validation data"
    if (history := HERE / sample / HISTORY_FILE).exists():
        before, now = (json.loads(x.read_text())["rows"] for x in (history, output / HISTORY_FILE))
        assert (now[:2], len(now)) == (before, 4)


@pytest.mark.parametrize("sample", ["objects-format-4", "objects-format-5"])
def test_what_a_callback_had_changed_comes_back_from_a_stored_fit(resume_as_plain_python, sample):
    """The second holds a dict by its entries."""
    resume_as_plain_python(sample, "objects_script.py")


@pytest.mark.parametrize("sample", ["keras-3.10-in-origin", "keras-3.10-in-save"])
def test_a_stored_fit_outlives_an_upgrade_of_keras(resume_as_plain_python, sample):
    """The name says where the sample tells of its version."""
    master, _ = resume_as_plain_python(sample, "upgrade_script.py", warnings=1)

    assert "going on from saves of Keras 3.10.0 on Python 3.11" in master.log


@pytest.mark.parametrize(
    ("old", "new", "part"),
    [("Dense(2", "Dense(3", "model"), ("linspace(-1", "linspace(-2", "data")],
)
@pytest.mark.thorough(after=1)
def test_an_upgrade_of_keras_hides_no_change_that_can_still_be_seen(tmp_path, old, new, part):
    output = shutil.copytree(HERE / "keras-3.10-in-save", tmp_path / "output")
    script = tmp_path / "upgrade_script.py"
    script.write_text((HERE / script.name).read_text().replace(old, new))

    with Tasks(tmp_path) as tasks:
        master = start_fit(tasks, script, output=output, env={"QND_RESUME": "1"})["master-0"]

        assert master.wait() != 0
    assert f"(its {part}): undo that" in master.log


def test_stored_predictions_are_finished_and_their_origin_is_kept(tmp_path):
    folder = shutil.copytree(HERE / "batch-format-1", tmp_path / "batch")
    out = folder / "predictions"
    first, origin = (out / "first.csv.jsonl").read_text(), (out / "origin.json").read_text()
    args = f"--infer_file={folder}/rows/*", f"--model_dir={folder}/model", "--prediction_key=name"

    with Tasks(tmp_path) as tasks:
        script = HERE.parent / "trainer/programs/batch.py"
        task = tasks.start("task", "--verb=infer", f"--predictions_dir={out}", *args, script=script)
        assert task.wait() == 0, task.log

    assert "1 of 2 files were done before" in task.log
    assert (out / "first.csv.jsonl").read_text() == first
    # The stored rows give the line: logits of -1.2027 at 1.5, and of 1.6150 at -2.
    second = json.loads((out / "second.csv.jsonl").read_text())
    assert second == {"key": "c", "prediction": [pytest.approx(0.45106, abs=1e-4)]}
    before, _ = json.loads((out / "origin.json").read_text())["runs"]
    assert [before] == json.loads(origin)["runs"]


def test_stored_pieces_of_tables_go_on_to_plain_keras_result(tmp_path):
    folder = shutil.copytree(HERE / "keras-pieces", tmp_path / "model")
    program = runpy.run_path(str(HERE.parent / "trainer/programs/tables.py"))
    plain = program["build"]("adagrad")
    plain.fit(program["IDS"], program["LABELS"], epochs=4, shuffle=False, verbose=0)

    with command_line():
        estimator = qnd.Estimator(qnd.from_keras(lambda: program["build"]("adagrad")), folder)
        estimator.train(lambda: program["batches"]().repeat(), steps=1)

    expected = plain.get_layer("table").embeddings.numpy()
    assert estimator.get_variable_value("table/embeddings") == pytest.approx(expected, abs=1e-6)
