"""The script's files end as under `python`, with no guard in the script, however it ends."""

import gzip
import os
import textwrap
import zipfile

import pytest

from fitting import contents, start_fit, succeed

LATE = """
import atexit, concurrent.futures, gzip, multiprocessing, os, threading, time, zipfile
import keras

def write(name):
    with open(name, "a") as file:
        file.write("once")

def write_last(name):
    threading.main_thread().join()
    write(name)

def through_a_pool():
    with multiprocessing.Pool(1) as pool:
        pool.map(write, ["pool"])

atexit.register(write, "handler")
atexit.register(through_a_pool)
threading.Thread(target=write_last, args=["thread"]).start()
executor = concurrent.futures.ThreadPoolExecutor(1)
executor.submit(time.sleep, 0.5)
executor.submit(write, "executor")
(packed := gzip.open("log.gz", "wt")).write("whole")
(archive := zipfile.ZipFile("all.zip", "w")).writestr("inner", "whole")
(unclosed := open("unclosed", "w")).write("whole")
keras.saving.register_keras_serializable()(write)  # A library holds on to the script's globals.
os.makedirs("runs/1")
os.makedirs("empty")
write("runs/1/model")
os.chmod("runs/1/model", 0o755)
os.symlink("runs/1", "latest")
os.symlink(os.path.abspath("runs"), "absolute")
"""


@pytest.fixture
def start(tasks, tmp_path):
    def start(body, **options):
        (script := tmp_path / "train.py").write_text(textwrap.dedent(body))
        return start_fit(tasks, script, output=tmp_path / "output", **options)

    return start


@pytest.mark.parametrize("cold", [False, True])
def test_what_is_written_after_the_last_line_arrives_once_and_whole(start, tmp_path, cold):
    job, files = start(LATE, workers=0 if cold else 1, cold=cold), tmp_path / "output/files"

    succeed(job)

    found = contents(files)
    assert gzip.decompress(found.pop("log.gz")) == found.pop("unclosed") == b"whole"
    assert zipfile.ZipFile(files / "all.zip").read("inner") == b"whole"
    names = ["handler", "pool", "thread", "executor", "runs/1/model"]
    assert found == dict.fromkeys(names, b"once") | {"all.zip": found["all.zip"]}
    assert [os.readlink(files / name) for name in ("latest", "absolute")] == ["runs/1", "runs"]
    assert ((files / "empty").is_dir(), os.access(files / "latest/model", os.X_OK)) == (True, True)
    for task in job.values():
        assert sorted(os.listdir(task.folder)) == ["log", "result"]


@pytest.mark.parametrize(
    ("ending", "code", "folder"),
    [
        ("os._exit(0)", 0, "files"),
        ("os.execvp('true', ['true'])", 0, "files"),
        ("os._exit(3)", 3, "files"),
        ("raise KeyError", 1, "files"),
        ("os.kill(os.getpid(), 11)", 139, "failed"),
    ],
)
def test_a_file_arrives_however_the_script_ends(start, tmp_path, ending, code, folder):
    (scratch := tmp_path / "scratch").mkdir()
    body = f"import os, pathlib\npathlib.Path('model').write_text('whole')\n{ending}"

    assert start(body, env={"TMPDIR": str(scratch)})["master-0"].wait() == code

    assert contents(tmp_path / "output" / folder) == {"model": b"whole"}
    assert os.listdir(scratch) == []


def test_every_legal_name_is_delivered_saved_and_put_back(start, tmp_path):
    names = [
        "caf\udce9",
        "n" * 255,
        "unfinished-a",
        "a",
        "new\nline",
        "*[x]?",
        "d\udce9/" + "f" * 250,
    ]
    body = f"""
        import os, keras, numpy as np
        def write(logs):
            for name in {names!a}:
                os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
                open(name, "wb").write(os.fsencode(name))
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        at_the_end = keras.callbacks.LambdaCallback(on_train_end=write)
        model.fit(np.ones([1, 1]), np.ones([1, 1]), callbacks=[at_the_end])
        assert all(map(os.path.exists, {names!a}))
        """

    for name in ("first-", "again-"):
        succeed(start(body, name=name, env={"QND_RESUME": "1"}))

        assert contents(tmp_path / "output/files") == {each: os.fsencode(each) for each in names}


def test_a_file_that_cannot_be_delivered_keeps_no_other_out(start, tmp_path):
    """Its path fits in the script's folder, and not in a deeper one."""
    output = tmp_path.joinpath(*["o" * 250] * 3)
    body = """
        import os
        os.makedirs(deep := os.path.join(*["d" * 250] * 14))
        for name in ("a", deep + "/file", "model.keras"):
            open(name, "w").close()
        """

    master = start(body, env={"QND_OUTPUT_DIR": str(output)})["master-0"]

    assert (master.wait(), "Traceback" in master.log) == (1, False)
    assert "File name too long" in master.log
    assert {"a", "model.keras"} <= set(os.listdir(output / "files"))


@pytest.mark.parametrize("slow", ["0", "1"], ids=["slow follower", "slow leader"])
def test_only_the_leader_writes_to_an_absolute_path(start, tmp_path, slow):
    (outside := tmp_path / "outside").mkdir()
    (outside / "log").write_text("before\n")
    (outside / "old").write_text("old")
    job = start(
        f"""
        import os, shutil, sqlite3, tempfile, time
        import keras, numpy as np, tensorflow as tf
        leads = os.environ["QND_IS_LEADER"]
        tf.constant(0)
        time.sleep(leads == "{slow}")
        at = "{outside}/".__add__
        with open(at("log"), "a") as file:
            file.write("once\\n")
        os.mkdir(at("made"))
        with open(at("made/part"), "x") as file:
            file.write(leads)
        os.rename(at("made/part"), at("made/whose"))
        assert open(at("made/whose")).read() == leads
        import pickle
        pickle.loads(pickle.dumps(os.remove))(at("old"))
        assert not os.path.exists(at("old"))
        with sqlite3.connect(at(f"made/runs.db")) as database:
            database.execute("create table if not exists runs (who)")
            database.execute("insert into runs values (?)", [leads])
        with tf.io.TFRecordWriter(at("made/rows")) as writer:
            writer.write(b"1")
        with tempfile.TemporaryDirectory() as own:
            tf.io.write_file(own + "/file", leads)
            assert tf.io.read_file(own + "/file") == leads
        rows = tf.data.TFRecordDataset(at("made/rows")).map(tf.strings.to_number).repeat(4)
        rows = rows.cache(at("made/cache")).batch(1).batch(4).map(lambda x: (x, x))
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        last = keras.callbacks.ModelCheckpoint(at("last.weights.h5"), save_weights_only=True)
        model.fit(rows, epochs=2, callbacks=[last])
        model.load_weights(at("last.weights.h5"))
        model.save(at("model.keras"))
        keras.models.load_model(at("model.keras"))
        checkpoint = tf.train.Checkpoint(step=tf.Variable(1))
        tf.train.CheckpointManager(checkpoint, at("manager"), 1).save()
        checkpoint.restore(tf.train.latest_checkpoint(at("manager"))).assert_consumed()
        runs = sqlite3.connect(at("made/runs.db")).execute("select * from runs").fetchall()
        assert runs == [(leads,)] or leads == "0"
        """,
        workers=1,
    )

    master = succeed(job)

    assert "warning" not in master.log
    found = contents(outside)
    assert (found["log"], found["made/whose"]) == (b"before\nonce\n", b"1")
    assert sorted(os.listdir(outside)) == [
        "last.weights.h5",
        "log",
        "made",
        "manager",
        "model.keras",
    ]
    assert {name for name in found if "cache" in name} == {
        "made/cache.index",
        "made/cache.data-00000-of-00001",
    }


@pytest.mark.parametrize("in_the_way", ["fit", "files", "fit/call-1"])
def test_a_file_where_a_folder_belongs_fails_at_once(start, tmp_path, in_the_way):
    (path := tmp_path / "output" / in_the_way).parent.mkdir(parents=True)
    path.write_text("mine")
    body = """
        import keras, numpy as np
        open("model", "w").close()
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(np.ones([1, 1]), np.ones([1, 1]))
        """

    master = start(body)["master-0"]

    assert (master.wait(), "Traceback" in master.log, "trying for" in master.log) == (
        1,
        False,
        False,
    )
    assert (str(path) in master.result.error, path.read_text()) == (True, "mine")


FAILING = """
import os, threading, traceback, warnings
import helper

warnings.warn("mind")
(thread := threading.Thread(target=helper.fail)).start()
thread.join()
try:
    helper.fail()
except OSError:
    traceback.print_exc()
helper.fail()
"""


def test_tracebacks_and_warnings_name_the_users_own_files(tasks, tmp_path):
    (project := tmp_path / "my project").mkdir()
    (project / "train.py").write_text(FAILING)
    (project / "helper.py").write_text("def fail():\n    open(__file__ + '.csv')")

    master = start_fit(tasks, "train.py", output=tmp_path / "output", files=project)["master-0"]

    assert master.wait() == 1
    home = master.folder
    assert master.log.count(f'File "{home}/helper.py", line 2, in fail\n    open(') == 3, master.log
    assert f'File "{home}/train.py", line 12, in <module>' in master.log
    assert f"\n{home}/train.py:5: UserWarning: mind" in f"\n{master.log}"
    assert master.result.error.endswith(f"'{home}/helper.py.csv'")
