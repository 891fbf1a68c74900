"""An element's seeded noise is the same whoever reads it, and from wherever."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.ops.random_ops import parameterized_truncated_normal

from qnd.contracts.config import RunConfig
from qnd.contracts.data_position import EPOCH
from qnd.inputs.epochs import ReaderState
from qnd.inputs.source_fn import SourceFn
from qnd.inputs.training_input import TrainingInput
from qnd.keras_model.stateless_maps import StatelessMaps
from qnd.process import logs

Dataset = tf.data.Dataset
ROWS, EPOCHS = 24, 3
AUTO = tf.data.AUTOTUNE


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(3)
    yield
    tf.random.set_seed(None)


@pytest.fixture
def said(monkeypatch):
    monkeypatch.setattr(logs, "say_once", (lines := []).append)
    return lines


def rows():
    return Dataset.range(ROWS)


def drawing(draw):
    return lambda number: (number, draw())


def uniform(seed=None):
    return tf.random.uniform([2], seed=seed)


def by_a_layer(seed=None):
    layer = keras.layers.RandomBrightness(0.5, value_range=(-9, 9), seed=seed)
    return lambda: layer(tf.zeros([2, 1, 1, 1]))[:, 0, 0, 0]


def in_a_loop():
    return tf.map_fn(lambda _: tf.random.uniform([]), tf.zeros([2]), parallel_iterations=1)


def gamma(alpha):
    return tf.random.gamma([], alpha)


def in_a_branch():
    return tf.cond(tf.random.uniform([]) < 0.5, lambda: uniform() / 2, lambda: 1 - uniform() / 2)


def with_and_without_a_seed():
    tf.random.set_seed(None)
    return rows().map(drawing(lambda: (uniform(5) + uniform()) % 1))


def of_the_global_generator():
    keras.random.uniform([])
    return rows().map(drawing(lambda: keras.random.uniform([2])))


NOISY = {
    "global seed": lambda: rows().map(drawing(uniform)).batch(1),
    "own seed": lambda: rows().map(drawing(lambda: uniform(7)), AUTO).shuffle(9).batch(3),
    "mixed": lambda: with_and_without_a_seed().batch(1),
    "layer": lambda: rows().shuffle(9).map(drawing(by_a_layer()), AUTO).batch(3).prefetch(1),
    "global generator": lambda: of_the_global_generator().batch(2),
    "loop": lambda: rows().map(drawing(in_a_loop)).batch(1),
    "branch": lambda: rows().cache().map(drawing(tf.function(in_a_branch))).batch(2),
    "of batches": lambda: rows().batch(3).map(drawing(lambda: tf.random.uniform([3, 2]))),
    "gamma": lambda: rows().map(drawing(lambda: tf.random.gamma([2], 2))).batch(2),
    "gamma in a loop": lambda: rows().map(drawing(lambda: tf.map_fn(gamma, tf.ones([2])))).batch(2),
    "repeated": lambda: rows().take(4).map(drawing(uniform)).repeat(ROWS // 4).batch(2),
}


def noisy():
    return rows().map(drawing(uniform), AUTO)


def kept(number, _):
    return number >= 0


def in_buckets():
    return noisy().bucket_by_sequence_length(lambda x, _: tf.cast(x % 2, tf.int32), [1], [2, 2])


BEFORE_A_STAGE = {
    "filter": lambda: noisy().filter(kept).shuffle(9).batch(2).prefetch(1),
    "padded_batch": lambda: rows().shuffle(9).map(drawing(by_a_layer())).padded_batch(2),
    "unbatch": lambda: NOISY["of batches"]().unbatch().map(lambda x, y: (x, y / 2)).batch(2),
    "buckets": in_buckets,
    "flat_map": lambda: noisy().flat_map(lambda *row: Dataset.from_tensors(row)).batch(2),
    "and after": lambda: noisy().filter(kept).map(lambda x, y: (x, y + uniform())).batch(2),
}


def feed_of(function, **options):
    source = SourceFn(function=function, epochs=EPOCHS, batch_inputs=False, **options)
    return TrainingInput(source, RunConfig(tf_random_seed=1), {}, None, StatelessMaps)


def read(feed, reader=0, offsets=(0,)):
    position = feed.position(len(offsets)).at(list(offsets))
    return list(feed.stream(ReaderState.of(position, reader)).without_offsets().as_numpy_iterator())


def column(batches, at):
    return np.concatenate([each[at] for each in batches])


@pytest.mark.parametrize("name", NOISY | BEFORE_A_STAGE)
def test_a_share_opened_in_a_later_epoch_has_the_noise_of_one_process(name, said):
    make = (NOISY | BEFORE_A_STAGE)[name]
    alone = read(feed_of(make))
    each_epoch = len(alone) // EPOCHS
    calls = []
    feed = feed_of(lambda: calls.append(1) or make())
    own = read(feed, 0, [0, 0])

    covered = read(feed, 1, [2 * EPOCH + 1] * 2)

    np.testing.assert_equal(own[: each_epoch // 2], alone[:each_epoch:2])
    np.testing.assert_equal(covered, alone[2 * each_epoch + 3 :: 2])
    noise = column(alone, 1)
    assert len(set(noise.flat)) == noise.size == 2 * ROWS * EPOCHS
    assert not said
    assert len(calls) == 1 or name in BEFORE_A_STAGE


@pytest.mark.parametrize("draw", [lambda: uniform, by_a_layer], ids=["operation", "layer"])
def test_the_noise_is_uniform_and_owes_nothing_to_its_neighbours(draw):
    count = 3000
    noise = column(read(feed_of(lambda: Dataset.range(count).map(drawing(draw())).batch(50))), 1)
    noise = (noise[:, 0] - noise.min()) / np.ptp(noise)

    assert np.abs(np.sort(noise) - np.linspace(0, 1, len(noise))).max() < 0.025
    for lag in 1, 2, 49, 50, 51, count:
        assert abs(np.corrcoef(noise[lag:], noise[:-lag])[0, 1]) < 0.05


def box():
    whole, covered = tf.zeros([1, 0, 4]), 0.1
    options = {"area_range": [0.1, 0.3], "use_image_if_no_bounding_boxes": True}
    return tf.image.sample_distorted_bounding_box([40, 90, 3], whole, 3, covered, **options)[1]


@pytest.mark.parametrize(
    "draw",
    [
        lambda: tf.random.gamma([2], [0.3, 4.0], beta=2),
        lambda: tf.random.poisson([2], [0.5, 20.0], tf.int32),
        lambda: tf.random.categorical([[0.0, 1, 2], [3, 0, 0]], 2),
        box,
    ],
    ids=["gamma", "poisson", "categorical", "box"],
)
def test_rarer_noise_is_distributed_as_in_plain_tensorflow_and_is_found_again(draw, said):
    def make():
        return Dataset.range(1000).map(drawing(draw)).batch(50)

    plain, alone = column(list(make().repeat(EPOCHS)), 1), read(feed_of(make))
    ours = column(alone, 1)

    assert (ours.shape, ours.dtype) == (plain.shape, plain.dtype)
    assert (np.abs(ours.mean(0) - plain.mean(0)) <= 0.1 * plain.std(0)).all()
    np.testing.assert_allclose(ours.std(0), plain.std(0), rtol=0.2)
    np.testing.assert_equal(read(feed_of(make), 0, [2 * EPOCH]), alone[40:])
    assert not said


def zipped(first, second):
    return Dataset.zip(first.batch(2), second.batch(2)).map(lambda x, y: (x[1], y[1]))


def pair(first, second):
    return zipped(rows().map(drawing(first)), rows().map(drawing(second)))


def in_one_map(first, second):
    return rows().map(lambda _: (first(), second())).batch(2)


def twice(thing):
    return thing, thing


def with_a_filter():
    first, second = (rows().map(drawing(lambda: uniform(1))) for _ in range(2))
    return zipped(first, second.filter(lambda number, _: number >= 0))


PAIRS = {
    "one seed in one map": (lambda: in_one_map(*twice(lambda: uniform(1))), True),
    "one seed in two": (lambda: pair(*twice(lambda: uniform(1))), True),
    "one seed, and a filter": (with_a_filter, True),
    "layers with one seed": (lambda: pair(by_a_layer(1), by_a_layer(1)), True),
    "those in one map": (lambda: in_one_map(by_a_layer(1), by_a_layer(1)), True),
    "one seed for gamma": (lambda: pair(*twice(lambda: tf.random.gamma([2], 1, seed=1))), True),
    "two gammas": (lambda: in_one_map(*twice(lambda: gamma([1.0, 1.0]))), False),
    "two seeds": (lambda: pair(lambda: uniform(1), lambda: uniform(2)), False),
    "two layers": (lambda: pair(by_a_layer(), by_a_layer()), False),
    "one layer in one map": (lambda: in_one_map(*twice(by_a_layer())), False),
    "one layer in two": (lambda: pair(*twice(by_a_layer())), False),
    "one dataset twice": (lambda: zipped(*twice(rows().map(drawing(uniform)))), False),
    "its dataset twice": (lambda: zipped(*twice(rows().map(drawing(by_a_layer())))), False),
}


@pytest.mark.parametrize("name", PAIRS)
def test_two_draws_are_equal_just_where_they_are_in_plain_tensorflow(name):
    make, are_equal = PAIRS[name]
    # Or two threads would race for a generator that they share.
    in_turn = tf.data.Options()
    in_turn.autotune.enabled = in_turn.experimental_optimization.apply_default_optimizations = False
    plain = list(make().with_options(in_turn).as_numpy_iterator())

    for batches in plain, read(feed_of(make), 1, [0, 0]):
        assert set((column(batches, 0) == column(batches, 1)).flat) == {are_equal}


@pytest.mark.parametrize("is_last", [True, False])
def test_readers_of_other_files_have_other_noise_and_can_cover_for_each_other(tmp_path, is_last):
    files = [str(tmp_path / name) for name in "ab"]
    for name in files:
        tf.io.write_file(name, "row\n" * ROWS)

    def lines(filenames):
        noisy = tf.data.TextLineDataset(filenames).map(drawing(by_a_layer()))
        return (noisy if is_last else noisy.filter(lambda *_: True)).batch(2)

    feed = feed_of(lines, files=files)
    first, second = (read(feed, reader, [0, 0]) for reader in (0, 1))

    rest = read(feed, 1, [EPOCH + 2] * 2)

    np.testing.assert_equal(rest, second[ROWS // 2 + 2 :])
    assert not set(column(first, 1).flat) & set(column(second, 1).flat)


def test_rows_that_a_reader_skips_are_not_decoded(tmp_path):
    names = [str(tmp_path / f"{number}") for number in range(ROWS)]
    tf.io.write_file(names[-1], "last")

    def texts():
        files = Dataset.from_tensor_slices(names).map(tf.io.read_file)
        return files.map(drawing(by_a_layer())).batch(1)

    (last,) = read(feed_of(texts), 1, [(EPOCHS - 1) * EPOCH + ROWS // 2 - 1] * 2)

    assert last[0] == [b"last"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: rows().map(drawing(uniform)).filter(kept).repeat(2).batch(2),
        lambda: rows().filter(lambda _: uniform()[0] < 2).batch(2),
        lambda: rows().map(drawing(lambda: parameterized_truncated_normal([2]))).batch(2),
    ],
    ids=["behind a stage and a repeat", "in a filter", "a rarer operation"],
)
def test_noise_that_cannot_be_found_again_is_named(make, said):
    feed = feed_of(make)
    whole = read(feed, 1, [0, 0])
    np.testing.assert_equal(read(feed, 1, [2, 2]), whole[2:])
    assert not said

    read(feed, 1, [EPOCH + 2] * 2)

    assert "seeded noise starts again" in said[0]


@pytest.mark.parametrize("is_made_outside", [False, True])
def test_plain_functions_with_random_layers_are_seen_to_give_the_same_batches(is_made_outside):
    def fingerprint():
        outside = is_made_outside and by_a_layer()
        plain = lambda: rows().map(drawing(outside or by_a_layer())).batch(2)  # noqa: E731
        return TrainingInput(plain, RunConfig(), {}, None, StatelessMaps).fingerprint()

    assert fingerprint() == fingerprint()
