"""Every verb on jobs that run as processes, with a script that only speaks the trainer's lines."""

import json
import os
import shutil
import signal
import urllib.request
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from click.testing import CliRunner

import qnd_client
import tutorial
from cluster import ROOT, wait_until
from command import Running, qnd
from qnd_api.kube.protocol import ApiError
from qnd_api.status import Trial
from qnd_cli.main import qnd as command
from qnd_client.jobs import selection
from qnd_client.local import records

SCRIPT = """
rate=${1#--rate=}
echo "$rate" >>starts
echo "begun $rate as $$"
until [ -e "go-$rate" ] || [ -e go ]; do sleep 0.05; done
echo "$rate" >"$QND_OUTPUT_DIR/model"
echo "qnd: evaluated step=3 loss=$rate"
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (project := tmp_path / "project").mkdir()
    (project / "train.sh").write_text(SCRIPT)
    (project / ".qndignore").write_text("starts\ngo*\n")
    monkeypatch.chdir(project)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    # The command's handlers must not stay in this process.
    handlers = {n: signal.getsignal(n) for n in (signal.SIGTERM, signal.SIGHUP)}
    yield project
    for number, handler in handlers.items():
        signal.signal(number, handler)
    for record in records.everywhere():
        if record.is_driven:
            record.ask_to_stop()


def say(*words, code=0):
    result = CliRunner().invoke(command, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def starts():
    return Path("starts").read_text().split() if Path("starts").exists() else []


def phases():
    return {job.name: job.status().reason for job in qnd_client.list_jobs()}


def test_a_detached_sweep_takes_turns_and_answers_every_verb(project, monkeypatch):
    with Running(
        "run",
        "train.sh",
        "--sweep=rate=3,1,2",
        "--max-parallel=2",
        "--detach",
        start_new_session=True,
    ) as started:
        assert started.finish() == 0
    with pytest.raises(ProcessLookupError):  # Nothing is left for a terminal's hang-up to reach.
        os.killpg(started.process.pid, signal.SIGHUP)
    wait_until(lambda: set(starts()) == {"3", "1"}, "two to begin")
    assert phases()["train-2"] == "WaitingForSweep"
    assert "a job is running in" in say(
        "run", "train.sh", "--sweep=rate=3", "--fresh", "-y", code=2
    )
    say("wait", "train", "--timeout=0", code=3)

    say("suspend", "train-3")
    wait_until(lambda: "2" in starts(), "the third to take the place")
    assert "train-3 is suspended" in say("wait", "train-3", code=2)
    say("resume", "--sweep=train")
    assert phases()["train-3"] == "WaitingForSweep"
    Path("go").touch()

    assert say("wait", "--sweep", "train").count("succeeded") == 3
    assert say("compare", "train", "--by=loss", "-o", "name").split()[0] == "train-1"
    assert [row.split()[:2] for row in say("list").splitlines()[1:]] == [
        [f"train-{rate}", "Succeeded"] for rate in (3, 1, 2)
    ]
    assert say("logs", "train-3").count("master-0 | begun 3") == 2
    assert say("logs", "-f", "--tail=1", "train-3").splitlines()[0].endswith("loss=3")
    say("exec", "train-1", "--", "sh", "-c", 'exit $((6 + $(cat "$QND_OUTPUT_DIR/model")))', code=7)
    say("pull", "tfqndjob.tfqnd.dev/train-1", "best")
    assert sorted(os.listdir("best")) == ["logs", "model"]

    monkeypatch.chdir(project.parent)
    assert f"one was run in {project}" in say("status", "train-1", code=2)
    assert f"train-1 in {project}/output/train-1" in say("status", "project/output/train-1")
    assert len(qnd_client.get_sweep(project / "output")) == 3
    monkeypatch.chdir(project.rename(project.with_name("moved")))
    say("delete", "train-1")
    assert "| begun 1" in say("logs", "train-1")
    assert "--yes" in say("delete", "--all", "--with-output", code=2)
    say("delete", "--all", "--with-output", "--yes")
    assert os.listdir("output") == ["train-1"]


def test_a_sweep_whose_driver_was_killed_goes_on_where_it_was():
    words = "run", "train.sh", "--sweep=rate=1,2,3", "--output-dir=runs"
    Path("go-1").touch()
    with Running(*words) as run:
        task = int(run.expect(r"begun 2 as (\d+)")[1])
    wait_until(lambda: not psutil.pid_exists(task), "the task to end")
    assert phases() == {"train-1": "Completed", "train-2": "Interrupted", "train-3": "Interrupted"}
    record = qnd_client.get("train-2").record()
    record.job.status.trial = Trial(values=["env:A=1"])
    record.save()
    Path("go").touch()

    again = qnd(*words)

    assert (again.returncode, starts()) == (0, ["1", "2", "2", "3"]), again.stdout + again.stderr
    assert "train-1 has succeeded already, and is left as it is" in again.stderr
    trials = {each.name: each.job.status.trial for each in records.of_sweep(record)}
    assert trials == {"train-1": None, "train-2": Trial(values=["env:A=1"]), "train-3": None}


def test_a_job_is_scaled_and_one_that_cannot_run_has_failed():
    job = qnd_client.run("train.sh", args=["--rate=1"])
    wait_until(starts, "the job to begin")
    with pytest.raises(qnd_client.Error, match=r"spec\.worker\.replicas: .*500"):
        job.scale(workers=9999)
    job.scale(workers=1)
    wait_until(lambda: "begun" in job.logs(role="worker"), "the worker to begin")
    job.delete()

    missing = {"name": "QND_TEST_UNSET", "valueFrom": {"secretKeyRef": {"name": "a", "key": "b"}}}
    Path("pod.json").write_text(
        json.dumps({"spec": {"containers": [{"name": "trainer", "env": [missing]}]}})
    )
    status = qnd_client.run("train.sh", template="pod.json").wait()
    assert (status.phase, "export QND_TEST_UNSET" in status.message) == ("Failed", True)


def stored_job(name, output):
    shutil.copytree(ROOT / "tests/stored/local-job-format-1", output)
    path = Path(output, ".qnd-job/job.json")
    stored = json.loads(path.read_text())
    stored["job"]["metadata"]["name"] = name
    stored |= {"startedIn": os.getcwd(), "created": datetime.now(UTC).isoformat()}
    path.write_text(json.dumps(stored))
    record = records.Record.read(path.parent.resolve())
    assert record.hold()
    record.release()


def test_a_stored_job_opens_and_a_damaged_one_is_named():
    shutil.copytree(ROOT / "tests/stored/local-job-format-1", "output/train")
    job = qnd_client.get("train")
    assert job.wait().metrics == {"loss": 1}
    assert job.logs(tail=1) == "master-0 | qnd: evaluated step=3 loss=1\n"

    Path("output/train/.qnd-job/job.json").write_text('{"job": [')
    assert "job.json is damaged" in say("status", "output/train", code=2)


def test_runs_of_one_name_go_by_their_outputs():
    stored_job("train", "a")
    stored_job("train", "b")
    assert "several runs here are named train" in say("delete", "train", code=2)
    assert say("compare", "a", "b", "-o", "name").split() == [os.path.abspath(n) for n in "ab"]


@pytest.mark.parametrize(
    ("theirs", "options", "deletes", "expected"),
    [
        (None, {}, False, "LocalJob"),
        (1, {}, False, "ClusterJob"),
        (-1, {}, False, "both here and on the cluster: add --local .* or -n lab"),
        (-1, {"namespace": "lab"}, False, "ClusterJob"),
        (1, {"local": True}, False, "LocalJob"),
        ("away", {}, False, "LocalJob"),
        ("away", {}, True, "cannot reach.*add --local"),
    ],
)
def test_a_name_in_both_places_is_never_taken_silently(
    monkeypatch, capsys, theirs, options, deletes, expected
):
    """`theirs` is how many hours newer the cluster's job is."""

    def get(_, name):
        if theirs == "away":
            raise ApiError(0, "cannot reach the cluster")
        created = (datetime.now(UTC) + timedelta(hours=theirs or 0)).isoformat()
        return theirs and {"metadata": {"name": name, "creationTimestamp": created}}

    def nothing(*_, **__):
        return []

    api = SimpleNamespace(
        get=get, items=nothing, path=nothing, output_claim=nothing, namespace="lab"
    )
    monkeypatch.setattr(selection, "Api", lambda *_: api)
    stored_job("train", "output/train")
    scope = selection.Scope(**options)

    if not expected.endswith("Job"):
        with pytest.raises(qnd_client.Error, match=expected):
            selection.select(scope, ["train"], deletes=deletes)
        return
    (job,) = selection.select(scope, ["train"], deletes=deletes)
    assert (type(job).__name__, "--local" in capsys.readouterr().err) == (
        expected,
        bool(theirs and not options),
    )


@pytest.mark.thorough
def test_the_tutorial_with_run_for_submit(project):
    prelude = """qnd() { case $1 in
        doctor) ;; submit) shift; command qnd run "$@" ;; *) command qnd "$@" ;;
    esac; }"""

    tutorial.follow(project, dict(os.environ), prelude)

    assert os.listdir(project / "spirals/output") == []


@pytest.mark.thorough
def test_the_board_shows_the_curves_of_local_jobs():
    import tensorflow as tf

    for name in ("a", "b"):
        stored_job(name, f"output/{name}")
        with tf.summary.create_file_writer(f"output/{name}/eval").as_default():
            tf.summary.scalar("loss", 1, step=1)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    with Running("board", "a", "b", "--port=0") as board:
        url = board.expect(r"http://127\.0\.0\.1:\d+/")[0] + "data/plugin/scalars/tags"
        wait_until(lambda: json.load(direct.open(url)).keys() == {"a/eval", "b/eval"}, "the curves")
        board.process.terminate()
        assert board.finish() == 143
    assert os.listdir("output/a/eval")


def test_a_job_that_has_ended_counts_no_task_as_running(tmp_path):
    record = tmp_path / "output/train/.qnd-job/job.json"
    waiting = f"until grep -q Succeeded {record}; do sleep 0.05; done"
    (tmp_path / "train.sh").write_text(f'[ "$QND_IS_LEADER" = 1 ] || {waiting}')

    assert qnd("run", "train.sh", "--workers=1", cwd=tmp_path).returncode == 0

    assert qnd_client.get(str(tmp_path / "output/train")).status().ready == "0/2"
