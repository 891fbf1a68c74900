"""Every kind of input function reads from a store what it would read from a disk."""

import os
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from qnd.inputs.iterators import next_batch, running_queues
from qnd.inputs.source_fn import SourceFn
from qnd.process.errors import StorageError, UsageError
from qnd.storage import input_cache, paths

v1 = tf.compat.v1
FILES, ROWS, FILE_BYTES = 12, 5, 25


@pytest.fixture
def data(store, proxy, tmp_path, monkeypatch):
    """The same files on the disk and in the store, which is then reached through the proxy."""
    for number in range(FILES):
        path = tmp_path / f"data/part-{number % 2}/rows-{number:02}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(f"{number * ROWS + row:04}\n" for row in range(ROWS)))
    store.push(tmp_path / "data", "data")
    monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.variables["AWS_ENDPOINT_URL"])
    monkeypatch.setattr(input_cache, "_OPENING_SECONDS", 0.25)
    return f"{tmp_path}/data/**/rows-*", f"{store.url}/data/**/rows-*"


@pytest.fixture
def use_cache(tmp_path, monkeypatch):
    def use(files):
        made = input_cache.InputCache(tmp_path / "cache", files * FILE_BYTES)
        monkeypatch.setattr(input_cache, "shared", lambda: made)
        return made

    return use


def rows_of(function, pattern, **options):
    files = paths.find_files(pattern, "--train_file")
    source = SourceFn(function=function, files=files, batch_size=4, seed=1, **options)
    found = []
    with tf.Graph().as_default(), v1.Session() as session:
        batch, initializers = next_batch(source())
        with running_queues(session, initializers) as check_input:
            try:
                while True:
                    found += map(int, session.run(batch).ravel())
            except tf.errors.OutOfRangeError:
                check_input()
                return found


def lifted(queue):
    return tf.strings.to_number(v1.TextLineReader().read(queue)[1])


def on_queues(queue):
    key, line = v1.TextLineReader().read(queue)
    return tf.strings.to_number(line) * tf.cast(tf.strings.length(key) > 0, tf.float32)


def dataset(filenames):
    return tf.data.TextLineDataset(filenames, num_parallel_reads=2)


def listed(filenames):
    names = tf.data.Dataset.list_files(filenames, shuffle=False)
    return names.flat_map(lambda name: tf.data.FixedLengthRecordDataset(name, 5))


def whole_files(filenames):
    contents = tf.data.Dataset.from_tensor_slices(filenames).map(tf.io.read_file)
    return contents.map(tf.strings.split).unbatch()


def generator(filenames):
    for name in sorted(filenames):
        with open(name) as file:
            yield from map(int, file)


def frames(filenames):
    present = filter(os.path.isfile, filenames)
    return np.concatenate([pd.read_csv(name, header=None)[0] for name in present])


def peeking(filenames):
    assert Path(filenames[0]).read_text()
    return tf.data.TextLineDataset(filenames)


def csv(filenames):
    return tf.data.experimental.CsvDataset(filenames, [tf.int32]).map(lambda value: value)


STREAMING = [lifted, on_queues, dataset, listed, whole_files, generator, frames]


@pytest.mark.parametrize("function", [*STREAMING, peeking, csv])
def test_the_rows_are_those_of_a_disk_and_each_file_comes_once(data, proxy, use_cache, function):
    on_disk, in_store = data
    use_cache(FILES)
    options = {"epochs": 2, "shuffles": function is not on_queues}

    assert rows_of(function, in_store, **options) == rows_of(function, on_disk, **options)
    assert sorted(proxy.fetched("/rows-")) == [f"rows-{number:02}" for number in range(FILES)]


@pytest.mark.parametrize("function", STREAMING)
def test_more_data_than_the_cache_holds_streams_through_it(
    data, proxy, use_cache, tmp_path, function
):
    on_disk, in_store = data
    use_cache(5)
    held = []
    proxy.fault = lambda *_: held.append(
        sum(len(f) for *_, f in os.walk(tmp_path / "cache/qnd-stores"))
    )

    assert rows_of(function, in_store) == rows_of(function, on_disk)
    assert 0 < max(held) < 5


@pytest.mark.parametrize("function", [lifted, on_queues, dataset, generator])
def test_a_task_fetches_only_its_own_share(data, proxy, use_cache, function):
    on_disk, in_store = data
    use_cache(FILES)
    share = {"shard": 1, "shards": 3}

    assert rows_of(function, in_store, **share) == rows_of(function, on_disk, **share)
    assert sorted(proxy.fetched("/rows-")) == ["rows-02", "rows-03", "rows-08", "rows-09"]


@pytest.mark.parametrize("function", [lifted, dataset])
def test_files_come_side_by_side_and_ahead_of_need(data, proxy, use_cache, function):
    use_cache(FILES)
    # None of the first three requests is answered until all have come.
    together, turns = threading.Barrier(3, timeout=30), iter(range(3))

    def hold(verb, path):
        if verb == "GET" and "/rows-" in path and next(turns, None) is not None:
            together.wait()

    proxy.fault = hold

    assert len(rows_of(function, data[1])) == FILES * ROWS
    assert not together.broken


def test_a_restart_keeps_what_was_fetched_unless_it_has_changed(data, store, proxy, use_cache):
    use_cache(FILES)
    rows_of(lifted, data[1])
    store.put("data/part-0/rows-00", b"99\n")
    proxy.requests.clear()

    use_cache(FILES)

    assert rows_of(lifted, data[1])[:2] == [99, 10]
    assert proxy.fetched("/rows-") == ["rows-00"]


def test_a_file_that_changes_under_the_job_is_named(data, store, use_cache):
    files = use_cache(FILES)
    first, *_ = paths.find_files(data[1], "--train_file")
    store.put("data/part-0/rows-00", b"1" * FILE_BYTES)

    with pytest.raises(StorageError, match="rows-00 was changed or removed while the job ran"):
        files.path_of(first)


def test_a_glob_with_no_match_shows_what_is_there(data, store):
    with pytest.raises(UsageError) as caught:
        paths.find_files(f"{store.url}/data/prat-0/*", "--train_file")

    assert str(caught.value).endswith(f"({store.url}/data holds: part-0, part-1)")


def test_a_dataset_that_ignores_errors_does_not_pass_over_a_refused_file(data, proxy, tasks):
    program = """
import qnd, tensorflow as tf
def read(filenames):
    return tf.data.TextLineDataset(filenames).ignore_errors().map(tf.strings.to_number)
def model(features, mode):
    step = tf.compat.v1.train.get_global_step().assign_add(1)
    return qnd.EstimatorSpec(mode, loss=tf.reduce_mean(features), train_op=step)
qnd.def_run()(model, read)
"""
    proxy.fault = lambda verb, path: 403 if path.endswith("rows-07") else None
    flags = f"--train_file={data[1]}", "--num_epochs=1"

    task = tasks.start("task", program, *flags, script="-c", env=proxy.variables)

    assert task.wait() == 1, task.log
    assert "rows-07: access is denied" in task.result.error
    assert "Traceback" not in task.log
