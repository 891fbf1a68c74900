"""An epoch shows each row once, however often a job stops and however many tasks go on."""

import dataclasses
import itertools
import random
import re
import signal
from collections import Counter
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import qnd
from qnd.contracts.data_position import EPOCH, DataPosition, Partitioning
from qnd.inputs.epochs import ReaderState
from qnd.inputs.source_fn import SourceFn
from qnd.inputs.training_input import TrainingInput
from qnd.process.errors import UserError
from training import run_in_process, write_lines

v1 = tf.compat.v1
COUNTING = Path(__file__).parent / "programs/counting.py"


def position(*offsets, epochs=2, **more):
    partitionings = (Partitioning(0, tuple(epoch * EPOCH + rows for epoch, rows in offsets)),)
    fields = {"seed": 1, "data": "a", "first_epoch": 0} | more
    return DataPosition(epochs=epochs, partitionings=partitionings, **fields)


@pytest.mark.parametrize(
    ("saved", "fresh", "outlives", "offset", "end"),
    [
        (position((1, 5)), position((0, 0)), False, (1, 5), 2),
        (position((1, 5), ending="steps"), position((0, 0)), True, (1, 5), 2),
        (position((1, 5), ending="steps"), position((0, 0)), False, (2, 0), 4),
        (position((2, 0), ending="data"), position((0, 0)), True, (2, 0), 4),
        # Stopped between its last save and its end: the epochs are not taken again.
        (position((2, 0)), position((0, 0)), True, (2, 0), 2),
        (position((1, 5)), position((0, 0), epochs=5), True, (1, 5), 5),
        (position((1, 5), ending="steps"), position((0, 0), epochs=5), True, (1, 5), 5),
        (position((1, 5), ending="steps"), position((0, 0), epochs=1), True, (1, 5), 2),
        (position((9, 5), epochs=None), position((0, 0)), True, (9, 5), 11),
        (position((1, 5)), position((0, 0), data="b"), True, (1, 0), 2),
    ],
)
def test_where_a_run_goes_on(saved, fresh, outlives, offset, end):
    resumed = DataPosition.decode(saved.encode()).resumed(fresh, outlives_a_run=outlives)

    assert (divmod(resumed.offsets[0], EPOCH), resumed.end_epoch) == (offset, end)


def numbers_in(filenames):
    return np.int32([line for name in filenames for line in Path(name).read_text().split()])


def lines(filenames):
    return tf.data.TextLineDataset(filenames).map(tf.strings.to_number)


def generator(filenames):
    yield from numbers_in(filenames)


class Batches(keras.utils.PyDataset):
    def __init__(self, filenames):
        super().__init__()
        self.rows = np.random.permutation(numbers_in(filenames))

    def __len__(self):
        return -(-len(self.rows) // 3)

    def __getitem__(self, number):
        return self.rows[3 * number : 3 * number + 3]

    def on_epoch_end(self):
        np.random.shuffle(self.rows)


STYLES = [
    lambda queue: tf.strings.to_number(v1.TextLineReader().read(queue)[1], tf.int32),
    lines,
    numbers_in,
    generator,
    lambda filenames: Batches(filenames),
]


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.thorough(after=2)
def test_readers_that_stop_anywhere_and_change_in_number_show_each_row_once(seed, tmp_path):
    rng, rows = random.Random(seed), itertools.count()
    sizes = [rng.randint(1, 30) for _ in range(rng.randint(1, 5))]
    files = [
        str(write_lines(tmp_path / str(n), itertools.islice(rows, s))) for n, s in enumerate(sizes)
    ]
    epochs = rng.randint(1, 4)
    source = SourceFn(
        function=STYLES[seed % len(STYLES)],
        files=files,
        shuffles=True,
        epochs=epochs,
        batch_size=rng.randint(1, 6),
        example_capacity=8,
    )
    seen, saved = Counter(), None

    for most in [5, 5, 5, None]:
        feed = TrainingInput(source, qnd.RunConfig(), {}, saved)
        start = feed.position(rng.randint(1, 3))
        offsets = list(start.offsets)
        for reader in range(len(offsets)):
            stream = feed.stream(ReaderState.of(start, reader)).dataset
            for own, batch in itertools.islice(stream, most and rng.randint(0, most)):
                seen.update(map(int, batch))
                offsets[reader] = int(tf.reduce_max(own))
        saved = DataPosition.decode(start.at(offsets).encode())

    assert seen == dict.fromkeys(range(sum(sizes)), epochs)


@pytest.mark.parametrize("epochs", [1, None])
def test_a_function_that_shuffles_by_itself_goes_on_in_its_first_epoch(epochs):
    source = SourceFn(function=lambda: tf.data.Dataset.range(60).shuffle(60), batch_size=5)
    seen, saved = [], None

    for readers, batches, asked in [(2, 2, epochs), (3, 1, 1), (1, 99, 1)]:
        feed = TrainingInput(dataclasses.replace(source, epochs=asked), qnd.RunConfig(), {}, saved)
        start, offsets = feed.position(readers), []
        for reader in range(readers):
            taken = list(feed.stream(ReaderState.of(start, reader)).dataset.take(batches))
            seen += [int(row) for _, batch in taken for row in batch]
            offsets.append(max(taken[-1][0]))
        saved = start.at(offsets)

    assert sorted(seen) == list(range(60))


def two_shuffles(filenames):
    names = tf.data.Dataset.list_files(filenames)
    return names.interleave(lines, cycle_length=2).shuffle(9).prefetch(2)


OWN_SHUFFLES = [
    two_shuffles,
    lambda filenames: lines(filenames).shuffle(50).cache().shuffle(7, seed=3),
    lambda filenames: lines(filenames).shuffle(50).cache(),
    lambda filenames: lines(filenames).shuffle(50, reshuffle_each_iteration=False),
]


def own_shuffle(folder, function, sizes):
    rows = itertools.count()
    files = [write_lines(folder / str(n), itertools.islice(rows, s)) for n, s in enumerate(sizes)]
    source = SourceFn(function=function, files=list(map(str, files)), epochs=7, batch_size=1)
    return TrainingInput(source, qnd.RunConfig(tf_random_seed=1), {}, None)


def read_from(feed, start, reader):
    stream = feed.stream(ReaderState.of(start, reader)).dataset
    return [(int(offset[0]), int(row[0])) for offset, row in stream.as_numpy_iterator()]


@pytest.mark.parametrize("function", OWN_SHUFFLES)
@pytest.mark.parametrize("sizes", [[9, 9, 5, 14], [30]], ids=["in-turn", "by-record"])
@pytest.mark.thorough(after=2)
def test_a_share_that_is_opened_in_a_later_epoch_has_the_order_of_its_own_shuffles(
    tmp_path, capsys, function, sizes
):
    feed = own_shuffle(tmp_path, function, sizes)
    start = feed.position(2)
    undisturbed = read_from(feed, start, 1)
    at = len(undisturbed) // 2

    later = read_from(feed, start.at([undisturbed[at][0]] * 2), 1)

    assert later == undisturbed[at + 1 :]
    assert "lost its order" not in capsys.readouterr().out


@pytest.mark.parametrize("sizes", [[9, 9, 5, 14], [30]], ids=["in-turn", "by-record"])
@pytest.mark.thorough(after=1)
def test_more_readers_show_the_rest_of_a_later_epoch_of_own_shuffles_once(tmp_path, sizes):
    feed = own_shuffle(tmp_path, two_shuffles, sizes)
    start, stop = feed.position(2), 3 * EPOCH + 4
    before = [row for n in range(2) for offset, row in read_from(feed, start, n) if offset <= stop]

    after = [row for n in range(3) for _, row in read_from(feed, start.at([stop] * 2).among(3), n)]

    assert Counter(before + after) == dict.fromkeys(range(sum(sizes)), 7)


def test_an_order_that_cannot_be_found_again_is_said_to_be_lost(tmp_path, capsys):
    feed = own_shuffle(tmp_path, lambda filenames: lines(filenames).shuffle(9).repeat(2), [9])

    feed.stream(ReaderState.of(feed.position(1).at([EPOCH + 1]), 0))

    assert "lost its order" in capsys.readouterr().out


def test_tasks_agree_on_the_order_of_a_dataset_that_the_script_has_shuffled_with_a_seed():
    def share(reader, seed=1):
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([-1], [0]), 0)
        rows = tf.data.Dataset.from_tensor_slices(range(30)).shuffle(30, seed)
        rows = rows.map(lambda x: tf.numpy_function(np.int32, [x + table[x]], tf.int32))
        for _ in range(reader):
            next(iter(rows))
        source = SourceFn(function=lambda: rows, epochs=2, batch_size=1)
        feed = TrainingInput(source, qnd.RunConfig(tf_random_seed=1), {}, None)
        return [row for _, row in read_from(feed, feed.position(2), reader)]

    left, right = share(0), share(1)

    first, second = left[:15] + right[:15], left[15:] + right[15:]
    assert sorted(first) == sorted(second) == list(range(30))
    assert first != second
    tf.random.set_seed(None)
    with pytest.raises(UserError, match="or with a seed"):
        share(0, seed=None)


def test_two_shuffles_of_a_function_keep_their_own_orders():
    def pairs():
        return tf.data.Dataset.zip(*(tf.data.Dataset.range(50).shuffle(50) for _ in range(2)))

    ((left, right),) = SourceFn(function=pairs)()

    assert list(left) != list(right)


def test_a_small_share_is_not_shown_more_often_than_a_large_one(tmp_path):
    files = [write_lines(tmp_path / "a", range(10)), write_lines(tmp_path / "b", range(10, 100))]
    source = SourceFn(function=STYLES[1], files=list(map(str, files)), epochs=None, batch_size=10)
    feed = TrainingInput(source, qnd.RunConfig(), {}, None)
    streams = [feed.stream(ReaderState.of(feed.position(2), reader)) for reader in range(2)]

    seen = Counter(
        int(x) for each in streams for batch in each.without_offsets().take(30) for x in batch
    )

    assert seen == dict.fromkeys(range(100), 6)


def summing(x):
    total = v1.get_variable("total", initializer=0.0)
    with tf.control_dependencies([total.assign_add(tf.reduce_sum(x))]):
        return x, tf.reduce_mean(x), v1.train.get_global_step().assign_add(1)


def train(folder, function, *flags):
    flags = [f"--output_dir={folder}", "--batch_size=10", *flags]
    run_in_process(flags, summing, function, prepare_filename_queues=False)
    return [tf.train.load_variable(str(folder), name) for name in ("global_step", "total")]


def test_resuming_reads_no_earlier_epoch(tmp_path):
    read = []

    def rows():
        for row in range(200):
            read.append(row)
            yield float(row)

    train(tmp_path, rows, "--num_epochs=10", "--train_steps=190")
    read.clear()

    assert train(tmp_path, rows, "--num_epochs=10") == [200, 10 * sum(range(200))]
    assert read.count(199) == 1


def test_a_job_that_finished_takes_its_epochs_anew(tmp_path):
    def rows():
        return np.arange(40, dtype=np.float32)

    assert train(tmp_path, rows, "--num_epochs=2") == [8, 2 * 780]
    assert train(tmp_path, rows, "--num_epochs=2") == [16, 4 * 780]


def test_each_call_of_an_estimator_starts_its_input_again(tmp_path):
    def model_fn(features, mode):
        return qnd.EstimatorSpec(mode, *summing(features))

    estimator = qnd.Estimator(model_fn, tmp_path)
    for _ in range(2):
        estimator.train(lambda: tf.data.Dataset.range(1, 6, output_type=tf.float32), steps=3)

    assert estimator.get_variable_value("total") == 2 * (1 + 2 + 3)


def test_input_that_repeats_by_itself_is_not_skipped_for_ever(capsys):
    source = SourceFn(function=lambda: tf.data.Dataset.range(7).repeat(), epochs=None, batch_size=2)
    feed = TrainingInput(source, qnd.RunConfig(), {}, None)

    def first_after(rows):
        stream = feed.stream(ReaderState.of(feed.position(1).at([rows]), 0))
        return list(next(iter(stream.without_offsets())))

    assert (first_after(10), first_after(8 * 10**9 + 3)) == ([3, 4], [0, 1])
    assert "it starts again" in capsys.readouterr().out


def test_an_evaluation_does_not_rewind_numpy(tmp_path):
    drawn = []

    def noise():
        while True:
            drawn.append(np.random.rand())
            yield drawn[-1]

    flags = [f"--output_dir={tmp_path}", "--seed=1", "--train_steps=300"]
    flags += ["--save_checkpoints_steps=60", "--batch_size=8", "--batch_queue_capacity=8"]

    run_in_process(flags, summing, noise, lambda: np.ones(4, "f4"), prepare_filename_queues=False)

    assert len(set(drawn)) == len(drawn) > 2400


def rows_seen(folder):
    text = " ".join(file.read_text() for file in folder.glob("seen-*"))
    return Counter(map(int, re.findall(r"\d+", text)))


@pytest.mark.parametrize(
    ("kind", "style", "shape"),
    [
        ("graph", "shuffled", {"ps": 1, "workers": 1}),
        ("graph", "sharded", {"ps": 1, "workers": 1}),
        ("keras", "shuffled", {"workers": 1}),
        ("keras", "sharded", {"workers": 1}),
        ("keras", "shuffled", {"ps": 1, "workers": 2}),
    ],
)
@pytest.mark.thorough(after=3)
def test_a_plain_input_fn_is_shared_unless_it_shares_itself(tasks, tmp_path, kind, style, shape):
    job = tasks.start_job(kind, style, "300", str(tmp_path), script=COUNTING, **shape)

    assert [task.wait() for task in job.values()] == [0] * len(job), job["master-0"].log
    # By all-reduce, each task's step sees the rows of all.
    assert rows_seen(tmp_path) == dict.fromkeys(range(300), 1 if "ps" in shape else len(job))


@pytest.mark.parametrize("kind", ["graph", "keras"])
@pytest.mark.thorough
def test_on_ps_a_stopped_epoch_goes_on_with_more_workers(tasks, tmp_path, kind):
    args = [kind, "arrays", "12000", str(tmp_path)]
    job = tasks.start_job(*args, script=COUNTING, ps=1, workers=1)
    job["master-0"].wait_for(r"step=\d+ ")
    job["master-0"].process.send_signal(signal.SIGTERM)
    assert 143 in [task.wait() for task in job.values()], job["master-0"].log
    assert len(rows_seen(tmp_path)) < 12000

    job = tasks.start_job(*args, name="again-", script=COUNTING, ps=1, workers=2)

    assert [task.wait() for task in job.values()] == [0] * 4, job["master-0"].log
    assert rows_seen(tmp_path) == dict.fromkeys(range(12000), 1)
