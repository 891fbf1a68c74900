"""`qnd run` with shell scripts as tasks, which start in no time."""

import json
import os
import re
import signal
import sys

import psutil
import pytest

from cluster import wait_until
from command import Running, qnd, write_job

ROLE = (
    """task=$(echo "$TF_CONFIG" | sed 's/.*"type":"\\([a-z]*\\)","index":\\([0-9]*\\).*/\\1\\2/')"""
)
# Runs until it is told to stop, or until the file `done` appears.
SERVE = f"""{ROLE}
trap 'echo stopping; exit 143' TERM
echo "up as $$$$"
until [ -e done ]; do sleep 0.05; done"""
CLUSTER = {"ps": {"replicas": 1}, "worker": {"replicas": 1}}
ECHO = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))"]


def shell_job(folder, script, **spec):
    return write_job(folder, command=["sh", "-c", script], **spec)


def start_cluster(folder, **spec):
    return Running("run", shell_job(folder, SERVE, **CLUSTER | spec), cwd=folder)


def pids(run, count=3):
    found = (run.expect(r"^(\S+) +\| up as (\d+)") for _ in range(count))
    return {match[1]: int(match[2]) for match in found}


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_logs_are_merged_and_the_result_is_shown(tmp_path):
    script = """echo "qnd: step=7"; echo "qnd: evaluated step=7 accuracy=0.5"; printf last >&2"""
    result = qnd("run", shell_job(tmp_path, script, **CLUSTER), cwd=tmp_path)

    assert result.returncode == 0
    assert {"ps-0     | last", "master-0 | qnd: step=7"} <= set(result.stdout.splitlines())
    assert "demo succeeded: finished at step 7; accuracy=0.5" in result.stdout
    assert "\x1b" not in result.stdout


def test_arguments_are_expanded_and_relocated_as_a_pod_would_see_them(tmp_path):
    (tmp_path / "my data").mkdir()
    job = write_job(
        tmp_path,
        command=ECHO,
        args=["$(A)", "$$(A)", "$(HOME)", "--in=/data/a,/data/b", "/database", "/output/log"],
        env=[{"name": "B", "value": "{{ b }}"}, {"name": "A", "value": "'$(B)'"}],
        data=[{"claimName": "c", "mountPath": "/data"}],
    )

    result = qnd("run", job, "--data=my data:/data", "--output-dir=$(A)", cwd=tmp_path)

    assert json.loads(result.stdout.splitlines()[0].partition("|")[2]) == [
        *("'{{ b }}'", "$(A)", "$(HOME)", f"--in={tmp_path}/my data/a,{tmp_path}/my data/b"),
        *("/database", f"{tmp_path}/$(A)/log", f"--output_dir={tmp_path}/$(A)"),
    ]


@pytest.mark.parametrize(
    ("spec", "code", "message"),
    [
        ({"command": ["sh", "-c", "echo no data; exit 3"]}, 1, "exited with code 3: no data"),
        ({"command": ["no-such-program"]}, 1, "cannot run no-such-program: No such file"),
        ({"image": "a"}, 2, "needs a spec.command"),
        (
            {"command": ["true"], "data": [{"claimName": "c", "mountPath": "/no/data"}]},
            2,
            "--data FOLDER:/no/data",
        ),
        (
            {"command": ["sh", "-c", "sleep 600"], "runPolicy": {"activeDeadlineSeconds": 1}},
            1,
            "ran past activeDeadlineSeconds",
        ),
        (
            {"command": ["sh", "-c", "exit 75"], "runPolicy": {"backoffLimit": 1}},
            1,
            "more failures than backoffLimit (1)",
        ),
    ],
)
@pytest.mark.thorough(after=3)
def test_a_job_that_cannot_succeed_says_why(tmp_path, spec, code, message):
    result = qnd("run", write_job(tmp_path, **spec), cwd=tmp_path)
    output = result.stdout + result.stderr
    assert result.returncode == code
    assert message in output.splitlines()[-1]
    assert "Traceback" not in output


def test_ctrl_c_stops_the_master_first_and_leaves_no_process(tmp_path):
    with start_cluster(tmp_path) as run:
        tasks = pids(run)
        run.process.send_signal(signal.SIGINT)
        assert run.finish() == 130

    assert re.findall(r"(\S+) +\| stopping", run.output)[0] == "master-0"
    assert not any(map(is_alive, tasks.values()))


def test_a_second_ctrl_c_kills_tasks_and_their_children(tmp_path):
    job = shell_job(tmp_path, "trap '' TERM; sleep 600 & echo \"up as $!\"; wait")
    with Running("run", job, cwd=tmp_path) as run:
        child = pids(run, 1)["master-0"]
        run.process.send_signal(signal.SIGINT)
        run.expect("Ctrl-C again")
        run.process.send_signal(signal.SIGINT)
        assert run.finish() == 130
    wait_until(lambda: not is_alive(child), "the child to end")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a child of its parent's end")
def test_tasks_do_not_outlive_a_killed_qnd(tmp_path):
    with start_cluster(tmp_path) as run:
        tasks = pids(run)
    wait_until(lambda: not any(map(is_alive, tasks.values())), "the tasks to end")


def test_a_killed_qnd_leaves_no_scratch_folder(tmp_path):
    (temporary := tmp_path / "temporary").mkdir()
    job = shell_job(tmp_path, 'touch "$QND_SCRATCH/file"; echo "up as $$$$"; sleep 600')
    with Running("run", job, cwd=tmp_path, env=os.environ | {"TMPDIR": str(temporary)}) as run:
        pids(run, 1)
        assert list(temporary.glob("*/file"))
    wait_until(lambda: not os.listdir(temporary), "the folder to go", timeout=30)


# A wrapper, and children in its process group, in a group of their own and in a new session.
FAMILY = """child='echo "up as $$$$"; exec sleep 600'
    sh -c "$child" & timeout 600 sh -c "$child" & (setsid sh -c "$child" &)
    echo "up as $$$$"; until [ -e done ]; do sleep 0.05; done"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux hands orphans to an ancestor")
@pytest.mark.parametrize("ending", ["qnd is killed", "the task ends"])
def test_nothing_that_a_task_has_started_is_left(tmp_path, ending):
    with Running("run", shell_job(tmp_path, FAMILY), cwd=tmp_path) as run:
        family = {int(run.expect(r"up as (\d+)")[1]) for _ in range(4)}
        family |= {child.pid for child in psutil.Process(run.process.pid).children(recursive=True)}
        if ending == "the task ends":
            (tmp_path / "done").touch()
            assert run.finish() == 0
    wait_until(lambda: not any(map(is_alive, family)), "all to end", timeout=30)


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
@pytest.mark.thorough(after=1)
def test_long_lines_and_odd_bytes_hide_neither_progress_nor_the_error(tmp_path, encoding):
    program = r"""if True:
        import sys
        write = sys.stdout.buffer.write
        write(b"caf\xe9 \xff\0\n" + b"x" * 2**20 + b" qnd: step=7 checkpoint=7\n")
        if sys.argv[1] == "fail":
            write(b"ValueError: caf\xe9 " + b"y" * 2**20 + b"\n")
            sys.exit(3)
    """
    job = write_job(tmp_path, command=[sys.executable, "-c", program])
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONIOENCODING": encoding}}

    succeeded, failed = (qnd("run", job, "--", word, **options) for word in ("pass", "fail"))

    assert f"master-0 | {'x' * 2**20} qnd: step=7 checkpoint=7" in succeeded.stdout.splitlines()
    assert "demo succeeded: finished at step 7" in succeeded.stdout
    assert (failed.returncode, failed.stderr) == (1, "")
    assert "exited with code 3: ValueError: caf" in failed.stdout.splitlines()[-1][:200]


@pytest.mark.parametrize(
    ("victim", "replaced"),
    [("worker-0", {"worker-0"}), ("ps-0", {"ps-0", "master-0", "worker-0"})],
)
def test_a_killed_task_is_recovered(tmp_path, victim, replaced):
    with start_cluster(tmp_path) as run:
        os.kill(pids(run)[victim], signal.SIGKILL)
        run.expect(f"{victim} was killed by signal 9; restarting")
        assert set(pids(run, len(replaced))) == replaced
        (tmp_path / "done").touch()
        assert run.finish() == 0
    assert run.output.count("up as") == 3 + len(replaced)


def test_the_evaluator_is_waited_for(tmp_path):
    script = f"{ROLE}; [ $task = chief0 ] || until [ -e done ]; do echo waiting; sleep 0.1; done"
    with Running(
        "run", shell_job(tmp_path, script, evaluator={"replicas": 1}), cwd=tmp_path
    ) as run:
        for _ in range(5):
            run.expect("waiting")
        (tmp_path / "done").touch()
        assert run.finish() == 0


def test_each_task_gets_its_own_gpus_while_they_last(tmp_path):
    script = 'echo "[$CUDA_VISIBLE_DEVICES] [$QND_GPUS]"'
    job = shell_job(tmp_path, script, master={"gpus": 1}, worker={"replicas": 2, "gpus": 1})

    result = qnd("run", job, cwd=tmp_path, env=os.environ | {"CUDA_VISIBLE_DEVICES": "4,6"})

    lines = set(result.stdout.splitlines())
    assert {"master-0 | [4] [1]", "worker-0 | [6] [1]", "worker-1 | [] []"} <= lines
    assert "run on the CPU: worker-1" in result.stdout


SMI = """#!/bin/sh
[ "$1" = -L ] && cat <<END
GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-a)
  MIG 1g.5gb      Device  0: (UUID: MIG-b)
  MIG 1g.5gb      Device  1: (UUID: MIG-c)
GPU 1: NVIDIA A100-SXM4-40GB (UUID: GPU-d)
END
"""


@pytest.mark.parametrize(
    ("master", "options", "seen", "is_warned"),
    [
        ({}, [], "[]", True),
        ({}, ["--gpus=0"], "[]", False),
        ({}, ["--gpus=3"], "[MIG-b,MIG-c,GPU-d]", False),
        ({"resources": {"limits": {"nvidia.com/mig-1g.5gb": 1}}}, [], "[MIG-b]", False),
    ],
)
@pytest.mark.thorough(after=2)
def test_the_machines_gpus_are_given_or_mentioned(tmp_path, master, options, seen, is_warned):
    (tmp_path / "nvidia-smi").write_text(SMI)
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    env.pop("CUDA_VISIBLE_DEVICES", None)
    job = shell_job(tmp_path, 'echo "[$CUDA_VISIBLE_DEVICES]"', master=master)

    output = qnd("run", job, *options, cwd=tmp_path, env=env).stdout

    assert f"master-0 | {seen}" in output.splitlines()
    assert ("this machine has 3 GPUs, but the job asks for none" in output) == is_warned


def test_a_program_without_qnd_is_warned_of_its_open_ports(tmp_path):
    result = qnd("run", shell_job(tmp_path, "true", injectFlags=False, **CLUSTER), cwd=tmp_path)
    assert "warning: TensorFlow listens on all interfaces" in result.stdout


def test_tasks_know_the_output_and_who_leads_whatever_the_shell_says(tmp_path):
    script = 'echo "$QND_IS_LEADER" > "$QND_OUTPUT_DIR/$task"; [ $task = chief0 ] || touch done'
    job = shell_job(tmp_path, f"{ROLE}; {script}; {SERVE}", worker={"replicas": 1})
    stale = {"QND_OUTPUT_DIR": str(tmp_path), "QND_IS_LEADER": "1"}

    assert qnd("run", job, cwd=tmp_path, env=os.environ | stale).returncode == 0

    written = {path.name: path.read_text() for path in (tmp_path / "output/demo").glob("*0")}
    assert written == {"chief0": "1\n", "worker0": "0\n"}


def test_a_job_that_writes_nothing_leaves_no_folder_once_it_is_deleted(tmp_path):
    assert qnd("run", shell_job(tmp_path, "true"), cwd=tmp_path).returncode == 0
    assert qnd("delete", "--local", "demo", cwd=tmp_path).returncode == 0
    assert os.listdir(tmp_path / "output") == []
