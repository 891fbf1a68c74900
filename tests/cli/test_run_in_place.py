"""`qnd run` with hosts. Most tasks are shell scripts, for which no TensorFlow is loaded."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from cluster import ROOT, wait_until
from command import Running, qnd, write_job

# Steps until it is told to stop, or until the file `done` appears.
TRAIN = """
trap 'echo saving; exit 143' TERM
touch "$QND_HOST_FOLDER/stepped"
echo "up as $$$$ in $TF_CONFIG"
until [ -e done ]; do sleep 0.05; done
"""


@pytest.fixture
def shell_job(tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise ImportError")

    def written(script, policy=None, **worker):
        return write_job(
            tmp_path,
            command=["sh", "-c", script],
            env=[{"name": "PYTHONPATH", "value": str(tmp_path)}],
            runPolicy={"restartInPlace": True, **(policy or {})},
            worker={"replicas": 1, **worker},
        )

    return written


def next_round(run, tasks):
    """Each task's process, and the addresses that all were given."""
    found = [run.expect(r"^(\S+) +\| up as (\d+) in (.*)") for _ in range(tasks)]
    (cluster,) = {json.dumps(json.loads(match[3])["cluster"]) for match in found}
    return {match[1]: int(match[2]) for match in found}, set(re.findall(r":(\d+)", cluster))


def hosts(run):
    """By QND_IS_LEADER."""
    found = {}
    for process in psutil.Process(run.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.cmdline()[1:2] == ["-P"]:
                found[process.environ()["QND_IS_LEADER"]] = process
    return found


def test_a_crash_keeps_the_hosts_and_a_lost_worker_is_done_without(shell_job, tmp_path):
    with Running("run", shell_job(TRAIN, minReplicas=0), cwd=tmp_path) as run:
        first, ports = next_round(run, 2)
        before = hosts(run)

        os.kill(first["worker-0"], signal.SIGKILL)
        _, later_ports = next_round(run, 2)
        assert hosts(run) == before
        assert ports.isdisjoint(later_ports)

        before["0"].kill()
        assert len(next_round(run, 1)[1]) == 1
        run.expect(r"master-0 \| saving")
        next_round(run, 2)
        assert hosts(run)["1"] == before["1"]

        (tmp_path / "done").touch()
        assert run.finish() == 0
    assert re.findall(r"qnd +\| (.*; restarting .*)", run.output) == [
        "worker-0's trainer was killed by signal 9; restarting in place",
        "worker-0 was killed by signal 9; restarting it",
    ]


@pytest.mark.thorough
def test_a_frozen_trainer_is_started_anew_and_nothing_outlives_the_command(shell_job, tmp_path):
    with Running("run", shell_job(TRAIN), cwd=tmp_path) as run:
        os.kill(next_round(run, 2)[0]["master-0"], signal.SIGSTOP)
        next_round(run, 2)
        started = psutil.Process(run.process.pid).children(recursive=True)

        run.process.kill()

        def has_ended(process):
            try:
                return process.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        wait_until(lambda: all(map(has_ended, started)), "all processes to end")


@pytest.mark.parametrize(
    ("fault", "ending", "rounds"),
    [
        ("echo no such column; exit 3", "worker-0 exited with code 3: no such column", 1),
        ("kill -SEGV $$$$", "backoffLimit (1); worker-0's trainer was killed by signal 11", 2),
    ],
)
def test_an_error_fails_the_job_at_once_and_a_crash_loop_at_its_limit(
    shell_job, tmp_path, fault, ending, rounds
):
    script = f"[ $QND_IS_LEADER = 1 ] && exec sleep 600; [ $QND_CRASHES = 2 ] && sleep 600; {fault}"

    result = qnd("run", shell_job(script, {"backoffLimit": 1}), cwd=tmp_path)

    assert (result.returncode, ending in result.stdout) == (1, True), result.stdout
    assert result.stdout.count("restarting") == rounds - 1


@pytest.mark.parametrize(
    ("text", "options", "is_on"),
    [
        ("import qnd", [], True),
        ("import keras", ["--fit"], True),
        ("import keras", [], False),
        ("import keras", ["--restart-in-place"], True),
        ("import qnd", ["--no-restart-in-place"], False),
        ("import qnd", ["--image=mine"], False),
    ],
)
@pytest.mark.thorough(after=3)
def test_it_is_on_for_a_script_on_our_trainer_and_image(tmp_path, text, options, is_on):
    (tmp_path / "train.py").write_text(text)

    result = qnd("run", "train.py", "--dry-run", *options, cwd=tmp_path)

    assert result.returncode == 0
    assert ("restartInPlace: true" in result.stdout) == is_on


@pytest.mark.thorough
def test_a_script_ends_as_under_plain_python_though_it_loses_its_worker(tmp_path):
    script = ROOT / "benchmarks/programs/steady.py"
    plain = subprocess.Popen([sys.executable, script, "--epochs=3"], cwd=tmp_path)
    options = ["--fit", "--workers=1", "--min-workers=0", f"--output-dir={tmp_path}/output"]
    with Running("run", script, *options, "--", "--epochs=3") as run:
        run.expect(r"evaluated step=")

        # Held, so that it cannot replace the worker before the leader has gone on without it.
        run.process.send_signal(signal.SIGSTOP)
        hosts(run)["0"].kill()
        wait_until((tmp_path / "output/files/result.json").exists, "the script's end")
        run.process.send_signal(signal.SIGCONT)

        assert run.finish() == 0
    assert "round=1 tasks=1 crashes=0" in run.output
    assert "resumed_from" not in run.output
    assert plain.wait() == 0
    found, expected = (
        json.loads((folder / "result.json").read_text())
        for folder in (tmp_path / "output/files", tmp_path)
    )
    assert found == pytest.approx(expected, abs=1e-4)
