"""Whole jobs, as real processes. Each costs several TensorFlow start-ups, so each checks a lot."""

import signal
from pathlib import Path

import pytest

from training import (
    EXAMPLE,
    EXIT_SECONDS,
    SAMPLE_FLAGS,
    Tasks,
    drawn_nodes,
    evaluation_lines,
    free_ports,
    progress_lines,
    scalars,
    steps_taken,
    tf_config,
)


@pytest.mark.thorough
def test_the_example_trains_with_an_early_and_a_late_worker(tmp_path: Path) -> None:
    master_host, ps_host, *workers = (f"localhost:{port}" for port in free_ports(4))
    args = [
        *SAMPLE_FLAGS,
        "--train_steps=300",
        f"--master_host={master_host}",
        f"--ps_hosts={ps_host}",
        f"--worker_hosts={','.join(workers)}",
    ]
    with Tasks(tmp_path) as tasks:
        early = tasks.start("early", *args, "--task_type=worker")
        ps = tasks.start("ps", *args, "--task_type=ps")
        early.wait_for("waiting for master-0")
        master = tasks.start("master", *args, "--task_type=master", cold=True)
        master.wait_for("evaluated step=300")
        late = tasks.start("late", *args, "--task_type=worker", "--task_index=1")

        assert master.wait() == 0, master.log
        for task in (ps, early, late):
            assert task.wait(EXIT_SECONDS) == 0, task.log

    assert steps_taken(late.log) == 0
    assert steps_taken(early.log) > 0
    assert steps_taken(master.log) + steps_taken(early.log) == 300
    (evaluation,) = evaluation_lines(master.log)
    assert evaluation.metrics["accuracy"] > 0.75
    assert (master.result.step, master.result.checkpoint, master.result.error) == (300, 300, None)
    assert master.result.metrics.keys() == {"accuracy", "loss"}
    assert scalars(master.folder / "output", "loss")
    assert "/job:ps/task:0" in {x.device for x in drawn_nodes(master.folder / "output").values()}
    assert list(scalars(master.folder / "output/eval", "accuracy")) == [300]
    # Each task has a working directory of its own, as in pods.
    assert not any((task.folder / "output").exists() for task in (ps, early, late))
    for task in (master, ps, early, late):
        assert all(line.startswith("qnd: ") for line in task.log.splitlines()), task.log
        assert "warning" not in task.log


@pytest.mark.thorough
def test_a_leading_worker_saves_on_sigterm_and_its_peers_exit_75(tmp_path: Path) -> None:
    hosts = [f"localhost:{port}" for port in free_ports(4)]
    cluster = {"ps": hosts[:2], "worker": hosts[2:]}
    late_import = tmp_path / "tensorflow_first.py"
    late_import.write_text(
        f"import tensorflow\nprint('imported', flush=True)\n{EXAMPLE.read_text()}"
    )
    with Tasks(tmp_path) as tasks:
        ps = [tasks.start(f"ps{i}", *SAMPLE_FLAGS, env=tf_config(cluster, "ps", i)) for i in (0, 1)]
        as_in_a_pod = tf_config(cluster, "worker") | {"TF_CPP_MIN_LOG_LEVEL": "3"}
        leader = tasks.start(
            "leader", *SAMPLE_FLAGS, script=late_import, env=as_in_a_pod, cold=True
        )
        worker = tasks.start("worker", *SAMPLE_FLAGS, env=tf_config(cluster, "worker", 1))
        worker.wait_for(r"step=\d+ loss=")

        leader.process.send_signal(signal.SIGTERM)
        assert leader.wait() == 143, leader.log
        saved = leader.result.checkpoint
        for task in (*ps, worker):
            assert task.wait(EXIT_SECONDS) == 75, task.log

    assert progress_lines(worker.log)[-1].step <= saved
    assert {task.result.error for task in ps} == {"ps-0 lost worker-0", "ps-1 lost worker-0"}
    assert (leader.folder / f"output/model.ckpt-{saved}.index").exists()
    assert "lost a ps" in (worker.result.error or "")
    after_import = leader.log.partition("imported\n")[2].splitlines()
    assert {line[:5] for line in after_import} == {"qnd: "}, leader.log
