"""One Keras script under each strategy, as real processes with a folder each."""

import platform
import re
import runpy
import signal
from pathlib import Path

import keras
import numpy as np
import pytest

from training import (
    EXIT_SECONDS,
    ROOT,
    SAMPLE_FLAGS,
    STEPPING,
    command_line,
    free_ports,
    progress_lines,
    scalars,
    steps_taken,
    tf_config,
    weights,
)

pytestmark = pytest.mark.thorough

LINE = Path(__file__).parent / "programs/line.py"
SHAPES = {"all-reduce": {"workers": 1}, "ps": {"ps": 1, "workers": 2}}


def succeed(job):
    for task in job.values():
        assert task.wait() == 0, task.log
        assert all(line.startswith("qnd: ") for line in task.log.splitlines()), task.log
    master, *others = job.values()
    assert not any((task.folder / "output").exists() for task in others)
    return master


@pytest.fixture(scope="module")
def fitted():
    """What Keras' own `fit` makes of 12 steps with batches of 16."""
    with command_line():
        program = runpy.run_path(str(LINE))
        keras.utils.set_random_seed(1)
        model = program["build"]()
    model.fit(program["batches"](16), epochs=2, shuffle=False, verbose=0)
    return model.get_weights()


@pytest.mark.parametrize(
    ("shape", "flags"),
    [
        ({}, ["--batch_size=16"]),
        ({}, ["--batch_size=8", "--cpus=2"]),
        ({"workers": 1}, ["--batch_size=8"]),
        ({"ps": 1, "workers": 1}, ["--batch_size=16"]),
    ],
    ids=["alone", "mirrored", "all-reduce", "ps"],
)
def test_n_replicas_with_batch_b_match_fit_with_batch_n_times_b(tasks, fitted, shape, flags):
    job = tasks.start_job(*flags, "--seed=1", "--num_epochs=2", script=LINE, **shape)

    master = succeed(job)

    found = weights(master.folder / "output")
    assert (found["global_step"], master.result.metrics.keys()) == (12, {"loss", "mae"})
    names = ["dense/kernel", "dense/bias", "dense_1/kernel", "dense_1/bias"]
    for name, expected in zip(names, fitted, strict=True):
        np.testing.assert_allclose(found[name], expected, atol=1e-5)


@pytest.mark.parametrize("shape", [{}, *SHAPES.values()], ids=["mirrored", *SHAPES])
def test_sigterm_saves_and_the_job_resumes_from_the_masters_disk(tasks, tmp_path, shape):
    output = tmp_path / "output"
    flags = ["--all_features", "--batch_size=8", f"--cpus={1 if shape else 2}"]
    job = tasks.start_job(*flags, script=LINE, **shape)
    master = job.pop("master-0")
    master.wait_for(r"step=\d\d+ ")

    master.process.send_signal(signal.SIGTERM)

    assert master.wait(EXIT_SECONDS) == 143, master.log
    assert [task.wait(EXIT_SECONDS) for task in job.values()] == [75] * len(job)
    saved = master.result.checkpoint
    assert saved == progress_lines(master.log)[-1].step
    before = weights((master.folder / "output").rename(output))
    assert np.abs(before["batch_normalization/moving_mean"]).max() > 0

    flags += [f"--train_steps={saved + 20}", "--save_summary_steps=1"]
    flags += ["--show_kernel"] * (shape == SHAPES["all-reduce"])
    job = tasks.start_job(
        *flags, name="again-", script=LINE, master=[f"--output_dir={output}"], **shape
    )
    master = succeed(job)
    assert (master.result.resumed_from, steps_taken(master.log)) == (saved, 20)
    rate = scalars(output, "learning_rate")[saved + 20]
    # Steps whose scaled gradients overflow do not count for the schedule.
    assert rate == pytest.approx(0.02 * 0.5 ** ((saved + 20) / 100), rel=0.2)
    if shape == SHAPES["all-reduce"]:
        # Not so if the worker had kept its fresh weights, or its optimizer's fresh state.
        kernel = np.load(job["worker-0"].folder / "kernel.npy")
        np.testing.assert_array_equal(kernel, weights(output)["dense/kernel"])


@pytest.mark.parametrize(
    ("shape", "victim", "how"),
    [
        ("all-reduce", "worker-0", signal.SIGKILL),
        ("all-reduce", "master-0", signal.SIGKILL),
        ("all-reduce", "worker-0", signal.SIGTERM),
        ("ps", "ps-0", signal.SIGKILL),
        ("ps", "master-0", signal.SIGKILL),
    ],
)
def test_tasks_that_lose_a_peer_exit_75(tasks, shape, victim, how):
    job = tasks.start_job("--batch_size=8", script=LINE, **SHAPES[shape])
    master = job["master-0"]
    master.wait_for(STEPPING)

    job.pop(victim).process.send_signal(how)

    for task in job.values():
        assert task.wait(2 * EXIT_SECONDS) == 75, task.log
        assert "Traceback" not in task.log
    if how == signal.SIGTERM:
        assert master.result.checkpoint == master.result.step > 0


def test_a_lost_worker_of_a_ps_job_rejoins(tasks):
    job = tasks.start_job("--batch_size=8", script=LINE, **SHAPES["ps"])
    master = job["master-0"]
    master.wait_for("worker-1 has joined")
    master.wait_for(STEPPING)
    job["worker-1"].process.kill()
    job["worker-1"].wait()
    step = progress_lines(master.log)[-1].step
    master.wait_for(rf"(?s)step={step} .*step=.*step=")

    tasks.start("again", script=LINE, env=tf_config(tasks.cluster, "worker", 1))

    master.wait_for("worker-1 has rejoined")
    assert progress_lines(master.log)[-1].step > step
    assert not re.search("Traceback|error", master.log), master.log


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs on_exit")
def test_a_stopped_worker_never_serves_from_libraries_that_are_torn_down(tasks):
    hosts = ([f"localhost:{port}"] for port in free_ports(3))
    env = tf_config(dict(zip(["chief", "ps", "worker"], hosts, strict=True)), "worker")
    worker = tasks.start("worker", script=LINE.with_name("with_destructor.py"), env=env)
    worker.wait_for("is serving")

    worker.process.terminate()

    assert worker.wait() == 143, worker.log
    assert "stopped by SIGTERM" in worker.log


def test_a_worker_that_dies_with_its_outcome_is_no_lost_ps(tasks):
    hosts = ([f"localhost:{port}"] for port in free_ports(3))
    cluster = dict(zip(["chief", "ps", "worker"], hosts, strict=True))
    tasks.start("ps", script=LINE, env=tf_config(cluster, "ps"))
    worker = tasks.start("worker", script=LINE, env=tf_config(cluster, "worker"))
    env = tf_config(cluster, "chief") | {"WORKER_PID": str(worker.process.pid)}
    master = tasks.start("master", script=LINE.with_name("worker_dies_unheard.py"), env=env)
    assert worker.wait() == -signal.SIGKILL

    tasks.start("again", script=LINE, env=tf_config(cluster, "worker"))

    master.wait_for("worker-0 has rejoined")


@pytest.mark.parametrize(("workers", "says"), [(2, "worker-1 took 30 steps"), (1, "trains alone")])
def test_on_ps_a_worker_may_lead_and_may_be_the_only_one(tasks, workers, says):
    ps, *others = (f"localhost:{port}" for port in free_ports(1 + workers))
    cluster = {"ps": [ps], "worker": others}
    roles = [*(("worker", index) for index in range(workers)), ("ps", 0)]
    job = [
        tasks.start(
            f"{role}{index}", "--train_steps=30", script=LINE, env=tf_config(cluster, role, index)
        )
        for role, index in roles
    ]

    assert [task.wait() for task in job] == [0] * len(job), job[0].log
    assert says in job[0].log


def test_tasks_with_one_core_each_train_on_ps(tasks):
    flags = [SAMPLE_FLAGS[0], "--num_cores=1", "--train_steps=4", "--batch_size=8", "--filters=4"]
    job = tasks.start_job(*flags, script=ROOT / "examples/fashion_keras.py", ps=1, workers=1)
    assert succeed(job).result.step == 4
