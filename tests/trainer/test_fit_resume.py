"""A script that is stopped anywhere and run again ends as one that never was."""

import itertools
import json
import re
import runpy
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from fitting import start_fit, succeed
from qnd.fit.resume import read_ahead
from qnd.fit.resume.fingerprint import portable
from qnd.fit.trackers import leader_only
from training import Tasks, evaluation_lines, progress_lines, scalars

SCRIPT = Path(__file__).parent / "programs/interrupted.py"
RESTARTS = SCRIPT.with_name("restarts.py")
PROGRAM = runpy.run_path(str(RESTARTS))


def results(output):
    return json.loads((output / "files/results.json").read_text())


def numbers(value):
    """Its numbers, those in its texts too, and all that stands between them."""
    parts = re.split(r"(-?\d[\d.e-]*)", json.dumps(value))
    return [float(part) if at % 2 else part for at, part in enumerate(parts)]


@pytest.mark.parametrize(
    ("data", "workers", "stops"),
    [
        # The first fit has 4 epochs of 5 steps, and the second 2.
        ("endless", 0, [{"STOP": "validation:2"}, {"STOP": "epoch:1"}, {"STOP": "epoch:1"}]),
        ("dataset", 1, [{"STOP": "batch:7", "VICTIM_LEADS": "0"}, {"STOP": "batch:16"}]),
        ("py", 0, [{"STOP": "batch:10"}, {"STOP": "batch:17"}]),
        ("arrays", 0, [{"STOP": "batch:13", "SIGNAL": "SIGKILL", "QND_SAVE_SECS": "0"}]),
    ],
)
@pytest.mark.thorough(after=1)
def test_the_result_is_that_of_a_run_with_no_fault(tasks, tmp_path, data, workers, stops):
    def start(name, output, env=None, more=0):
        options = {"output": tmp_path / output, "workers": workers + more, "env": env, "name": name}
        return start_fit(tasks, SCRIPT, f"--input={data}", **options)

    straight = start("straight-", "straight")
    for number, env in enumerate(stops):
        job = start(f"stopped-{number}-", "output", env)
        codes = sorted(task.wait() for task in job.values())
        assert codes == ([-9] if "SIGNAL" in env else [75] * workers + [143]), job["master-0"].log
        assert "Traceback" not in job["master-0"].log

    # That input's model drops nothing, so the number of tasks may change.
    master = succeed(start("last-", "output", more=data == "arrays"))

    succeed(straight)
    found, expected = (numbers(results(tmp_path / each)) for each in ("output", "straight"))
    assert found == (pytest.approx(expected, abs=1e-5) if data == "arrays" else expected)
    assert "qnd: warning" not in master.log
    assert progress_lines(master.log)[-1].resumed_from
    assert (master.result.step, master.result.metrics) == (
        30,
        pytest.approx(straight["master-0"].result.metrics, abs=1e-5),
    )
    assert master.result.metrics.keys() == {"loss", "mae", "test_loss", "test_mae"}
    assert master.result.metrics_source == straight["master-0"].result.metrics_source
    assert list(scalars(tmp_path / "output/eval", "mae")) == [5, 10, 15, 20]
    assert max(scalars(tmp_path / "output", "loss")) == 30


@pytest.mark.thorough
def test_finished_calls_return_at_once_unless_the_script_has_changed(tasks, tmp_path):
    def start(name, *args):
        options = {"output": tmp_path / "output", "name": name, "env": {"QND_RESUME": "1"}}
        return start_fit(tasks, SCRIPT, *args, **options)

    first = succeed(start("first-"))
    before = results(tmp_path / "output")

    again = succeed(start("again-"))

    assert results(tmp_path / "output") == before
    assert (again.log.count("had finished before"), "Epoch" in again.log) == (2, False)
    assert evaluation_lines(again.log) == evaluation_lines(first.log)[-1:]
    assert "qnd: warning" not in again.log
    reworded = succeed(start("reworded-", "--units=4"))
    assert "a change in the script's text or arguments" in reworded.log
    for flag, what in [("--rate=0.1", "optimizer"), ("--units=5", "model"), ("--input=py", "data")]:
        master = start(what, flag)["master-0"]
        assert master.wait() == 1, master.log
        assert f"has changed since its fit number 1 was saved in {tmp_path}" in master.result.error
        assert f"(its {what})" in master.result.error


def test_a_model_under_the_scripts_own_strategy_resumes(tasks, tmp_path):
    script, output = SCRIPT.with_name("own_strategy.py"), tmp_path / "output"
    plain = tasks.start("plain", script=script)
    stopped = start_fit(tasks, script, output=output, workers=0, name="first-", env={"STOP": "1"})
    assert stopped["master-0"].wait() == 143, stopped["master-0"].log

    master = succeed(start_fit(tasks, script, output=output, workers=0, name="again-"))

    assert (plain.wait(), master.result.resumed_from) == (0, 10)
    expected = json.loads((tmp_path / "plain/results.json").read_text())
    assert results(output) == pytest.approx(expected, abs=1e-6)


@pytest.fixture(scope="module")
def run_kinds(request, tmp_path_factory):
    """Runs in one job all kinds that pytest has selected. Gives the log of each, and its files."""
    items = (item for item in request.session.items if "run_kinds" in item.fixturenames)
    kinds = list(dict.fromkeys(item.callspec.params["kind"] for item in items))

    def run(output=None, workers=0, **env):
        folder = tmp_path_factory.mktemp("kinds")
        env["ELSEWHERE"] = str((output or folder) / "elsewhere")
        with Tasks(folder) as tasks:
            if output:
                job = start_fit(tasks, RESTARTS, *kinds, output=output, workers=workers, env=env)
            else:
                job = {"master-0": tasks.start("plain", *kinds, script=RESTARTS, env=env)}
            for kind in kinds:  # Together they may take longer than a test waits for one thing.
                job["master-0"].wait_for(f"trying {kind}\n")
            _, *parts = re.split(r"^trying (\w+)\n", succeed(job).log, flags=re.MULTILINE)
        files = output / "files" if output else folder / "plain"
        return dict(zip(parts[::2], parts[1::2], strict=True)), files

    return run


@pytest.fixture(scope="module")
def plain(run_kinds):
    return run_kinds()


@pytest.fixture(
    scope="module",
    params=[(0, 1), pytest.param((1, 0), marks=pytest.mark.thorough)],
    ids=["onto-two-tasks", "onto-one-task"],
)
def restarted(request, run_kinds, tmp_path_factory):
    output, (before, after) = tmp_path_factory.mktemp("output"), request.param
    stopped, _ = run_kinds(output, before, STOP="1")
    return stopped, *run_kinds(output, after, QND_RESUME="1")


@pytest.mark.parametrize("kind", PROGRAM["KINDS"])
@pytest.mark.timeout(1500)  # The first to run takes as long as all.
def test_a_restart_on_other_tasks_ends_as_plain_python_does(plain, restarted, kind):
    (straight, expected), (stopped, resumed, found) = plain, restarted

    ours, theirs = (json.loads((each / f"{kind}.json").read_text()) for each in (found, expected))
    np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=2e-5, equal_nan=False)
    assert "qnd: warning" not in stopped[kind] + resumed[kind]
    whole, before, after = (each[kind].count("stepped\n") for each in (straight, stopped, resumed))
    assert before < whole or kind == "retry_with_a_backup_elsewhere"
    assert ("input again" in resumed[kind]) == (kind in PROGRAM["READ_AGAIN"])
    if cause := PROGRAM["STARTS_AGAIN"].get(kind):
        assert (f"start again, since {cause}" in stopped[kind], after) == (True, whole)
    else:
        assert before + after == whole


@pytest.mark.parametrize("end", [lambda x: x, lambda x: x.prefetch(tf.data.AUTOTUNE)])
def test_a_replay_that_takes_batches_at_once_reads_only_one_ahead(end):
    made = tf.Variable(0)
    dataset = end(tf.data.Dataset.range(9).repeat().map(lambda _: made.assign_add(1)))

    iterator = iter(read_ahead.with_fixed_buffers(dataset))
    for _ in range(5):
        assert len(list(itertools.islice(iterator, 100))) == 100
        read_ahead.wait()

    assert made.numpy() == 501


def test_each_of_keras_callbacks_is_resumed_in_a_test_or_only_reports():
    public = {each for each in vars(keras.callbacks).values() if isinstance(each, type)}
    resumed = set(map(type, PROGRAM["built_in_callbacks"]()))
    reporting = {each for each in public if leader_only.only_reports(object.__new__(each))}
    # A list is taken apart. Orbax is not installed here, and docs/concepts/fit.md says so.
    others = {each for each in public if each.__name__ in ("CallbackList", "OrbaxCheckpoint")}

    assert public == resumed | reporting | others


@pytest.mark.parametrize(
    ("source", "is_same"),
    [
        ("\n\nlambda x, y=1: x / 2", True),
        ("lambda x, y=1: x / 3", False),
        ("lambda x, y=1: x * 2", False),
        ("lambda x, y=2: x / 2", False),
    ],
)
def test_a_lambda_is_known_by_what_it_does_and_not_by_where_it_is(source, is_same):
    def settings(source, root):
        function = eval(compile(source, f"{root}/train.py", "eval"))
        return portable(keras.layers.Lambda(function).get_config()["function"], root)

    assert (settings(source, "/one") == settings("lambda x, y=1: x / 2", "/other")) == is_same
