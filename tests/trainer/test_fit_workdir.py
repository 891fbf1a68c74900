"""A task's private view of the working directory, on real folders."""

import json
import multiprocessing
import os
import resource
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import uuid
from contextlib import chdir, closing, contextmanager
from pathlib import Path
from unittest import mock

import h5py
import pytest
import tensorflow as tf

from qnd.fit.workdir import blobs, overlay, write_hooks
from qnd.fit.workdir.workspace import Workspace
from qnd.process.errors import DiskFullError, StorageError
from qnd.storage import background, files

LARGE = "x" * 9000


def write(path, text="new"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def workspace_for(output):
    return Workspace(output, tempfile.mkdtemp(prefix="qnd-scratch-", dir=Path.cwd().parent))


@contextmanager
def entered(workspace):
    with chdir("."), mock.patch.object(write_hooks, "_overlay", None):
        workspace.enter()
        yield


def contents(folder):
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_text("latin-1") for path in found}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(overlay, "LARGEST_COPY", 100)
    monkeypatch.setattr(overlay, "MOST_ENTRIES", 4)
    for module in (blobs, files):
        monkeypatch.setattr(module, "PIECE_BYTES", 4000)
    folder = tmp_path / "project"
    write(folder / "small.txt", "old")
    write(folder / "large.txt", LARGE)
    write(folder / "notes/a.txt", "old")
    for index in range(5):
        write(folder / f"data/cats/{index}.txt", "cat")
    with h5py.File(folder / "large.h5", "w") as file:
        file["old"] = 1
    with closing(sqlite3.connect(folder / "large.db")) as database:
        database.execute("create table old (x)")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def output(tmp_path):
    return tmp_path / "output"


@pytest.fixture
def leader(output):
    return workspace_for(str(output))


def append(path, opener=open):
    with opener(path, "a") as file:
        file.write("!")


def add_to_h5():
    with h5py.File("large.h5", "a") as file:
        file["new"] = file["old"][()]


def add_to_database():
    with closing(sqlite3.connect("large.db")) as database:
        database.execute("create table new as select * from old")


def write_from_within():
    os.chdir("data/cats")
    write("new.txt")


def write_through_own_link():
    os.symlink("data/cats", "latest")
    write("latest/0.txt")


def run_a_helper():
    subprocess.run(["sh"], input=b"echo a >large.txt; echo b >data/cats/0.txt", check=True)


def open_in_a_child():
    child = multiprocessing.get_context("fork").Process(target=open, args=("large.txt", "r+"))
    child.start()
    child.join()
    assert not Path("large.txt").is_symlink()


WRITES = {
    "small": (lambda: append("small.txt"), {"small.txt": "old!"}),
    "large": (lambda: append("large.txt"), {"large.txt": LARGE + "!"}),
    "emptied": (lambda: write("large.txt"), {"large.txt": "new"}),
    "only opened": (lambda: Path("large.txt").open("r+").close(), {}),
    "gfile": (lambda: append("large.txt", tf.io.gfile.GFile), {"large.txt": LARGE + "!"}),
    "records": (lambda: tf.io.TFRecordWriter("data/r").close(), {"data/r": ""}),
    "h5": (add_to_h5, {"large.h5"}),
    "sqlite": (add_to_database, {"large.db"}),
    "new in linked": (lambda: write("data/dogs/0.txt"), {"data/dogs/0.txt": "new"}),
    "old in linked": (lambda: append("data/cats/0.txt"), {"data/cats/0.txt": "cat!"}),
    "chdir": (write_from_within, {"data/cats/new.txt": "new"}),
    "own link": (write_through_own_link, {"data/cats/0.txt": "new"}),
    "from above": (lambda: write("../project/large.txt"), {"large.txt": "new"}),
    "rename": (lambda: os.rename("data/cats/0.txt", "moved"), {"moved": "cat"}),
    "rename folder": (lambda: os.rename("data", "d"), {f"d/cats/{i}.txt" for i in range(5)}),
    "remove": (lambda: os.remove("data/cats/0.txt"), {}),
    "rmtree": (lambda: shutil.rmtree("data"), {}),
    "gfile rmtree": (lambda: tf.io.gfile.rmtree("data"), {}),
    "program": (lambda: os.system("echo ! >>large.txt"), {"large.txt": LARGE + "!\n"}),
    "program that names nothing": (run_a_helper, {"large.txt": "a\n", "data/cats/0.txt": "b\n"}),
    "forked child": (open_in_a_child, {}),
    "bytecode": (lambda: write("data/__pycache__/a.pyc"), {}),
}


@pytest.mark.parametrize(("act", "published"), WRITES.values(), ids=WRITES)
def test_a_write_reaches_the_output_and_not_the_users_folder(
    project, output, leader, act, published
):
    before = contents(project)
    with entered(leader):
        assert Path("data").is_symlink()
        assert Path("large.txt").is_symlink()
        act()
        leader.publish()

    assert contents(project) == before
    found = contents(output / "files")
    assert (found if isinstance(published, dict) else set(found)) == published


@pytest.mark.parametrize(
    "walk",
    [
        lambda: [name for _, _, names in os.walk(".") for name in names],
        lambda: [path.name for path in Path().rglob("*.txt")],
        lambda: [path.name for path in Path().glob("**/*.txt")],
    ],
)
def test_a_walk_finds_what_is_in_a_linked_folder(leader, walk):
    expected = sorted(walk())
    with entered(leader):
        assert sorted(walk()) == expected


@pytest.mark.parametrize("leads", [True, False])
def test_what_lies_above_is_read_and_only_the_leader_adds_to_it(tmp_path, output, leads):
    write(tmp_path / "beside/a.txt", "beside")
    with entered(own := workspace_for(str(output) if leads else None)):
        write("../results/b.txt", Path("../beside/a.txt").read_text())
    if leads:
        own.deliver_strays()

    assert contents(tmp_path / "results") == ({"b.txt": "beside"} if leads else {})


def test_an_output_in_the_working_directory_stays_the_real_one(project):
    write("runs/first/old.txt", "old")
    workspace = workspace_for("runs/first")
    with entered(workspace):
        write("runs/first/direct.txt")
        write("model.txt")
        workspace.publish()

    assert set(contents(project / "runs/first")) == {"old.txt", "direct.txt", "files/model.txt"}


def test_a_script_finds_itself_in_the_view_and_its_libraries_where_they_are(project, leader):
    write("env/pyvenv.cfg")
    with entered(leader):
        script = Path(leader.path_of("data/cats/0.txt"))
        assert script.resolve() == Path.cwd() / "data/cats/0.txt"
        assert leader.path_of(str(project)) == leader.path_of("") == os.getcwd()
        assert leader.path_of("env/lib") == str(project / "env/lib")
        assert leader.path_of("../other") == str(project.parent / "other")
        assert not leader.stamps()


def test_publishing_follows_the_script_and_spares_an_earlier_runs_files(output, leader):
    for name in ("earlier", "was_file", "was_folder/a"):
        write(output / "files" / name, "earlier")
    with entered(leader):
        for name in ("same", "changed", "gone/a", "was_file/a", "was_folder"):
            write(name, "one")
        leader.publish()
        write(output / "files/same", "not sent again")
        write("changed", "two")
        shutil.rmtree("gone")
        leader.publish()

    assert contents(output / "files") == {
        "earlier": "earlier",
        "same": "not sent again",
        "changed": "two",
        "was_file/a": "one",
        "was_folder": "one",
    }
    assert not (output / "files/gone").exists()


@pytest.mark.parametrize("remote", [False, True])
def test_every_task_gets_back_what_was_kept(output, remote):
    folder = f"ram://{uuid.uuid4().hex}" if remote else str(output)
    first = workspace_for(folder)
    with entered(first):
        write("before.txt")
        mark = first.mark()
        write("deep/model", LARGE)
        write("empty", "")
        os.remove("before.txt")
        os.remove("data/cats/0.txt")
        manifest = json.loads(json.dumps(first.keep(mark, first.blobs)))
        first.publish()
        expected = contents(".")
    assert set(manifest) == {"deep/model", "empty", "before.txt", "data/cats/0.txt"}
    assert tf.io.gfile.stat(f"{folder}/files/deep/model").length == len(LARGE)

    second, follower = workspace_for(folder), workspace_for(None)
    with entered(second):
        mark = second.mark()
        second.restore(manifest)
        assert second.keep(mark, second.spool) == manifest
        assert contents(".") == expected
    assert list(map(len, second.blobs.read(manifest["deep/model"], "it"))) == [4000, 4000, 1000]
    shutil.copytree(second.spool.folder, follower.spool.folder)
    with entered(follower):
        follower.restore(manifest)
        assert contents(".") == expected


@pytest.mark.parametrize("remote", [False, True])
def test_a_file_that_an_earlier_attempt_delivered_goes_once_the_script_removes_it(output, remote):
    folder = f"ram://{uuid.uuid4().hex}" if remote else str(output)
    first, second = workspace_for(folder), workspace_for(folder)
    with entered(first):
        write("epoch-1")
        write("kept")
        manifest = first.keep({}, first.blobs)
        first.publish()

    with entered(second):
        second.restore(manifest)
        os.rename("epoch-1", "epoch-2")
        second.publish()

    background.wait()
    assert sorted(tf.io.gfile.listdir(f"{folder}/files")) == ["epoch-2", "kept"]


def rotate_checkpoints():
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(), "old", max_to_keep=1)
    manager.save(1)
    yield
    manager.save(2)


def write_then(remove):
    def script():
        write("old/ckpt-1.index")
        yield
        remove()

    return script


REMOVALS = {
    "remove": write_then(lambda: os.remove("old/ckpt-1.index")),
    "rename": write_then(lambda: os.rename("old", "new")),
    "rmtree": write_then(lambda: shutil.rmtree("old")),
    "gfile": write_then(lambda: tf.io.gfile.rmtree("old")),
    "CheckpointManager": rotate_checkpoints,
}


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("how", REMOVALS)
def test_so_does_one_that_it_makes_again_and_removes_between_two_saves(output, remote, how):
    folder = f"ram://{uuid.uuid4().hex}" if remote else str(output)
    first, second = workspace_for(folder), workspace_for(folder)
    with entered(first):
        write("old/only-copy")
        next(REMOVALS[how]())
        first.publish()
    background.wait()
    assert "ckpt-1.index" in files.names(f"{folder}/files/old")

    with entered(second):
        list(REMOVALS[how]())
        with pytest.raises(FileNotFoundError):
            os.remove("old/only-copy")
        own = set(map(str, Path("old").glob("*")))
        second.publish()

    background.wait()
    assert {f"old/{name}" for name in files.names(f"{folder}/files/old")} == {"old/only-copy", *own}


def test_a_save_whose_files_were_not_delivered_names_what_had_been_removed(output):
    first, second = workspace_for(str(output)), workspace_for(str(output))
    with entered(first):
        mark = first.mark()
        write("epoch-1")
        first.publish()
        os.rename("epoch-1", "epoch-2")
        manifest = first.keep(mark, first.blobs)
        assert first.keep(first.mark(), first.blobs) == {}

    with entered(second):
        second.restore(manifest)
        second.publish()

    assert contents(output / "files") == {"epoch-2": "new"}


def test_a_folder_that_has_taken_a_removed_files_name_stays_in_a_store():
    folder = f"ram://{uuid.uuid4().hex}"
    child = workspace_for(folder)
    parent = Workspace(folder, child.scratch)
    with entered(child):
        write("model")
        os.remove("model")
        write("model/weights")
        child.publish()

    parent.publisher.take_over()
    parent.publisher.publish(parent.changes(), is_last=True)

    assert files.read_bytes(f"{folder}/files/model/weights") == b"new"


def test_a_log_that_is_held_open_goes_on_where_it_was(output):
    first, second = workspace_for(str(output)), workspace_for(str(output))
    with entered(first), open("log", "w") as log:
        log.write("header\n1\n")
        manifest = first.keep({}, first.blobs)
    with entered(second):
        with open("log", "w") as log:
            log.write("header\n")
            second.restore(manifest)
            log.write("2\n")
        assert Path("log").read_text() == "header\n1\n2\n"


def test_a_content_is_stored_once_and_until_nothing_names_it(output, leader):
    stored = output / "fit/blobs"
    with entered(leader):
        write("a", "one")
        old = leader.keep({}, leader.blobs)
        inode = (stored / old["a"]).stat().st_ino
        write("b", "one")
        assert leader.keep({}, leader.blobs) == {"a": old["a"], "b": old["a"]}
        assert (stored / old["a"]).stat().st_ino == inode
        write("a", "two")
        leader.blobs.keep_only([leader.keep({}, leader.blobs)["a"]])
        assert list(contents(stored).values()) == ["two"]
        leader.keep({}, leader.blobs)
        assert sorted(contents(stored).values()) == ["one", "two"]


@pytest.mark.parametrize("damage", [os.remove, lambda path: write(path, "bad")])
def test_a_damaged_copy_is_named(output, leader, damage):
    with entered(leader):
        write("model")
        manifest = leader.keep({}, leader.blobs)
        damage(output / "fit/blobs" / manifest["model"])
        with pytest.raises(StorageError, match="saved copy of model is missing or damaged"):
            leader.restore(manifest)


def test_a_full_disk_is_explained_and_spares_the_last_version(output, leader):
    with entered(leader):
        write("model", "one")
        leader.publish()
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        write("model", LARGE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(LARGE) // 2, limits[1]))
        try:
            with pytest.raises(DiskFullError, match="deliver model"):
                leader.publish()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(output / "files") == {"model": "one"}


@pytest.mark.thorough
def test_tensorflow_can_still_be_configured_afterwards(output):
    program = f"""
import tensorflow as tf
from qnd.fit.workdir.workspace import Workspace
import tempfile
workspace = Workspace({str(output)!r}, tempfile.mkdtemp(dir={str(output.parent)!r}))
workspace.enter()
open("model", "w").write("new")
workspace.restore(workspace.keep({{}}, workspace.blobs))
workspace.publish()
tf.config.threading.set_inter_op_parallelism_threads(3)
tf.function(lambda: tf.io.write_file("data/traced", "new") and None)()
import tensorflow.summary
tensorflow.summary.create_file_writer("data/cats").close()
assert len(workspace.stamps()) == 3
"""
    subprocess.run([sys.executable, "-c", program], check=True)
