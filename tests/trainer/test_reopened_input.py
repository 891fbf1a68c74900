"""A share that is opened a second time has the same rows, and costs little."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from qnd.contracts.config import RunConfig
from qnd.contracts.data_position import EPOCH
from qnd.inputs.epochs import ReaderState
from qnd.inputs.source_fn import SourceFn
from qnd.inputs.training_input import TrainingInput
from qnd.keras_model.stateless_maps import StatelessMaps

Dataset = tf.data.Dataset
ROWS, EPOCHS = 24, 3
AUTO = tf.data.AUTOTUNE


@pytest.fixture
def files(tmp_path):
    names = [str(tmp_path / f"{number:02}") for number in range(ROWS)]
    for number, name in enumerate(names):
        tf.io.write_file(name, str(number))
    return names


def parse(text):
    return tf.ensure_shape(tf.io.decode_csv(text, [0])[0], [])


def load(name):
    return parse(tf.io.read_file(name))


def slices(rows=range(ROWS)):
    return Dataset.from_tensor_slices(list(rows))


def looked_at(_):
    rows = slices().shuffle(ROWS)
    next(iter(rows))
    return rows


def with_a_table(files):
    lookup = keras.layers.StringLookup(vocabulary=files, num_oov_indices=0)
    return slices(files).shuffle(9).map(lookup)


def with_options(_):
    options = tf.data.Options()
    options.threading.private_threadpool_size = 1
    return slices().shuffle(9).with_options(options)


def of_a_generator(_):
    draws = np.random.default_rng(1)
    spec = tf.TensorSpec([], tf.int32)
    return Dataset.from_generator(lambda: draws.permutation(ROWS), output_signature=spec)


def with_a_counter(_):
    count = tf.Variable(-1)
    return slices().map(lambda _: count.assign_add(1) % ROWS)


def of_a_captured_dataset(_):
    inner = slices().shuffle(ROWS)
    return Dataset.range(1).flat_map(lambda _: inner)


def of_a_function(_):
    return tf.function(lambda: slices().shuffle(ROWS))()


KEPT = {
    "plain": lambda _: slices(),
    "shuffled": lambda _: slices().shuffle(9).map(tf.identity, AUTO).prefetch(2),
    "shuffled twice": lambda _: slices().shuffle(9).shuffle(5, 3, False).take(ROWS),
    "cached": lambda files: slices(files).map(load).cache().shuffle(9),
    "files": lambda files: Dataset.list_files(files).map(load, AUTO),
    "decoded first": lambda files: slices(files).map(load).shuffle(9),
    "zipped": lambda files: Dataset.zip(slices(files).map(load), slices()).map(tf.minimum),
    "looked at": looked_at,
    "table": with_a_table,
    "options": with_options,
}
CALLED_AGAIN = {
    "lines": lambda files: tf.data.TextLineDataset(Dataset.list_files(files)).map(parse),
    "filtered": lambda _: slices().shuffle(9).filter(lambda x: x >= 0),
    "shuffled, then cached": lambda _: slices().shuffle(9).cache(),
    "generator": of_a_generator,
    "counter": with_a_counter,
    "captured": of_a_captured_dataset,
    "function": of_a_function,
}


def feed_of(function, **options):
    source = SourceFn(function=function, epochs=EPOCHS, shuffles=True, batch_size=1, **options)
    return TrainingInput(source, RunConfig(tf_random_seed=1), {}, None, StatelessMaps)


def stream(feed, reader, offsets=(0, 0)):
    position = feed.position(len(offsets)).at(list(offsets))
    return feed.stream(ReaderState.of(position, reader)).without_offsets()


def rows_of(batches):
    return [int(row) for batch in batches for row in tf.nest.flatten(batch)[0]]


@pytest.mark.parametrize("name", [*KEPT, *CALLED_AGAIN])
def test_a_task_that_covers_for_another_reads_what_that_one_would_have(files, name):
    calls, make = [], (KEPT | CALLED_AGAIN)[name]
    feed = feed_of(lambda: calls.append(1) or make(files))
    theirs = rows_of(stream(feed_of(lambda: make(files)), 1))
    own = iter(stream(feed, 0))
    ours = rows_of(next(own) for _ in range(ROWS // 2 + 2))

    covered = rows_of(stream(feed, 1))

    ours += rows_of(own)
    assert covered == theirs
    for epoch in np.split(np.array([ours, theirs]), EPOCHS, axis=1):
        assert sorted(epoch.flat) == list(range(ROWS))
    assert len(calls) == (1 if name in KEPT else 2)


@pytest.mark.parametrize("name", [*KEPT, "lines", "filtered"])
def test_it_finds_that_ones_place_in_a_later_epoch(files, name):
    feed = feed_of(lambda: (KEPT | CALLED_AGAIN)[name](files))
    theirs = rows_of(stream(feed, 1))

    rest = rows_of(stream(feed, 1, [EPOCH + 5] * 2))

    assert rest == theirs[ROWS // 2 + 5 :]


@pytest.mark.parametrize("is_batched", [False, True])
def test_it_decodes_neither_the_rows_of_others_nor_those_that_it_skips(files, is_batched):
    def function():
        rows = slices(files).map(load, AUTO).shuffle(9).map(lambda x: {"a": x, "b": (x, -x)})
        return rows.batch(3).map(tf.nest.flatten).prefetch(1) if is_batched else rows

    feed = feed_of(function, batch_inputs=not is_batched)
    batches = list(stream(feed, 1))
    skipped = len(batches) - 2
    wanted = rows_of(batches[skipped:])
    for number in set(range(ROWS)) - set(wanted):
        tf.io.gfile.remove(files[number])

    place = (EPOCHS - 1) * EPOCH + skipped % (len(batches) // EPOCHS)
    rest = list(stream(feed, 1, [place] * 2))

    assert len(wanted) == (6 if is_batched else 2)
    np.testing.assert_equal(
        *(tf.nest.map_structure(np.asarray, each) for each in (rest, batches[skipped:]))
    )


def test_decoding_last_keeps_the_order_of_plain_tensorflow(files):
    def function():
        return slices(files).map(load).shuffle(9, seed=4).batch(3)

    feed, plain = feed_of(function, batch_inputs=False), function()

    first, second = (list(stream(feed, reader))[:4] for reader in (0, 1))

    in_turn = [batch for pair in zip(first, second, strict=True) for batch in pair]
    assert rows_of(in_turn) == rows_of(plain)


def noisy(files):
    def augment(number):
        return number, tf.cond(number >= 0, lambda: tf.random.uniform([]), lambda: 0.0)

    tf.random.set_seed(None)
    return feed_of(lambda: slices(files).map(load).map(augment))


def test_noise_with_no_seed_is_drawn_only_for_own_rows_and_anew_for_each(files):
    feed = noisy(files)
    own = rows_of(stream(feed, 0))[-ROWS // 2 :]
    for number in set(range(ROWS)) - set(own):
        tf.io.gfile.remove(files[number])

    batches = [x for _ in range(2) for x in stream(feed, 0, [(EPOCHS - 1) * EPOCH] * 2)]

    assert rows_of(batches) == own * 2
    assert len({float(noise[0]) for _, noise in batches}) > ROWS - 3
