"""Every kind of input gives the batches that it should."""

import gzip

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import qnd
from qnd.inputs import in_memory
from qnd.inputs.iterators import next_batch, running_queues
from qnd.inputs.queue_conversion import convert
from qnd.inputs.source_fn import SourceFn as Source
from qnd.process.errors import UserError
from qnd.storage import paths
from training import run_in_process, weights, write_lines

v1 = tf.compat.v1


def batches(input_fn):
    found = []
    with tf.Graph().as_default(), v1.Session() as session:
        batch, initializers = next_batch(input_fn())
        with running_queues(session, initializers):
            try:
                while True:
                    found.append(session.run(batch))
            except tf.errors.OutOfRangeError:
                return found


def line_of(queue):
    return v1.TextLineReader().read(queue)[1]


def number(queue):
    return tf.strings.to_number(line_of(queue))


def number_on_queues(queue):
    key, line = v1.TextLineReader().read(queue)
    return tf.strings.to_number(line) * tf.cast(tf.strings.length(key) > 0, tf.float32)


def generate():
    for value in range(10):
        yield {"x": float(value), "y": -value}


ROWS = np.arange(10)
FRAME = pd.DataFrame({"x": ROWS, "word": list("abcdefghij")})


@pytest.mark.parametrize(
    "make",
    [
        lambda **options: qnd.inputs.numpy_input_fn({"x": ROWS}, -ROWS, **options),
        lambda **options: qnd.inputs.pandas_input_fn(FRAME, -FRAME["x"], **options),
        lambda **options: qnd.inputs.generator_input_fn(generate, "y", **options),
    ],
    ids=["numpy", "pandas", "generator"],
)
@pytest.mark.parametrize("shuffle", [False, True])
def test_data_in_memory_has_epochs_shuffling_and_a_last_partial_batch(make, shuffle):
    found = batches(make(batch_size=8, num_epochs=2, shuffle=shuffle))

    assert [len(labels) for _, labels in found] == [8, 8, 4]
    assert all((features["x"] == -labels).all() for features, labels in found)
    order = [int(x) for features, _ in found for x in features["x"]]
    assert sorted(order[:10]) == sorted(order[10:]) == list(ROWS)
    assert (order != [*ROWS, *ROWS]) == shuffle


def test_arrays_too_large_for_a_graph_stay_in_python(monkeypatch):
    monkeypatch.setattr(in_memory, "_MAX_BYTES_IN_GRAPH", 0)
    (batch,) = batches(qnd.inputs.pandas_input_fn(FRAME))
    assert (list(batch["x"]), batch["word"][1]) == (list(ROWS), b"b")


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (ROWS, ROWS[:5], "one row for each example"),
        (pd.DataFrame({"word": ["a", None]}), None, "word holds .* missing values"),
        (FRAME, FRAME["x"][::-1], "different indexes"),
    ],
)
def test_data_that_makes_no_tensors_is_explained(x, y, message):
    with pytest.raises(UserError, match=message):
        batches(qnd.inputs.numpy_input_fn(x, y))


@pytest.mark.parametrize(
    ("function", "files"),
    [(number, 2), (number, 4), (number_on_queues, 2), (number_on_queues, 4), (lambda: ROWS, 0)],
)
def test_an_epoch_shows_each_example_exactly_once_across_tasks(function, files, tmp_path):
    names = [str(write_lines(tmp_path / str(i), range(i, 10, files))) for i in range(files)]
    options = {"function": function, "files": names or None, "shuffles": True, "threads": 2}

    shares = [batches(Source(**options, batch_size=3, shard=i, shards=3)) for i in range(3)]

    assert all(shares)
    assert sorted(x for share in shares for batch in share for x in batch) == list(ROWS)


def test_on_ps_the_master_waits_for_the_workers_share_of_the_epoch(tasks, tmp_path):
    script = tmp_path / "add_up.py"
    script.write_text(
        "import qnd, tensorflow as tf\n"
        "v1 = tf.compat.v1\n"
        "def model(x):\n"
        "    total = v1.get_variable('total', initializer=0.0)\n"
        "    with tf.control_dependencies([total.assign_add(tf.reduce_sum(x), "
        "use_locking=True)]):\n"
        "        return x, tf.reduce_mean(x), v1.train.get_global_step().assign_add(1)\n"
        "qnd.def_run()(model, lambda q: tf.strings.to_number(v1.TextLineReader().read(q)[1]))\n"
    )
    write_lines(tmp_path / "data-0", [1])
    write_lines(tmp_path / "data-1", range(1000))
    flags = [f"--train_file={tmp_path}/data-*", "--num_epochs=2", "--batch_size=7"]

    job = tasks.start_job(*flags, script=script, ps=1, workers=1)

    assert [task.wait() for task in job.values()] == [0, 0, 0]
    assert weights(job["master-0"].folder / "output")["total"] == 2 * (1 + sum(range(1000)))


@pytest.mark.parametrize(
    "function",
    [
        lambda queue: tf.strings.to_number(tf.strings.split(line_of(queue)), tf.int32),
        lambda filenames: ([1] * size for size in (1, 3, 2)),
    ],
)
def test_examples_of_varying_length_are_padded(function, tmp_path):
    files = [str(write_lines(tmp_path / "data", ["1", "1 1 1", "1 1"]))]
    found = batches(Source(function=function, files=files, batch_size=2))
    assert [batch.tolist() for batch in found] == [[[1, 0, 0], [1, 1, 1]], [[1, 1]]]


def test_several_globs_keep_their_order_and_may_be_gzipped(tmp_path):
    write_lines(tmp_path / "a-0", [3])
    (tmp_path / "b-0.gz").write_bytes(gzip.compress(b"1\n2\n"))
    files = paths.find_files(f"{tmp_path}/b-*, {tmp_path}/a-*,{tmp_path}/a-0", "--file")
    assert [list(batch) for batch in batches(Source(function=number, files=files))] == [[1, 2, 3]]


def vector(queue):
    return tf.stack(tf.io.decode_csv(line_of(queue), [[0.0]] * 4))


def standardized(queue):
    x = vector(queue)
    return (x - tf.reduce_mean(x)) / tf.reduce_max(x)


@pytest.mark.parametrize(
    ("function", "is_widened"),
    [
        (standardized, True),
        (lambda q: tf.transpose(tf.reshape(vector(q), [2, -1])), True),
        (lambda q: tf.reshape(vector(q), [4, 1]) * tf.constant([1.0, 2.0]), True),
        (lambda q: (lambda x: {"a": x[0] * x, "b": tf.one_hot(tf.argmax(x), 4)})(vector(q)), True),
        (lambda q: (lambda x: tf.concat([x[::-1], tf.nn.softmax(x)], 0))(vector(q)), True),
        (lambda q: tf.reshape(tf.io.decode_raw(line_of(q), tf.uint8), [7]), True),
        (lambda q: tf.io.decode_raw(line_of(q), tf.uint8), False),
        (lambda q: (lambda x: x[x > 4])(vector(q)), False),
        (lambda q: vector(q) + 0 * tf.random.uniform([]), False),
        (lambda q: (lambda x: tf.cond(x[0] > 4, lambda: x, lambda: -x))(vector(q)), False),
    ],
)
@pytest.mark.thorough(after=4)
def test_whole_batches_give_what_single_records_give(function, is_widened, tmp_path, capsys):
    # As many rows as columns, so that a mix-up of the two axes would raise no error.
    lines = [",".join(map(str, row)) for row in np.random.RandomState(0).randint(1, 10, [4, 4])]
    source = Source(
        function=function, mode="train", files=[str(write_lines(tmp_path / "f", lines))]
    )

    (batch,) = batches(source)

    assert ("runs on whole batches" in capsys.readouterr().out) == is_widened
    parse = convert(source).parser()
    for row, line in enumerate(lines):
        for got, expected in zip(
            *map(tf.nest.flatten, (batch, parse(tf.constant(line)))), strict=True
        ):
            np.testing.assert_allclose(got[row][: len(expected)], expected, rtol=1e-6)


def test_each_example_gets_its_own_random_numbers(tmp_path):
    files = [str(write_lines(tmp_path / "data", [0] * 8))]
    (batch,) = batches(Source(function=lambda q: number(q) + tf.random.uniform([]), files=files))
    assert len(set(batch)) == 8


@pytest.mark.parametrize(
    ("function", "why"),
    [
        (number, "could not correctly convert string: two"),
        (number_on_queues, "could not correctly convert string: two"),
        (
            lambda q: tf.cast(tf.strings.length(v1.TFRecordReader().read(q)[1]), tf.float32),
            "record",
        ),
    ],
)
def test_a_file_that_cannot_be_read_is_named(function, why, tmp_path, capsys):
    bad = write_lines(tmp_path / "data-1", ["1", "two"] * 10)
    (tmp_path / "data-0").touch()

    def model(x):
        return x, tf.reduce_mean(x), v1.train.get_global_step().assign_add(1)

    with pytest.raises(SystemExit, match="1"):
        run_in_process(
            [f"--train_file={tmp_path}/data-*", f"--output_dir={tmp_path}/o"], model, function
        )

    (line,) = capsys.readouterr().err.splitlines()
    assert f"{bad} is corrupt, or not what the input function expects" in line
    assert why in line
