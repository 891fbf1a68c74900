"""Tasks that are killed, frozen and stopped, as real processes."""

import signal

import pytest

from training import (
    EXIT_SECONDS,
    SAMPLE_FLAGS,
    STEPPING,
    evaluation_lines,
    progress_lines,
    scalars,
    steps_taken,
    tf_config,
)


@pytest.mark.parametrize("victim", ["ps-0", "master-0"])
def test_tasks_that_lose_a_peer_exit_75(tasks, victim):
    job = tasks.start_job(*SAMPLE_FLAGS, ps=1, workers=1)
    job["worker-0"].wait_for(STEPPING)

    job.pop(victim).process.kill()

    for task in job.values():
        assert task.wait(EXIT_SECONDS) == 75, task.log
        assert " lost " in task.result.error
        assert "Traceback" not in task.log


def test_a_silent_peer_is_a_stall(tasks):
    job = tasks.start_job(*SAMPLE_FLAGS, "--stall_timeout_secs=5", ps=1)
    master = job["master-0"]
    master.wait_for(STEPPING)

    job["ps-0"].process.send_signal(signal.SIGSTOP)

    assert master.wait(EXIT_SECONDS) == 75
    assert "training stalled for 5 s" in master.result.error
    assert "in _take_steps" in master.log


def test_a_replaced_worker_rejoins_and_a_drain_loses_no_step(tasks):
    job = tasks.start_job(*SAMPLE_FLAGS, ps=1, workers=1)
    job["worker-0"].wait_for(STEPPING)
    job["worker-0"].process.kill()
    job["worker-0"].wait()
    job["worker-0"] = tasks.start("again", *SAMPLE_FLAGS, env=tf_config(tasks.cluster, "worker"))
    job["worker-0"].wait_for(STEPPING)

    for name in ("ps-0", "worker-0", "master-0"):
        job[name].process.send_signal(signal.SIGTERM)

    assert [task.wait(EXIT_SECONDS) for task in job.values()] == [143] * 3
    last_step = max(line.step for task in job.values() for line in progress_lines(task.log))
    assert job["master-0"].result.checkpoint == last_step


def test_a_master_that_is_killed_while_it_saves_resumes_with_one_curve(tasks, tmp_path):
    output = tmp_path / "output"
    args = [*SAMPLE_FLAGS[:1], f"--output_dir={output}", "--save_summary_steps=1"]
    # Saving a large model at each step leaves little time for a kill to land elsewhere.
    args += ["--hidden_units=4000", "--save_checkpoints_steps=1"]
    first = tasks.start("first", *args)
    first.wait_for("checkpoint=3")
    while not list(output.glob("*.tempstate*")):
        assert first.process.poll() is None
    first.process.send_signal(signal.SIGSTOP)
    second = tasks.start("second", *args, "--train_steps=12")
    second.wait_for("waiting for another master to stop writing")
    first.process.kill()

    assert second.wait() == 0, second.log
    assert second.result.resumed_from >= 3
    assert second.result.resumed_from + steps_taken(second.log) == 12
    assert list(scalars(output, "loss")) == list(range(1, 13))
    assert not list(output.glob("*.tempstate*"))


def test_an_evaluator_gets_the_last_checkpoint_of_its_own_run(tasks, tmp_path):
    args = [*SAMPLE_FLAGS, f"--output_dir={tmp_path}/output", "--min_eval_frequency=100"]
    env = {"QND_HAS_EVALUATOR": "1", "QND_ATTEMPT_ID": "earlier"}
    assert tasks.start("earlier", *args, "--train_steps=5", env=env).wait() == 0

    args.append("--train_steps=25")
    env["QND_ATTEMPT_ID"] = "later"
    evaluator = tasks.start("evaluator", *args, "--task_type=evaluator", env=env)
    evaluator.wait_for("waiting for checkpoints")
    master = tasks.start("master", *args, "--save_checkpoints_steps=10", env=env)

    assert (master.wait(), evaluator.wait()) == (0, 0)
    assert [line.step for line in evaluation_lines(evaluator.log)] == [25]


def test_only_tensorflows_own_destructors_are_kept_quiet(tasks, tmp_path):
    script = tmp_path / "destructors.py"
    script.write_text(
        "import qnd, tensorflow as tf\n"
        "class Failing(list):\n"
        "    def __del__(self):\n"
        "        raise self[0]\n"
        "Failing([tf.errors.UnavailableError(None, None, 'theirs')])\n"
        "Failing([ValueError('mine')])\n"
    )
    task = tasks.start("task", script=script)
    assert task.wait() == 0
    assert ("ValueError: mine" in task.log, "UnavailableError" in task.log) == (True, False)
