"""The rows that the tasks decode are, together, the batches of the script's own pipeline."""

import numpy as np
import pytest
import tensorflow as tf
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

from qnd.fit import partial_batches
from qnd.fit.own_rows import Rewriter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
Dataset = tf.data.Dataset
TEXTS = [f"{n},{n % 3}" for n in range(23)]
TABLE = tf.constant([1.0, 5.0, 7.0])


def parse(text):
    x, y = tf.io.decode_csv(text, [0.0, 0])
    return {"x": tf.stack([x, -x])}, y


def lines():
    return Dataset.from_tensor_slices(TEXTS)


def shuffled(dataset):
    return dataset.shuffle(9, seed=1)


def drawing(x, y):
    return {"x": x["x"] + tf.random.uniform([], seed=1)}, y


def in_python(x, y):
    return x, tf.ensure_shape(tf.numpy_function(np.abs, [y], y.dtype, stateful=False), [])


def mapped(function, **options):
    return lines().map(parse).batch(8, **options).map(lambda x, y: (function(x["x"]), y))


def turned(x):
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=x[:, None, None] * tf.sin(tf.reshape(tf.range(4096.0), [64, 64, 1])),
        transforms=x[:, :1] * 0 + [0.8, -0.6, 20, 0.6, 0.8, -15, 0, 0],
        output_shape=[64, 64],
        fill_value=0,
        interpolation="BILINEAR",
    )


COMMUTING = {
    "shuffle, map": lambda: shuffled(lines()).map(parse, -1).batch(8).prefetch(-1),
    "map, shuffle": lambda: shuffled(lines().map(parse)).batch(8, drop_remainder=True),
    "one order": lambda: lines().map(parse).shuffle(9, 1, False).batch(8),
    "fewer rows than tasks": lambda: lines().map(parse).batch(7),
    "repeat": lambda: shuffled(lines().map(parse)).repeat(2).skip(1).batch(8).take(9),
    "shuffled batches": lambda: shuffled(lines().map(parse).batch(4)),
    "interleave": lambda: Dataset.range(2).interleave(lambda _: lines()).map(parse).batch(8),
    "cache, map": lambda: shuffled(lines().cache()).map(parse).batch(8),
    "two maps": lambda: lines().map(parse).map(lambda x, y: (x, TABLE[y])).batch(8),
    "zip": lambda: shuffled(Dataset.zip(Dataset.range(23), lines().map(parse))).batch(8),
    "a map over batches": lambda: mapped(lambda x: x / TABLE[:2]),
    "one that counts the rows": lambda: mapped(lambda x: x / tf.cast(tf.shape(x)[0], x.dtype)),
    "one that a step would round otherwise": lambda: mapped(turned),
    "one of fixed rows": lambda: mapped(lambda x: tf.reshape(x, [8, 1, 2]), drop_remainder=True),
}
WHOLE = {
    "nothing costly": lambda: Dataset.range(9).map(lambda x: x + 1).batch(4),
    "noise": lambda: lines().map(parse).map(drawing).batch(8),
    "python": lambda: lines().map(parse).map(in_python).batch(8),
    "filter": lambda: lines().map(parse).filter(lambda _, y: y > 0).batch(8),
    "map, cache": lambda: lines().map(parse).cache().batch(8),
    "cached batches": lambda: lines().map(parse).batch(8).cache(),
    "skipped errors": lambda: lines().map(parse).ignore_errors().batch(8),
    "padding": lambda: lines().map(parse).map(lambda _, y: tf.range(y)).padded_batch(8),
    "a mean over the batch": lambda: mapped(lambda x: x - tf.reduce_mean(x, 0)),
    "rows reversed": lambda: mapped(lambda x: x[::-1]),
    "rows doubled": lambda: mapped(lambda x: tf.concat([x, x], 0)),
}


def flat(batch):
    return [each.numpy() for each in tf.nest.flatten(batch)]


@pytest.mark.parametrize("name", COMMUTING)
def test_the_tasks_rows_make_the_scripts_batches(name):
    judge, *own = (COMMUTING[name]() for _ in range(4))
    tasks = [partial_batches.partial_dataset(each, "/") for each in own]
    for rank, each in enumerate(tasks):
        each.decode_ahead((rank, 3))

    for _ in range(2):
        for expected, *found in zip(judge, *(iter(x).batches for x in tasks), strict=True):
            np.testing.assert_equal(flat(found[1].whole), flat(expected))
            assert [each.has_all for each in found] == [found[0].rows < 3] * 3
            shares = [each.own for each in (found[:1] if found[0].has_all else found)]
            joined = [np.concatenate(each) for each in zip(*shares, strict=True)]
            np.testing.assert_equal(joined, flat(expected))
        # As a script does to plot a batch. It moves every shuffle on to its next order.
        for each in (judge, *own):
            list(each)


@pytest.mark.parametrize("name", WHOLE)
def test_what_does_not_commute_is_read_whole(name):
    assert Rewriter(tf.Variable([0, 3])).rewrite(WHOLE[name]()) is None


def of_arrays(x, rows, **options):
    adapter = ArrayDataAdapter({"a": x}, x[:, 0], batch_size=rows, **options)
    return adapter.get_tf_dataset()


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"sample_weight": np.arange(20.0)}])
def test_each_task_takes_its_own_rows_of_large_arrays(options):
    x = np.random.default_rng(0).random([20, 40_000], np.float32)
    tasks = [partial_batches.partial_arrays(of_arrays(x, 8, **options), 8) for _ in range(3)]
    for rank, each in enumerate(tasks):
        each.decode_ahead((rank, 3))

    batches = zip(of_arrays(x, 8, **options), *(iter(x).batches for x in tasks), strict=True)
    for expected, *found in batches:
        joined = [np.concatenate(each) for each in zip(*(x.own for x in found), strict=True)]
        np.testing.assert_equal([joined, flat(found[1].whole)], [flat(expected)] * 2)
        assert len({each.checksum_of_sources() for each in found}) == 1

    x[-1, -1] += 1
    assert partial_batches.partial_arrays(of_arrays(x, 8), 8).content != tasks[0].content
    assert partial_batches.partial_arrays(of_arrays(x, 4), 4) is None
