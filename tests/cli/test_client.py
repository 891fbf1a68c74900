"""`qnd_client` on this machine, with scripts that only speak the trainer's lines."""

import inspect
import os

import pytest

import qnd_client
from cluster import wait_until
from command import qnd
from kernel import notebook
from qnd_cli.main import qnd as command

SCRIPT = """
import os, pathlib, sys, time
flags = dict(word.lstrip("-").split("=") for word in sys.argv[1:])
print("begun", flush=True)
while flags.get("waits") and not os.path.exists("go"):
    time.sleep(0.05)
pathlib.Path(flags["output_dir"], "model").write_text(flags.get("rate", ""))
print(f"qnd: evaluated step=3 loss={abs(float(flags.get('rate', 0)) - 2)}")
"""


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    monkeypatch.chdir(tmp_path)


def test_a_notebook_runs_a_sweep_and_outlives_a_mistake(tmp_path):
    with notebook(tmp_path) as cell:
        assert "cannot read tarin.py" in cell("import qnd_client; qnd_client.run('tarin.py')")
        cell("sweep = qnd_client.run('train.py', sweep={'rate': [1, 2, 4]}, max_parallel=2)")

        assert cell("print(*(status.phase for status in sweep.wait()))") == " ".join(
            ["Succeeded"] * 3
        )
        assert (
            cell("print([row.flags['rate'] for row in sweep.compare('loss')])") == "['2', '1', '4']"
        )
        assert "master-0 | begun" in cell(
            "best = sweep.best('loss'); best.follow(); best.pull('best')"
        )
        assert cell("import sys; print('tensorflow' in sys.modules)") == "False"
    assert (tmp_path / "best/model").read_text() == "2"


def test_a_job_is_suspended_resumed_and_deleted(tmp_path):
    job = qnd_client.run("train.py", args=["--waits=1"])
    wait_until(lambda: "begun" in job.logs(), "the job to begin")
    with pytest.raises(qnd_client.TimedOutError):
        job.wait(timeout=0)

    job.suspend()
    assert job.status().phase == "Suspended"
    (tmp_path / "go").touch()
    job.resume()

    assert (job.wait().metrics, job.logs(role="master").count("begun")) == ({"loss": 2}, 2)
    job.delete(with_output=True)
    assert not (tmp_path / "output/train").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wrokers": 2}, "submit: wrokers: Unexpected keyword"),
        ({"workers": "two"}, "submit: workers: .* valid integer"),
        ({"args": "--rate 1"}, "submit: args: "),
        ({"max_parallel": 2}, "is for a sweep"),
        ({"fresh": True, "resume": True}, "not both"),
        ({"kubeconfig": "missing"}, "no cluster: missing does not exist"),
    ],
)
def test_a_mistake_raises_and_nothing_exits(options, message):
    with pytest.raises(qnd_client.Error, match=message):
        qnd_client.submit("train.py", **options)


@pytest.mark.parametrize("verb", ["submit", "run"])
def test_the_keyword_arguments_are_the_commands_options(verb):
    flags = (max(each.opts, key=len) for each in command.commands[verb].params)
    options = {flag.lstrip("-").replace("-", "_") for flag in flags if flag.startswith("-")}

    known = inspect.signature(getattr(qnd_client, verb)).parameters.keys()
    assert options - {"dry_run", "follow", "replace"} <= known


def test_fresh_deletes_an_output_only_with_leave_and_never_other_files(tmp_path):
    for name in ("output/train/old", "work/mine"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()

    unasked = qnd("run", "train.py", "--fresh", input="y\n")
    elsewhere = qnd("run", "train.py", "--fresh", "--yes", "--output-dir=work")
    assert (unasked.returncode, "add --yes" in unasked.stderr) == (2, True)
    assert (elsewhere.returncode, (tmp_path / "work/mine").exists()) == (2, True)
    assert (tmp_path / "output/train/old").exists()

    assert qnd("run", "train.py", "--fresh", "--yes").returncode == 0
    assert sorted(os.listdir(tmp_path / "output/train")) == [".qnd-job", "logs", "model"]
