"""An output's `logs/`: its bounds, its reader, and the keeper as a pod would run it."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import uuid
from datetime import UTC, datetime, timedelta

import pytest

from cluster import wait_until
from qnd_api.folders import DiskFolder
from qnd_api.task_logs import in_pods, writing
from qnd_api.task_logs.reading import KeptLine, KeptLogReader
from qnd_api.task_logs.segments import LogStream
from qnd_api.task_logs.writing import LogShipper, StreamWriter
from qnd_client.cluster import kept_logs

# So many that a segment has 8 KiB.
TASKS = 500


def writer_of(shipper, task="master-0"):
    return StreamWriter(shipper, LogStream.begin(task, 1, uuid.uuid4().hex), tasks=TASKS)


def texts(reader):
    return [line.text for lines in reader.new_lines().values() for line in lines]


def kept(folder):
    return texts(KeptLogReader(DiskFolder(folder)))


def test_a_reader_gets_each_line_once_while_segments_and_attempts_come(tmp_path):
    shipper = LogShipper(DiskFolder(tmp_path), pause=0, warn=pytest.fail)
    expected, found = [f"{number} é\r\0 " + "x" * (number % 90) for number in range(4000)], []

    def write():
        for start in range(0, len(expected), 1500):
            writer = writer_of(shipper)
            for text in expected[start : start + 1500]:
                writer.write(text)
        shipper.close(60)

    (thread := threading.Thread(target=write)).start()
    reader = KeptLogReader(DiskFolder(tmp_path))
    while thread.is_alive():
        found += texts(reader)

    assert found + texts(reader) == expected
    assert len(list(tmp_path.glob("logs/master-0/*"))) > 30


def test_the_size_is_bounded_over_all_attempts_and_what_is_left_out_is_said(tmp_path):
    (tmp_path / "logs/master-0").mkdir(parents=True)
    (own := tmp_path / "logs/master-0/mine.log").write_text("the program's own\n")
    for attempt in range(2):
        writer = writer_of(shipper := LogShipper(DiskFolder(tmp_path), pause=0, warn=pytest.fail))
        for number in range(500):
            writer.write(f"{attempt}-{number} " + "x" * 1000)
        writer.write("start" + "y" * 10**6 + "end")
        shipper.close(60)

    lines = kept(tmp_path)
    size = sum(path.stat().st_size for path in tmp_path.rglob("*line*.log"))
    assert (size * TASKS <= 256 << 20, own.exists()) == (True, True)
    assert (lines[0][:4], lines[-2][:6], lines[-1][:5], lines[-1][-3:]) == (
        "0-0 ",
        "1-499 ",
        "start",
        "end",
    )
    gap = next(index for index, text in enumerate(lines) if text.endswith("lines were not kept]"))
    assert lines[gap + 1].startswith(f"1-{lines[gap].split()[0][1:]} ")


class Stuck(DiskFolder):
    def __init__(self, root):
        super().__init__(root)
        self.freed = threading.Event()

    def grow(self, name, content):
        self.freed.wait()
        super().grow(name, content)


def test_a_stuck_output_holds_up_nobody_and_costs_only_the_noisiest_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MAX_WAITING_BYTES", 50_000)
    shipper = LogShipper(folder := Stuck(tmp_path), pause=0, warn=pytest.fail)
    noisy, quiet = writer_of(shipper), writer_of(shipper, "worker-0")
    quiet.write("last words")
    for number in range(300):
        noisy.write(f"{number} " + "x" * 1000)

    folder.freed.set()
    shipper.close(60)

    lines = kept(tmp_path)
    assert (lines[0][:2], lines[-2][:4], lines[-1]) == ("0 ", "299 ", "last words")
    assert len(lines) < 70


def test_an_output_that_cannot_be_written_is_only_warned_of(tmp_path):
    (tmp_path / "logs").touch()
    shipper = LogShipper(DiskFolder(tmp_path), pause=0, warn=(warnings := []).append)
    writer_of(shipper).write("a")
    shipper.close(60)
    assert "Not a directory" in warnings[0]


@pytest.fixture
def start(tmp_path):
    started = []

    def keeper(*command, secret="s", **settings):
        settings = {
            "task": "master-0",
            "attempt": 1,
            "tasks": 2,
            "output": str(tmp_path),
        } | settings
        env = {"QND_LOGS": json.dumps(settings), "QND_POD_UID": uuid.uuid4().hex}
        env |= {"QND_ATTEMPT_ID": "job-1", "QND_SECRET": secret}
        argv = [sys.executable, *in_pods.keeping(command)[1:]]
        started.append(
            subprocess.Popen(
                argv,
                env=os.environ | env,
                stdout=subprocess.PIPE,
                text=True,
                start_new_session=True,
            )
        )
        return started[-1]

    yield keeper
    for process in started:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        process.stdout.close()


@pytest.mark.parametrize(
    ("command", "code", "lines"),
    [
        (
            ["sh", "-c", "seq 20000; printf last >&2; kill -9 $$"],
            137,
            [*map(str, range(1, 20001)), "last"],
        ),
        (["sh", "-c", "sleep 600 & echo left; exit 3"], 3, ["left"]),
        (["sh", "-c", "yes | head -1"], 0, ["y"]),
    ],
    ids=["killed", "with a child", "with a broken pipe"],
)
def test_the_keeper_ends_as_its_task_and_has_all_its_lines(start, tmp_path, command, code, lines):
    process = start(*command)
    assert (process.communicate()[0].splitlines(), process.returncode) == (lines, code)
    assert kept(tmp_path) == lines


def test_the_keeper_says_which_program_the_image_lacks(start):
    process = start("no-such-program")
    assert ("has no no-such-program" in process.communicate()[0], process.returncode) == (True, 128)


def test_an_image_without_the_keeper_runs_the_command_itself(tmp_path):
    argv = [sys.executable, "-I", "-S", *in_pods.keeping(["sh", "-c", "exit 3"])[1:]]
    assert subprocess.run(argv, cwd=tmp_path).returncode == 3


def test_a_worker_reaches_the_output_through_each_leader_and_a_stranger_does_not(start, tmp_path):
    serve = """trap 'echo stopped; exit 143' TERM; trap 'echo again' USR1
        echo up; while :; do sleep 0.05; done"""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        address = holder.getsockname()
        far = {"output": str(tmp_path / "unmounted"), "leader": address}
        worker = start("sh", "-c", serve, task="worker-0", **far)
        stranger = start(
            "sh", "-c", "echo stranger; sleep 600", task="worker-1", secret="other", **far
        )
        assert (worker.stdout.readline(), stranger.stdout.readline()) == ("up\n", "stranger\n")
        first = start("sleep", "600", listens=address, others=1)
        wait_until(lambda: kept(tmp_path), "the worker's line")
        os.killpg(first.pid, signal.SIGKILL)
        first.wait()
        worker.send_signal(signal.SIGUSR1)
        start("sleep", "600", listens=address, others=1)
        wait_until(lambda: "again" in kept(tmp_path), "the next leader")
        worker.terminate()

        assert worker.wait() == 143
    wait_until(lambda: kept(tmp_path) == ["up", "again", "stopped"], "the last line")


def test_a_leader_that_ends_at_once_waits_for_a_worker_to_find_it(start, tmp_path):
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        leader = start("echo", "first", listens=holder.getsockname(), others=1)
        assert leader.stdout.readline() == "first\n"
        start("echo", "second", task="worker-0", output="unmounted", leader=holder.getsockname())
        leader.wait()
    assert kept(tmp_path) == ["first", "second"]


NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)


@pytest.mark.parametrize(
    ("second", "text", "count", "first_unshown"),
    [
        (0.3, "same", 2, 3),  # By its number, though the next one is closer in time.
        (0.11, "same", 1, 3),  # After a --tail.
        (9.001, "same", 1, 6),
        (-1, None, 0, 1),
        (5, None, 0, 5),
    ],
)
def test_a_followed_log_goes_on_in_the_kept_one(second, text, count, first_unshown):
    story = [(0, "a"), (0.1, "same"), (0.2, "same"), (3, "b"), (9, "same"), (9.5, "c")]
    lines = [KeptLine(NOON + timedelta(seconds=s), n, t) for n, (s, t) in enumerate(story, 1)]
    shown = kept_logs.Shown(NOON + timedelta(seconds=second), text, count)
    assert kept_logs.after(lines, shown)[0].number == first_unshown
