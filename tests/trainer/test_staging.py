"""Saves in the background, whose files qnd writes itself. TensorFlow's own are the judge."""

import ctypes
import errno
import mmap
import os
import queue
import resource
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import qnd
from qnd.contracts.engine import Snapshot
from qnd.keras_model import state
from qnd.process.errors import DiskFullError, NanError
from qnd.runtime import memory
from qnd.storage import integrity, saving, staging
from qnd.storage.checkpoints import Checkpoints
from qnd.storage.staging import StagingBuffer
from qnd.training import actions
from training import run_in_process, weights

RNG = np.random.default_rng(0)
# Over two of the pieces that are copied, and no whole number of pages.
LARGE = RNG.random(17_000_001, np.float32)
VALUES = {
    "large": LARGE,
    "step": np.int64(7),
    "flags": np.array([True, False, True]),
    "half": np.float16([[1, -np.inf, 3]]),
    "brain": tf.constant([1, 2, 3], tf.bfloat16),
    "none": np.zeros([0, 3], "f"),
    "gr\u00f6\u00dfe/" + "long" * 50: np.complex64([1j]),
    "record": b"{}\0" * 10_000,
    "words": np.array([[b"", b"a\0"], [b"\xff" * 127, b"b" * 128]], object),
    "no words": tf.zeros([0], tf.string),
}


def staged(values, buffer=None, is_read_soon=False):
    snapshot = Snapshot(write=None, values=values)
    return (buffer or StagingBuffer()).stage(snapshot, is_read_soon=is_read_soon)


def content(prefix):
    reader = tf.compat.v1.train.NewCheckpointReader(str(prefix))
    return {
        name: tf.io.serialize_tensor(tf.constant(reader.get_tensor(name), dtype)).numpy()
        for name, dtype in reader.get_variable_to_dtype_map().items()
    }


def check_is_as_tensorflows(prefix, values, folder):
    state.write(values, theirs := f"{folder}/theirs")
    assert content(prefix) == content(theirs)
    sizes = {tf.io.gfile.stat(f"{x}.data-00000-of-00001").length for x in (prefix, theirs)}
    assert len(sizes) == 1


@pytest.mark.parametrize("way", ["direct", "cached", "refused", "ram://"])
def test_tensorflow_reads_every_kind_of_value(tmp_path, monkeypatch, way):
    def refuse(*_):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    prefix = "ram://staged" if way == "ram://" else f"{tmp_path}/ours"
    snapshot = staged(VALUES, is_read_soon=way == "cached")
    with monkeypatch.context() as patch:
        if way == "refused":
            patch.setattr(os, "open", refuse)
        snapshot.write(prefix)

    check_is_as_tensorflows(prefix, VALUES, tmp_path)
    assert snapshot.nan_variable() is None


SHAPES = arrays.array_shapes(min_dims=0, min_side=0)
NUMBERS = arrays.arrays(st.sampled_from(["?", "i1", "u2", "i4", "i8", "f2", "f4", "f8"]), SHAPES)
TEXTS = st.lists(st.binary(max_size=300)).map(lambda x: tf.constant(x, tf.string))
NAMES = st.text(st.characters(min_codepoint=32, max_codepoint=0x3000), min_size=1)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.dictionaries(NAMES, NUMBERS | TEXTS), min_size=2, max_size=2))
def test_a_buffer_keeps_nothing_of_the_save_before(tmp_path_factory, saves):
    folder, buffer = tmp_path_factory.mktemp("saves"), StagingBuffer()
    for values in saves:
        staged(values := values | {state.STEP: np.int64(1)}, buffer).write(f"{folder}/ours")
        buffer.release()
        check_is_as_tensorflows(folder / "ours", values, folder)


def resident_share(memory):
    pages = np.zeros(-(-len(memory) // mmap.PAGESIZE), np.uint8)
    assert not ctypes.CDLL(None).mincore(memory.ctypes, ctypes.c_size_t(len(memory)), pages.ctypes)
    return (pages & 1).mean()


def test_the_first_save_finds_its_memory_ready():
    buffer = StagingBuffer()
    buffer.reserve(LARGE.nbytes)
    buffer._reserving.join()

    assert resident_share(reserved := buffer._pages_for(LARGE.nbytes)) > 0.5
    staged(VALUES, buffer)
    assert LARGE[:1000].tobytes() in reserved[: 1 << 20].tobytes()


def test_a_save_that_comes_while_its_memory_is_taken_is_whole(tmp_path, monkeypatch):
    buffer, pieces, has_begun = StagingBuffer(), staging._pieces, threading.Event()

    def held_up(content, *size):
        for number, piece in enumerate(pieces(content, *size)):
            if number and threading.current_thread() is buffer._reserving:
                has_begun.set()
                assert buffer._stops_reserving.wait(60)
            yield piece

    monkeypatch.setattr(staging, "_pieces", held_up)
    buffer.reserve(LARGE.nbytes)
    assert has_begun.wait(60)
    snapshot = staged(VALUES, buffer)

    assert not buffer._reserving.is_alive()
    snapshot.write(f"{tmp_path}/ours")
    check_is_as_tensorflows(tmp_path / "ours", VALUES, tmp_path)


def test_a_byte_that_changes_on_the_disk_is_found(tmp_path):
    staged(VALUES).write(prefix := f"{tmp_path}/model.ckpt-1")
    assert integrity.find_damage(prefix) is None

    with open(f"{prefix}.data-00000-of-00001", "r+b") as file:
        file.seek(LARGE.nbytes)
        file.write(b"odd")

    assert "hecksum" in integrity.find_damage(prefix)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float32, tf.float64])
def test_a_nan_is_never_committed(tmp_path, dtype):
    poisoned = tf.cast(np.append(LARGE[:600_000], np.nan), dtype)

    with pytest.raises(NanError, match="last"):
        saving.save(Checkpoints(str(tmp_path)), 1, staged({"first": 1.0, "last": poisoned}))

    assert not list(tmp_path.iterdir())


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("room", [40 << 20, 40_000_001])
def test_a_full_disk_is_named_and_leaves_nothing(tmp_path, room):
    full = pytest.raises(DiskFullError, match=r"cannot write .*/model.ckpt-1 .*free some space")
    with full, files_of_at_most(room):
        saving.save(Checkpoints(str(tmp_path)), 1, staged(VALUES))

    assert not list(tmp_path.iterdir())


def test_only_a_save_that_is_read_soon_goes_through_the_kernels_cache(tmp_path):
    def cached(is_read_soon):
        staged(VALUES, is_read_soon=is_read_soon).write(prefix := f"{tmp_path}/{is_read_soon}")
        return resident_share(np.memmap(f"{prefix}.data-00000-of-00001", mode="r"))

    assert cached(True) > 0.5
    if subprocess.check_output(["stat", "-fc", "%T", tmp_path], text=True) != "tmpfs\n":
        assert cached(False) < 0.01


def test_the_next_step_updates_its_variables_in_place():
    def address():
        return np.asarray(variable.read_value()).ctypes.data

    variable = tf.Variable(LARGE[:1000])
    variable.assign_add(LARGE[:1000])  # Until then its memory may be NumPy's.
    before, snapshot = address(), staged({"weight": state.on_host(variable)})
    variable.assign_add(LARGE[:1000])

    assert (address(), snapshot.values) == (before, {})


def build():
    lookup = keras.layers.IntegerLookup(vocabulary=[1, 2, 3], output_mode="multi_hot")
    model = keras.Sequential([keras.Input([2], dtype="int64"), lookup, keras.layers.Dense(1)])
    model.compile("adam", "mse")
    return model


def build_with_rows():
    table = keras.layers.Embedding(100_000, 16)
    layers = [keras.Input([2], dtype="int64"), table, keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.Adagrad(0.3), "mse")
    return model


def train(folder, *more, build=build):
    def rows():
        return np.arange(16).reshape(8, 2) % 5, np.arange(8.0)

    often = "--train_steps=6", "--save_checkpoints_steps=2", "--save_summary_steps=1"
    args = [f"--output_dir={folder}", "--batch_size=4", "--seed=1", *often, *more]
    return run_in_process(args, qnd.from_keras(build), rows, rows, prepare_filename_queues=False)


@pytest.mark.parametrize(("build", "is_evaluated"), [(build_with_rows, False), (build, True)])
def test_a_save_in_the_background_holds_its_own_step(tmp_path, monkeypatch, build, is_evaluated):
    flag = f"--min_eval_frequency={int(is_evaluated)}"
    waited = train(tmp_path / "waited", flag, build=build)
    stepped, after, scan, stage = (
        queue.SimpleQueue(),
        actions.Save.after,
        staging._scan,
        StagingBuffer.stage,
    )
    reads = []

    def note_step(save, steps):
        if steps.global_step in (3, 5):
            stepped.put(None)
        after(save, steps)

    def scan_once_training_has_gone_on(pages, entry):
        if not entry.offset and entry.size:
            stepped.get(timeout=60)
        return scan(pages, entry)

    def note_stage(buffer, snapshot, *, is_read_soon):
        reads.append(is_read_soon)
        if snapshot.values[state.STEP] == 6:
            stepped.put(None)
        return stage(buffer, snapshot, is_read_soon=is_read_soon)

    monkeypatch.setattr(actions, "BACKGROUND_BYTES", 0)
    monkeypatch.setattr(actions.Save, "after", note_step)
    monkeypatch.setattr(staging, "_scan", scan_once_training_has_gone_on)
    monkeypatch.setattr(StagingBuffer, "stage", note_stage)

    assert train(tmp_path / "went on", flag, build=build) == waited
    assert reads[0] == is_evaluated
    for step in (2, 4, 6):
        ours, theirs = (weights(tmp_path / f"{x}/model.ckpt-{step}") for x in ("went on", "waited"))
        np.testing.assert_equal(ours, theirs)


def test_training_waits_for_a_save_whose_copy_would_not_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(actions, "BACKGROUND_BYTES", 0)
    monkeypatch.setattr(memory, "available_bytes", lambda: 100)
    monkeypatch.delattr(StagingBuffer, "reserve")
    monkeypatch.delattr(StagingBuffer, "stage")

    train(tmp_path)

    assert Checkpoints(str(tmp_path)).steps() == [2, 4, 6]


@pytest.mark.parametrize(
    ("more", "left"),
    [({"stat": "anon 80\ninactive_file 700"}, 720), ({"stat": "anon 80"}, 20), ({}, 20)],
)
def test_files_that_were_read_do_not_count_against_a_limit(tmp_path, monkeypatch, more, left):
    for name, text in {"max": 900, "current": 880, **more}.items():
        Path(tmp_path, f"memory.{name}").write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_GROUP", tmp_path)

    assert memory.available_bytes() == left
