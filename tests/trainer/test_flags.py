"""Flags and the cluster that they describe. Nothing here imports TensorFlow."""

import subprocess
import sys
from pathlib import Path

import pytest

import qnd
from qnd.contracts.cluster import Task, find_cluster
from qnd_api import variables
from qnd_api.result import Result
from training import SAMPLE, SAMPLE_FLAGS, command_line, run_in_process, tf_config

CLUSTER = ["--master_host=a:1", "--ps_hosts=b:1", "--worker_hosts=c:1,d:1"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ([f"--train_file={SAMPLE}/trian-*"], "--train_file matches no files"),
        ([f"--eval_file={SAMPLE}/none"], "holds: LICENSE, README.md, eval-0.tfrecords"),
        (["--train_file=ftp://bucket/train-*"], "--train_file has the unknown URL scheme ftp://"),
        (["--output_dir=hdfs://x/y"], "--output_dir has the unknown URL scheme hdfs://"),
        (["--ps_hosts=a:1,b"], "--ps_hosts holds 'b', which is not HOST:PORT"),
        (["--worker_hosts=a:70000"], "--worker_hosts holds 'a:70000'"),
        (["--master_host=a:1", "--ps_hosts=a:1", "--task_type=ps"], "a:1 is listed twice"),
        ([*CLUSTER, "--task_type=worker", "--task_index=2"], "--task_index=2 is out of range"),
        ([*CLUSTER, "--task_type=boss"], "unknown role 'boss'"),
        (CLUSTER, "--task_type is missing"),
        (["--task_type=ps"], "--ps_hosts is missing"),
        (["--batch_size=0"], "--batch_size: '0' is not a whole number of 1 or more"),
        (["--trainsteps=1"], "unrecognized arguments: --trainsteps=1"),
        (["--save_checkpoints_steps=1", "--save_checkpoints_secs=1"], "not both"),
    ],
)
def test_a_mistake_is_one_line_and_the_result(
    args: list[str],
    message: str,
    tmp_path: Path,
    capsys: pytest.CaptureFixture[str],
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    monkeypatch.setenv(variables.RESULT_FILE, str(tmp_path / "result"))

    with pytest.raises(SystemExit) as exit_:
        run_in_process([*SAMPLE_FLAGS, *args], print, print)

    (line,) = capsys.readouterr().err.splitlines()
    assert exit_.value.code == 2
    assert message in line
    assert line == f"qnd: error: {Result.decode((tmp_path / 'result').read_text()).error}"


def test_a_mistake_is_found_without_importing_tensorflow() -> None:
    script = """
import qnd, sys
try:
    qnd.def_run()(print, print)
finally:
    assert "tensorflow" not in sys.modules
"""

    done = subprocess.run(
        [sys.executable, "-c", script, "--train_file=/no/such/*"], capture_output=True, text=True
    )

    assert done.returncode == 2
    assert done.stderr.startswith("qnd: error: --train_file matches no files: /no/such/*")


def test_an_exception_before_the_command_is_the_result(tmp_path: Path) -> None:
    done = subprocess.run(
        [sys.executable, "-c", "import qnd; import no_such_module"],
        env={variables.RESULT_FILE: str(tmp_path / "result")},
        capture_output=True,
        text=True,
    )

    assert "Traceback" in done.stderr
    assert "No module named 'no_such_module'" in (tmp_path / "result").read_text()


def test_flags_can_be_read_while_others_are_still_to_be_declared() -> None:
    with command_line("--width=3", "--name=x"):
        qnd.add_flag("width", type=int, default=1)
        assert qnd.FLAGS.width == 3
        adder = qnd.FlagAdder()
        adder.add_required_flag("name")
        adder.add_flag("depth", default=2)
        assert adder.flags == {"name": "x", "depth": 2}


def test_reading_a_missing_required_flag_is_an_error(capsys: pytest.CaptureFixture[str]) -> None:
    with command_line():
        qnd.add_required_flag("name")
        with pytest.raises(SystemExit):
            _ = qnd.FLAGS.name
    assert "required: --name" in capsys.readouterr().err


def test_flags_win_over_tf_config_and_warn_only_if_they_differ(
    capsys: pytest.CaptureFixture[str], monkeypatch: pytest.MonkeyPatch
) -> None:
    hosts = {"chief": ["a:1"], "ps": ["[::1]:2"], "worker": ["c:1"]}
    flagged = find_cluster(
        master_host="a:1", ps_hosts="[::1]:2", worker_hosts="c:1", task_type="master"
    )
    monkeypatch.setenv("TF_CONFIG", tf_config(hosts, "chief")["TF_CONFIG"])

    assert find_cluster() == find_cluster(master_host="a:1", task_type="master") == flagged
    assert flagged.spec() == hosts
    assert capsys.readouterr().err == ""
    assert find_cluster(task_type="worker").task == Task("worker", 0)
    assert "TF_CONFIG differs from --task_type" in capsys.readouterr().err


@pytest.mark.parametrize(("master", "index", "leads"), [(None, 0, 1), (None, 1, 0), ("m:1", 0, 0)])
def test_worker_0_leads_without_a_master(master: str | None, index: int, leads: int) -> None:
    cluster = find_cluster(
        master_host=master, worker_hosts="a:1,b:1", task_type="worker", task_index=index
    )
    assert cluster.is_leader == leads


@pytest.mark.parametrize("script_is_first", [True, False])
@pytest.mark.parametrize(
    ("names", "options"),
    [(["init_from"], {}), (["base", "--init_from"], {}), (["base"], {"dest": "init_from"})],
)
def test_a_script_cannot_take_a_flag_of_qnds(capsys, script_is_first, names, options):
    def declare_own():
        qnd.add_flag(*names, **options)

    first, second = (declare_own, qnd.def_run) if script_is_first else (qnd.def_run, declare_own)
    with command_line():
        first()
        with pytest.raises(SystemExit, match="2"):
            second()
    assert "--init_from is declared twice: give your flag another name" in capsys.readouterr().err


def test_a_flag_cannot_be_declared_in_two_ways(capsys: pytest.CaptureFixture[str]) -> None:
    with command_line():
        qnd.add_flag("width", default=1)
        qnd.add_flag("width", default=1)
        with pytest.raises(SystemExit, match="2"):
            qnd.add_flag("width", default=2)
    assert "--width is declared twice" in capsys.readouterr().err
