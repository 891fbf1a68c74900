"""Real tasks whose data and output are in a store, beside the same on a disk."""

import json
import os
import runpy
import signal
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from cluster import wait_until
from command import Running, qnd
from fitting import contents, start_fit, succeed
from other_clouds import put_mark
from qnd_api import stores
from store import SECRET_KEY, Proxy, every_cloud, keys_only_for
from training import (
    EXAMPLE,
    ROOT,
    SAMPLE,
    SAMPLE_FLAGS,
    evaluation_lines,
    progress_lines,
    run_in_process,
    scalars,
    tf_config,
    weights,
)

pytestmark = pytest.mark.thorough

KERAS = ROOT / "examples/fashion_keras.py"
INTERRUPTED = ROOT / "tests/trainer/programs/interrupted.py"
WITNESS = Path(__file__).parent / "witness.py"


@pytest.fixture
def flags(store):
    store.push(SAMPLE, "data")
    files = [f"--{kind}_file={store.url}/data/{kind}-*" for kind in ("train", "eval")]
    return [*files, f"--output_dir={store.url}/run"]


def pulled(store, folder, *options):
    done = qnd("pull", *options, f"{store.url}/run", folder)
    assert (done.returncode, done.stderr) == (0, "")
    return folder


def layout(folder):
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return sorted(n.rpartition("/")[2] for n in names if "tfevents" not in n and ".qnd-" not in n)


@every_cloud
def test_a_job_that_resumes_there_ends_as_on_a_disk(tasks, store, flags, tmp_path):
    same = "--seed=1", "--save_checkpoints_steps=10", "--keep_checkpoint_max=1", "--export"
    for steps in (20, 50):
        more = *same, f"--train_steps={steps}"
        stored = tasks.start(f"store-{steps}", *flags, *more, env=store.variables)
        local = tasks.start(f"disk-{steps}", *SAMPLE_FLAGS, f"--output_dir={tmp_path}/disk", *more)
        assert (stored.wait(), local.wait()) == (0, 0), stored.log

    copy = pulled(store, tmp_path / "copy")
    np.testing.assert_equal(weights(copy), weights(tmp_path / "disk"))
    assert layout(copy) == layout(tmp_path / "disk")
    assert scalars(copy, "loss") == scalars(tmp_path / "disk", "loss")
    assert scalars(copy / "eval", "accuracy")[50] == pytest.approx(local.result.metrics["accuracy"])
    assert (stored.result.resumed_from, stored.result.metrics) == (20, local.result.metrics)
    assert len(store.keys("run/.qnd-pieces")) == 2
    assert "warning" not in stored.log


@pytest.mark.parametrize("kind", ["keras", "graph"])
def test_so_does_one_whose_tables_are_split_over_ps(tasks, store, tmp_path, kind):
    def train(output, steps, ps):
        args = f"--kind={kind}", "--optimizer=adagrad", "--seed=1", f"--train_steps={steps}"
        shape = {"ps": ps, "workers": int(bool(ps) and kind == "keras"), "name": f"{ps}-"}
        own = {"script": ROOT / "tests/trainer/programs/tables.py", "env": store.variables}
        return succeed(tasks.start_job(*args, f"--output_dir={output}", **shape, **own))

    train(tmp_path / "disk", 6, ps=0)
    train(f"{store.url}/run", 3, ps=2)
    master = train(f"{store.url}/run", 6, ps=1)

    assert (master.result.resumed_from, "are split over 1 ps" in master.log) == (3, True)
    found, expected = weights(pulled(store, tmp_path / "copy")), weights(tmp_path / "disk")
    for name in (name for name in expected if not name.startswith("qnd/")):
        np.testing.assert_allclose(found[name], expected[name], atol=1e-6, err_msg=name)


def test_training_goes_on_during_an_upload_and_sigterm_waits_for_it(tasks, store, proxy, flags):
    has_begun, may_go = threading.Event(), threading.Event()

    def hold(verb, path):
        if verb == "PUT" and ".qnd-pieces" in path:
            has_begun.set()
            may_go.wait()

    proxy.fault = hold
    task = tasks.start("task", *flags, "--save_checkpoints_secs=1", env=proxy.variables)
    try:
        assert has_begun.wait(150), task.log
        before = len(progress_lines(task.log))
        wait_until(lambda: len(progress_lines(task.log)) > before + 1, "more steps")
        task.process.send_signal(signal.SIGTERM)
        assert not any(line.checkpoint for line in progress_lines(task.log))
    finally:
        may_go.set()

    assert task.wait() == 143, task.log
    *_, first, last = sorted({line.checkpoint or 0 for line in progress_lines(task.log)})
    assert 0 < first < last == task.result.step == task.result.checkpoint
    assert f"model.ckpt-{last}.index" in json.loads(store.get("run/.qnd-commits.json"))["files"]


def test_a_wrong_key_ends_the_task_with_its_name_alone(tasks, store, flags):
    wrong = f"{SECRET_KEY}-wrong"
    task = tasks.start("task", *flags, env=store.variables | {"AWS_SECRET_ACCESS_KEY": wrong})

    assert task.wait() == 1
    assert task.log == f"qnd: error: {task.result.error}\n"
    assert ("check AWS_SECRET_ACCESS_KEY" in task.log, SECRET_KEY in task.log) == (True, False)


def test_a_minute_without_the_store_loses_nothing(tasks, store, proxy, flags, tmp_path):
    same = "--seed=1", "--train_steps=300", "--save_checkpoints_steps=100"
    local = tasks.start("disk", *SAMPLE_FLAGS, f"--output_dir={tmp_path}/disk", *same)
    began = []

    def away(verb, path):
        if ".qnd-pieces/" in path and verb == "PUT":
            began.append(time.monotonic())
        return Proxy.DROP if began and time.monotonic() - began[0] < 65 else None

    proxy.fault = away
    task = tasks.start("task", *flags, *same, env=proxy.variables)

    assert (task.wait(), local.wait()) == (0, 0), task.log
    assert task.log.count("warning") == 1
    np.testing.assert_equal(weights(pulled(store, tmp_path / "copy")), weights(tmp_path / "disk"))


@pytest.mark.parametrize(
    ("kind", "style", "ps"),
    [
        ("keras", "dataset", 1),
        ("keras", "queue", 0),
        ("graph", "dataset", 1),
        ("keras", "queue", 1),
    ],
)
def test_an_epoch_on_several_tasks_shows_each_row_once(tasks, store, tmp_path, kind, style, ps):
    for number in range(4):
        store.put(f"data/{number}", "".join(f"{10 * number + n:02}\n" for n in range(10)).encode())
    args = f"--train_file={store.url}/data/*", f"--output_dir={store.url}/run", "--num_epochs=1"
    own = f"--kind={kind}", f"--style={style}", f"--seen={tmp_path}/seen", "--batch_size=4"

    succeed(tasks.start_job(*args, *own, script=WITNESS, ps=ps, workers=2, env=store.variables))

    seen = (tmp_path / "seen").read_text().replace("[", " ").replace("]", " ").split()
    # By all-reduce, the step of each task prints the batch of all.
    assert sorted(map(int, seen)) == sorted(list(range(40)) * (1 if ps else 3))


def test_an_evaluator_stops_a_job_early_and_others_use_its_result(tasks, store, flags, tmp_path):
    stopping = "--early_stopping_patience=2", "--save_checkpoints_steps=40", "--learning_rate=0.2"
    env = store.variables | {"QND_HAS_EVALUATOR": "1"}
    cluster = {"chief": ["localhost:1"]}
    master, evaluator = (
        tasks.start(
            role, *flags, *stopping, "--keep_checkpoint_max=1", env=env | tf_config(cluster, role)
        )
        for role in ("chief", "evaluator")
    )
    assert (master.wait(), evaluator.wait()) == (0, 0), master.log + evaluator.log
    assert "stopping early" in master.log
    best = min(evaluation_lines(evaluator.log), key=lambda line: line.metrics["loss"])

    program = f"""
import sys; sys.path.insert(0, {str(ROOT / "examples")!r})
import qnd
from mnist_simple import model, read_file
evaluate, infer = qnd.def_evaluate(), qnd.def_infer()
evaluate(model, read_file)
print("predicted", len(list(infer(model, read_file))))
"""
    user = tasks.start(
        "user",
        program,
        *flags,
        f"--infer_file={store.url}/data/eval-*",
        script="-c",
        env=store.variables,
    )
    assert user.wait() == 0, user.log
    assert evaluation_lines(user.log) == [best]
    assert "predicted 500" in user.log
    assert f"model.ckpt-{best.step}.index" in layout(pulled(store, tmp_path / "copy"))


@pytest.mark.parametrize("source", ["run", "run/model.keras", "pushed", "pushed/model.ckpt-5"])
def test_a_keras_model_is_saved_there_and_another_starts_from_it(
    tasks, store, flags, tmp_path, source
):
    import keras

    def train(name, *more):
        task = tasks.start(
            name,
            *flags,
            "--batch_size=8",
            "--eval_steps=1",
            *more,
            script=KERAS,
            env=store.variables,
        )
        assert task.wait() == 0, task.log
        return task

    train("first", "--train_steps=5")
    copy = pulled(store, tmp_path / "copy")
    count = len(keras.models.load_model(copy / "model.keras").weights)
    assert qnd("push", copy, f"{store.url}/pushed").returncode == 0

    second = train(
        "second",
        "--train_steps=1",
        f"--output_dir={store.url}/next",
        f"--init_from={store.url}/{source}",
    )

    assert f"loaded {count} of {count} variables from {store.url}/{source}" in second.log


@every_cloud
def test_a_fit_script_that_is_stopped_gives_the_files_of_one_that_was_not(tasks, store, tmp_path):
    def start(name, output, **env):
        return start_fit(
            tasks,
            INTERRUPTED,
            "--input=arrays",
            output=output,
            name=name,
            env=store.variables | env,
        )

    straight = start("straight-", tmp_path / "disk")
    stopped = start("stopped-", f"{store.url}/run", STOP="batch:13", QND_SAVE_SECS="0")["master-0"]
    assert stopped.wait() == 143, stopped.log
    resumed = succeed(start("resumed-", f"{store.url}/run"))

    succeed(straight)
    assert resumed.result.step == 30
    assert f"resumed_from={stopped.result.step}" in resumed.log
    copy, expected = pulled(store, tmp_path / "copy"), tmp_path / "disk/files"
    assert layout(copy) == layout(expected)
    assert (copy / "results.json").read_text() == (expected / "results.json").read_text()


@every_cloud
def test_a_store_gets_every_name_and_the_files_behind_a_link(tasks, store, tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import os\nos.makedirs('runs/1')\nos.symlink('runs/1', 'latest')\n"
        "for name in ('runs/1/a', b'caf\\xe9', 'n' * 255, 'a\\nb', '50% [x]?#'): open(name, 'w')\n"
        "os._exit(0)"
    )

    succeed(start_fit(tasks, script, output=f"{store.url}/run", env=store.variables))

    names = {"runs/1/a", "latest/a", "caf%E9", "n" * 255, "a%0Ab", "50% [x]?#"}
    assert set(contents(pulled(store, tmp_path / "copy"))) == names


def test_leaders_that_are_killed_restart_in_place_with_the_files_they_had(
    store, proxy, flags, tmp_path
):
    more = "--save_checkpoints_steps=200", "--train_steps=3000", "--seed=1"
    victims = []

    def kill_in_a_save(verb, path):
        # In turn: at a piece, at the commit, and while an old checkpoint is pruned.
        moments = [("PUT", "pieces/"), ("PUT", "commits"), ("PUT", "/checkpoint")]
        kind, part = moments[len(victims) % 3]
        if victims_due and verb == kind and part in path:
            victims.append(victims_due.pop())
            victims[-1].kill()

    victims_due, proxy.fault = [], kill_in_a_save
    with Running(
        "run", EXAMPLE, "--", *flags, *more, cwd=tmp_path, env=os.environ | proxy.variables
    ) as job:
        for step in (400, 1200, 2000):
            job.expect(rf"checkpoint={step}\b")
            everyone = psutil.Process(job.process.pid).children(recursive=True)
            victims_due.append(max(everyone, key=lambda each: each.create_time()))
        assert job.finish() == 0

    assert (len(victims), job.output.count("restarting in place")) == (3, 3)
    assert sorted(proxy.fetched("/data/train-")) == sorted(p.name for p in SAMPLE.glob("train-*"))
    assert len(store.keys("run/.qnd-pieces")) == 2 * 5


def test_a_stored_output_resumes(store, tmp_path):
    models = runpy.run_path(str(ROOT / "tests/stored/models.py"))
    store.push(ROOT / "tests/stored/store-format-1", "run")
    functions = [models[name] for name in ("graph_model", "training_rows", "eval_rows")]

    def train(output):
        args = [f"--output_dir={output}", "--train_steps=50"]
        return run_in_process(args, *functions, prepare_filename_queues=False)

    copy = pulled(store, tmp_path / "copy")
    assert weights(copy)["global_step"] == 40
    assert train(f"{store.url}/run") == train(copy)


def push_as_tensorflow_wrote(store, port, sample):
    """Before qnd had a client for gs://: plain files, a mark for each folder, and no lease."""
    folder = ROOT / "tests/stored" / sample
    store.push(folder, "run")
    store.client.delete([f"{store.url}/run/.qnd-lock"])
    for path in (folder, *filter(Path.is_dir, folder.rglob("*"))):
        put_mark(port, stores.join(store.url, "run", str(path.relative_to(folder))))
    return folder


@pytest.mark.parametrize("scheme", ["gs"])
def test_an_output_that_tensorflow_wrote_resumes(store, store_port, tmp_path):
    models = runpy.run_path(str(ROOT / "tests/stored/models.py"))
    sample = push_as_tensorflow_wrote(store, store_port, "graph-stopped")
    put_mark(store_port, f"{store.url}/run/unfinished-model.ckpt-99_temp")
    functions = [models[name] for name in ("graph_model", "training_rows", "eval_rows")]

    def train(output):
        args = [f"--output_dir={output}", "--train_steps=60", "--keep_checkpoint_max=1", "--export"]
        return run_in_process(args, *functions, prepare_filename_queues=False)

    copy = pulled(store, tmp_path / "copy")
    np.testing.assert_equal(weights(copy), weights(sample))
    assert train(f"{store.url}/run") == train(copy)
    assert layout(pulled(store, tmp_path / "after")) == layout(copy)
    assert not any("unfinished" in name for name in store.client.children(f"{store.url}/run")[1])


def test_keys_for_one_folder_are_enough_to_train_and_to_start_from_it(store, monkeypatch, capsys):
    models = runpy.run_path(str(ROOT / "tests/stored/models.py"))
    functions = [models[name] for name in ("graph_model", "training_rows", "eval_rows")]
    for name, value in keys_only_for(store.url, store.variables).items():
        monkeypatch.setenv(name, value)

    for args in (
        [f"--output_dir={store.url}", "--export"],
        [f"--output_dir={store.url}/next", f"--init_from={store.url}"],
    ):
        run_in_process([*args, "--train_steps=5"], *functions, prepare_filename_queues=False)

    assert f"variables from {store.url}/model.ckpt-5" in "".join(capsys.readouterr())
