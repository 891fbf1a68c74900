"""Which folder a job writes, and that only one leader does."""

import errno
import fcntl
import os
from pathlib import Path

import pytest

import qnd
from fitting import fit_arguments
from qnd.storage import output_folder
from training import EXAMPLE, SAMPLE_FLAGS, command_line

PROGRAMS = Path(__file__).parent / "programs"


@pytest.mark.parametrize("define", [qnd.def_run, qnd.def_evaluate, qnd.def_infer, qnd.def_serve])
@pytest.mark.parametrize(
    ("jobs", "flags", "defaults", "was_trained_in", "folder"),
    [
        ("", [], {}, False, "output"),
        ("/job", [], {}, False, "/job"),
        ("/job", ["--output_dir=flag"], {}, True, "flag"),
        ("/job", [], {"output_dir": "own"}, False, "own"),
        ("/job", [], {}, True, "/job"),
    ],
)
def test_the_output_folder(
    tmp_path, monkeypatch, define, jobs, flags, defaults, was_trained_in, folder
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QND_OUTPUT_DIR", jobs)
    (tmp_path / "output").mkdir()
    if was_trained_in:
        (tmp_path / "output/checkpoint").touch()

    with command_line(*flags):
        define()
        qnd.FLAGS.set_defaults(**defaults)
        assert qnd.FLAGS.output_dir == folder


def test_a_job_that_lost_its_flags_still_trains_together_into_its_output(tasks, tmp_path):
    env = {"QND_OUTPUT_DIR": str(tmp_path / "claim")}

    job = tasks.start_job(*SAMPLE_FLAGS, "--train_steps=5", ps=1, env=env)

    assert [task.wait() for task in job.values()] == [0, 0]
    assert (tmp_path / "claim/model.ckpt-5.index").exists()
    assert "warning" not in job["master-0"].log


@pytest.mark.parametrize(("flags", "warns"), [([], True), (["--output_dir", "own"], False)])
def test_a_default_that_leaves_the_jobs_output_empty_is_warned_of(
    monkeypatch, capsys, flags, warns
):
    monkeypatch.setenv("QND_OUTPUT_DIR", "/job")

    with command_line(*flags):
        run = qnd.def_run()
        qnd.FLAGS.set_defaults(output_dir="own")
        with pytest.raises(SystemExit, match="2"):  # For want of --train_file.
            run(print, print)

    assert ("using own, so the job's output /job gets nothing" in capsys.readouterr().err) is warns


@pytest.mark.parametrize(
    "command",
    [
        [EXAMPLE, *SAMPLE_FLAGS, "--train_steps=1"],
        [PROGRAMS / "line.py", "--train_steps=1"],
        [*fit_arguments(PROGRAMS / "held_up.py"), "fit", "none"],
    ],
    ids=["graph", "from_keras", "fit"],
)
def test_a_second_leader_writes_nothing_until_the_first_has_gone(tasks, tmp_path, command):
    output = tmp_path / "claim"
    with output_folder.claimed(str(output)):
        # A file that was made and removed again would leave its time on the folder.
        os.utime(output, (0, 0))
        env = {"QND_OUTPUT_DIR": str(output)}
        second = tasks.start("second", *command[1:], script=command[0], env=env)
        second.wait_for(f"waiting for another master to stop writing to {output}")
        assert (os.listdir(output), output.stat().st_mtime) == ([".qnd-lock"], 0)

    assert second.wait() == 0, second.log
    assert second.result.step


def test_storage_without_locks_is_warned_of(tmp_path, monkeypatch, capsys):
    def flock(file, how):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", flock)

    with output_folder.claimed(str(tmp_path)):
        assert "cannot be locked (No locks available)" in capsys.readouterr().err
