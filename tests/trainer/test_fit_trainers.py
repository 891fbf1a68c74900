"""Several trainers in one task. They run on CPUs here, since no test has a GPU."""

import json
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from cluster import wait_until
from command import qnd
from qnd.contracts.cluster import Cluster, Task
from qnd.fit.trainers import layout, task_process, trainer
from qnd.process.errors import UsageError
from qnd.process.network import Address
from qnd_api import variables
from training import Tasks, free_ports, progress_lines, tf_config

SCRIPT = Path(__file__).parent / "programs/several_trainers.py"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with Tasks(tmp_path_factory.mktemp("plain")) as tasks:
        task = tasks.start("plain", script=SCRIPT)
        assert task.wait() == 0, task.log
    return json.loads((task.folder / "weights.json").read_text())


@pytest.fixture
def start(tasks, tmp_path):
    (tmp_path / "scratch").mkdir()

    def start(counts, fault="-1 0 none", name="first"):
        chief, *workers = (f"localhost:{port}" for port in free_ports(len(counts)))
        job = []
        for number, count in enumerate(counts):
            env = {
                variables.OUTPUT_DIR: str(tmp_path / "output"),
                variables.SCRATCH: str(tmp_path / "scratch"),
                variables.TRAINERS: str(count),
                "FAULT": fault,
                "STRUCK": str(tmp_path / "struck"),
            }
            if workers:
                own = ("worker", number - 1) if number else ("chief", 0)
                env |= tf_config({"chief": [chief], "worker": workers}, *own)
                env[variables.SEVERAL_TRAINERS] = "1"
            arguments = f"{name}-{number}", "qnd.fit", str(SCRIPT)
            job.append(tasks.start(*arguments, script="-m", env=env))
        return job

    return start


def end(job, tmp_path):
    """The exit codes, once it is sure that nothing is left."""
    codes = [task.wait() for task in job]
    pids = [pid for task in job for pid in re.findall(r"pid=(\d+)", task.log)]
    assert pids, job[0].log
    assert not [pid for pid in pids if os.path.exists(f"/proc/{pid}")]
    assert not os.listdir(tmp_path / "scratch")
    return codes


def assert_ends_as(plain, tmp_path):
    found = json.loads((tmp_path / "output/files/weights.json").read_text())
    np.testing.assert_allclose(found, plain, atol=1e-5)


@pytest.mark.thorough(after=1)
@pytest.mark.parametrize("counts", [[2, 1], [3], [1, 2], [2, 2]], ids=str)
def test_each_trainer_has_its_rank_and_all_end_as_plain_keras(start, plain, tmp_path, counts):
    job = start(counts)

    assert end(job, tmp_path) == [0] * len(counts), job[0].log
    ranks, size = iter(range(sum(counts))), sum(counts)
    for task, count in zip(job, counts, strict=True):
        own = [next(ranks) for _ in range(count)]
        said = sorted(re.findall(r"trainer \d+ of \d+ leads=\d", task.log))
        assert said == [f"trainer {rank} of {size} leads={int(rank == 0)}" for rank in own]
    assert job[0].result.step == 12
    assert "shown only if it fails" not in job[0].log
    assert_ends_as(plain, tmp_path)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("counts", "victim", "codes"), [([2], 1, [-9]), ([1, 2], 2, [75, -9])], ids=str
)
def test_when_one_is_killed_the_leader_saves_and_the_job_can_go_on(
    start, plain, tmp_path, counts, victim, codes
):
    job = start(counts, f"{victim} 6 kill")
    assert end(job, tmp_path) == codes, job[0].log

    again = start(counts, name="again")

    assert end(again, tmp_path) == [0] * len(counts), again[0].log
    assert again[0].result.resumed_from in (5, 6)
    assert_ends_as(plain, tmp_path)


@pytest.mark.thorough(after=1)
@pytest.mark.parametrize("victim", [0, 1])
def test_a_script_that_fails_in_one_ends_the_others_and_fails_the_task(start, tmp_path, victim):
    (task,) = job = start([2], f"{victim} 0 raise")

    assert end(job, tmp_path) == [1], task.log
    assert task.result.error == "ValueError: only this trainer fails"
    assert "Traceback" in task.log


@pytest.mark.thorough
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_reaches_all_and_the_leader_saves(start, tmp_path, number):
    (task,) = job = start([2], "0 6 wait")
    wait_until((tmp_path / "struck").exists, "the sixth step")

    os.kill(task.process.pid, number)
    wait_until(lambda: len(list(tmp_path.glob("scratch/*/*/stop-*"))) == 2, "both to hear of it")
    (tmp_path / "struck/go").touch()

    assert end(job, tmp_path) == [128 + number], task.log
    assert 6 <= task.result.step == progress_lines(task.log)[-1].checkpoint < 12


@pytest.mark.thorough
def test_none_outlives_a_task_that_is_killed(start, tmp_path):
    (task,) = start([2], "0 6 wait")
    wait_until((tmp_path / "struck").exists, "the sixth step")
    first, second = (Path("/proc", pid, "fd") for pid in re.findall(r"pid=(\d+)", task.log))

    os.kill(task.process.pid, signal.SIGKILL)

    wait_until(lambda: not any([*first.glob("*"), *second.glob("*")]), "both to end")


@pytest.mark.thorough
def test_a_job_restarts_in_place_from_a_save_that_took_long(plain, tmp_path):
    env = {variables.TRAINERS: "2", "FAULT": "3 6 kill", "STRUCK": str(tmp_path / "struck")}
    options = ["--fit", "--workers=1", "--restart-in-place", f"--output-dir={tmp_path / 'output'}"]
    options += [f"--env={name}={value}" for name, value in env.items()]

    done = qnd("run", SCRIPT, *options, cwd=tmp_path)

    log = done.stdout + done.stderr
    assert (done.returncode, log.count(" of 4 leads="), "round=2" in log) == (0, 8, True), log
    assert re.search(r"resum.*\b[56]\b", log), log
    assert_ends_as(plain, tmp_path)


TWO_TASKS = Cluster(addresses={Task("master"): Address("a", 1), Task("worker"): Address("b", 1)})
MIRRORED = b"strategy = tf.distribute.MirroredStrategy()"


@pytest.mark.parametrize(
    ("cluster", "source", "environment", "count"),
    [
        (Cluster(), b"", {}, 1),
        (Cluster(), b"", {"QND_GPUS": "0"}, 1),
        (Cluster(), b"", {"QND_GPUS": "4"}, 4),
        (Cluster(), b"", {"QND_GPUS": "4", "QND_TRAINERS": "2"}, 2),
        (Cluster(), MIRRORED, {"QND_GPUS": "4"}, 1),
        (Cluster(), MIRRORED, {"QND_GPUS": "4", "QND_TRAINERS": "4"}, 4),
        (TWO_TASKS, MIRRORED, {"QND_GPUS": "4"}, 4),
    ],
)
def test_a_task_has_a_trainer_for_each_gpu(cluster, source, environment, count):
    assert layout.count(cluster, source, environment) == count


@pytest.mark.parametrize("text", ["0", "-1", "two"])
def test_a_bad_count_is_refused(text):
    with pytest.raises(UsageError, match=f"QND_TRAINERS={text} is not a number of trainers"):
        layout.count(Cluster(), b"", {"QND_TRAINERS": text})


@pytest.mark.parametrize(
    ("codes", "answers", "culprit"),
    [
        ({0: 75, 1: 1}, {}, 1),
        ({0: 1, 1: -9}, {}, 1),
        ({1: 1, 0: 1}, {}, 0),
        ({0: 143, 1: 1}, {0: [143]}, 1),
        ({0: 1, 1: 143}, {0: [143], 1: [143]}, 0),
        ({0: 143, 1: 0}, {0: [143]}, None),
    ],
)
def test_a_task_is_blamed_for_the_first_cause_among_its_trainers(codes, answers, culprit):
    assert task_process.blame(codes, answers) == culprit


@pytest.mark.parametrize(
    ("visible", "number", "chosen"),
    [(["a", "b"], 1, ["b"]), (["a"], 1, ["b"]), (["a", "b"], 2, ["a"]), ([], 1, [])],
)
def test_each_keeps_its_own_gpu_unless_the_script_wants_none(monkeypatch, visible, number, chosen):
    calls = []
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: ["a", "b"])
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: visible)
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda gpu, kind: calls.append(gpu))

    trainer.keep_one_gpu(number)

    assert calls == chosen
