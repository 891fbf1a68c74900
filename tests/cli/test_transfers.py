"""The scripts of push and pull, run here by both shells and sets of tools that helper pods have."""

import contextlib
import json
import os
import selectors
import shutil
import signal
import subprocess
import sys
import threading

import pytest

from cluster import wait_until
from qnd_api.errors import Error
from qnd_api.kube.protocol import ApiError
from qnd_client.files import files_in
from qnd_client.transfer import batching, snapshot
from qnd_client.transfer.claim_upload import upload
from qnd_client.transfer.destination import destination
from qnd_client.transfer.download import download
from qnd_client.transfer.remote_shell import Exec

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="pods have Linux's /proc")

ODD_NAMES = ["-rf", "a b/'c' $(d)", "new\nline", "back\\tslash", "*", "caf\udce9", "é" * 80, "a|b"]


class Pipes:
    """A process in place of a pod's `exec`. Its connection breaks after `limit` bytes."""

    def __init__(self, process, limit):
        self.process, self.left = process, limit

    def send(self, _, data):
        passed, self.left = data[: max(0, self.left)], self.left - len(data)
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(passed)
            self.process.stdin.flush()
            return self.left >= 0
        return False

    def __iter__(self):
        with selectors.DefaultSelector() as selector:
            selector.register(self.process.stdout, selectors.EVENT_READ, 1)
            selector.register(self.process.stderr, selectors.EVENT_READ, 2)
            while selector.get_map() and self.left >= 0:
                key = selector.select()[0][0]
                if data := os.read(key.fd, 65536):
                    self.left -= len(data)
                    yield key.data, data
                else:
                    selector.unregister(key.fileobj)
        if self.left >= 0:
            status = "Failure" if self.process.wait() else "Success"
            yield 3, json.dumps({"status": status, "message": "it failed"}).encode()

    def close(self):
        for pipe in (self.process.stdin, self.process.stdout, self.process.stderr):
            with contextlib.suppress(BrokenPipeError):
                pipe.close()
        self.process.wait()


class LocalHelper:
    name = "qnd-files-own"

    def __init__(self, folder, env):
        self.folder, self.root, self.env = folder, str(folder), env
        self.groups, self.limit = [], lambda: 2**60

    def start(self, script):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = subprocess.Popen(["sh", "-c", script], env=self.env, process_group=0, **pipes)
        self.groups.append(process.pid)
        return Exec(Pipes(process, self.limit()))

    def living(self):
        return {self.name, "qnd-files-busy"}

    def push(self, folder):
        return upload(self, list(files_in(folder)), lambda _: None)

    def pull(self, folder, *, report=lambda *_: None, is_running=False, keeps_old=False):
        with destination(folder, "job", keeps_old=keeps_old) as target:
            return download(self, "", target, report, is_running=is_running)


@pytest.fixture(params=["gnu", "busybox"])
def helper(request, tmp_path, monkeypatch):
    env = dict(os.environ)
    if request.param == "busybox":
        if not shutil.which("busybox"):
            pytest.skip("needs busybox")
        (tmp_path / "bin").mkdir()
        subprocess.check_call([shutil.which("busybox"), "--install", "-s", tmp_path / "bin"])
        env["PATH"] = str(tmp_path / "bin")
    monkeypatch.setattr(batching, "_PAUSES", (0,))
    (tmp_path / "claim").mkdir()
    helper = LocalHelper(tmp_path / "claim", env)
    yield helper
    for group in helper.groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(group, signal.SIGKILL)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def read(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("held", [0, 200])
def test_any_name_goes_there_and_back(helper, tmp_path, monkeypatch, capsys, held):
    monkeypatch.setattr(batching, "BATCH_FILES", 4)
    monkeypatch.setattr(snapshot, "MAX_HELD", held)
    files = {name: os.urandom(size * 256) for size, name in enumerate(ODD_NAMES)}
    files["unfinished-business"] = b"kept, since no job is running"

    assert helper.push(write(tmp_path / "data", files)) is None
    helper.pull(tmp_path / "back")

    assert read(helper.folder) == read(tmp_path / "back") == files
    assert capsys.readouterr().err == ""


# In a header, in a file, between two files, before the moves, and in them.
@pytest.mark.parametrize("limit", [1000, 3000, 512 + 4096, 2 * (512 + 4096), 2 * 4608 + 512 + 20])
def test_a_push_that_is_cut_leaves_the_old_files_and_nothing_else(helper, tmp_path, limit):
    old = {"a": b"old", "b": b"old"}
    write(helper.folder, old)
    helper.limit = lambda: limit

    with pytest.raises(ApiError):
        helper.push(write(tmp_path / "data", dict.fromkeys(old, b"n" * 4096)))

    assert read(helper.folder) == old
    assert sorted(os.listdir(helper.folder)) == ["a", "b"]


def test_a_push_removes_what_dead_helpers_have_left(helper, tmp_path):
    write(helper.folder, {".qnd-push-qnd-files-dead/x": b"", ".qnd-push-qnd-files-busy/x": b""})
    helper.push(write(tmp_path / "data", {"a": b""}))
    assert sorted(os.listdir(helper.folder)) == [".qnd-push-qnd-files-busy", "a"]


def test_a_push_onto_a_folder_says_so(helper, tmp_path):
    write(helper.folder, {"a/kept": b"old"})
    assert "irectory" in helper.push(write(tmp_path / "data", {"a": b"new"}))
    assert read(helper.folder) == {"a/kept": b"old"}


def test_a_pull_that_is_cut_leaves_the_old_files_and_nothing_else(helper, tmp_path):
    write(helper.folder, {"a": bytes(500_000)})
    folder = write(tmp_path / "model", {"a": b"old", ".qnd-pull-job/of-a-killed-pull": b""})
    helper.limit = lambda: 100_000

    with pytest.raises(ApiError):
        helper.pull(folder)

    assert (os.listdir(folder), read(folder)) == (["a"], {"a": b"old"})


@pytest.mark.parametrize("held", [0, 200])
def test_a_pull_brings_links_and_names_what_it_skips(helper, tmp_path, monkeypatch, capsys, held):
    monkeypatch.setattr(snapshot, "MAX_HELD", held)
    write(helper.folder, {"last": b"weights", "unfinished-model": b"", "lost+found/x": b""})
    (helper.folder / "empty").mkdir()
    (helper.folder / "best").hardlink_to(helper.folder / "last")
    (helper.folder / "latest").symlink_to("last")
    (helper.folder / "away").symlink_to("../elsewhere")

    assert helper.pull(tmp_path / "model", is_running=True).files == 2

    assert read(tmp_path / "model") == dict.fromkeys(["best", "last", "latest"], b"weights")
    assert (tmp_path / "model/latest").is_symlink()
    assert (tmp_path / "model/empty").is_dir()
    assert capsys.readouterr().err.splitlines() == [
        "warning: skipped, as links that lead elsewhere or as devices: 'away'",
        "warning: skipped, as the job has not finished them: 'unfinished-model'",
    ]


def test_a_pull_names_what_went_or_changed_under_it(helper, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(batching, "BATCH_FILES", 1)
    monkeypatch.setattr(snapshot, "MAX_HELD", 1)
    write(helper.folder, dict.fromkeys(["a", "grows", "pruned", "z.index"], b"1"))

    def meddle(*_):
        (helper.folder / "pruned").unlink(missing_ok=True)
        (helper.folder / "z.index").unlink(missing_ok=True)
        (helper.folder / "grows").write_bytes(b"12")

    helper.pull(tmp_path / "model", report=meddle)

    assert sorted(read(tmp_path / "model")) == ["a", "grows", "z.index"]
    removed, changed = capsys.readouterr().err.splitlines()
    assert removed.endswith("removed by the job before they could be pulled: 'pruned'")
    assert changed.endswith("perhaps not whole: 'grows'")


def test_a_pull_of_a_folder_that_cannot_be_listed_fails(helper, tmp_path):
    helper.folder.rmdir()
    with pytest.raises(Error, match="perhaps not all"):
        helper.pull(tmp_path / "model")


def test_a_pull_brings_a_whole_checkpoint_though_each_is_pruned_meanwhile(
    helper, tmp_path, monkeypatch
):
    monkeypatch.setattr(batching, "BATCH_FILES", 1)
    folder, steps, done = helper.folder, [], threading.Event()
    suffixes = [".data-00000-of-00001", ".index"]

    def train():
        while not (steps and done.wait(0.5)):
            step = len(steps)
            for name in [*(f"model.ckpt-{step}{suffix}" for suffix in suffixes), "checkpoint"]:
                (folder / f"unfinished-{name}").write_text(str(step))
                (folder / f"unfinished-{name}").rename(folder / name)
            for suffix in reversed(suffixes):
                (folder / f"model.ckpt-{step - 1}{suffix}").unlink(missing_ok=True)
            steps.append(step)

    def be_slow(*_):
        count = len(steps)
        wait_until(lambda: len(steps) > count, "another save")

    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        wait_until(lambda: steps, "a save")
        helper.pull(tmp_path / "model", report=be_slow, is_running=True)
    finally:
        done.set()
        trainer.join()

    pulled = read(tmp_path / "model")
    step = pulled["checkpoint"]
    assert [pulled[f"model.ckpt-{int(step)}{suffix}"] for suffix in suffixes] == [step, step]


def place(folder, names, **options):
    with destination(folder, "job", **options) as target:
        for name in names:
            (part := target.new_part()).write_text("x")
            yield target.place(part, name)


def test_a_pull_writes_nothing_outside_its_folder(tmp_path):
    folder, outside = tmp_path / "model", write(tmp_path / "outside", {"kept": b"mine"})
    folder.mkdir()
    (folder / "door").symlink_to(outside)
    (folder / "alias").symlink_to(outside / "kept")
    names = ["../outside/a", f"{outside}/b", "door/c", "..", "alias", "./eval/e"]

    assert list(place(folder, names, keeps_old=False)) == [False] * 4 + [True] * 2

    assert read(outside) == {"kept": b"mine"}
    assert [(folder / name).read_text() for name in ("alias", "eval/e")] == ["x"] * 2


def test_a_pull_of_a_scripts_files_loses_none_of_the_users(tmp_path, capsys):
    mine = {"model.keras": b"mine", "model.old1.keras": b"older", "same.txt": b"x"}

    assert all(place(write(tmp_path, mine), ["./model.keras", "./same.txt"], keeps_old=True))

    assert read(tmp_path) == mine | {"model.keras": b"x", "model.old2.keras": b"mine"}
    (warning,) = capsys.readouterr().err.splitlines()
    assert "model.keras was there already, and differs: it is now model.old2.keras" in warning
