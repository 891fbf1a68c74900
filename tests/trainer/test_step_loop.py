"""Many steps in one call give just what one step a call gives."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import qnd
from qnd.engines.graph import training
from training import steps_taken, weights

v1 = tf.compat.v1
ROWS = np.random.RandomState(0).normal(size=[50, 3]).astype(np.float32)


def layers(x):
    x = keras.layers.BatchNormalization()(keras.layers.Dense(4)(x), training=True)
    return keras.layers.Dropout(0.5)(x, training=True)


def branches(x):
    x = keras.layers.Dense(4)(x)
    x = tf.cond(v1.train.get_global_step() % 2 > 0, lambda: x * 2, lambda: x + 1)
    return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, tf.tanh(y)), (0, x))[1]


def lookups(x):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["1"], [1]), 0)
    rows = table.lookup(tf.strings.as_string(tf.cast(x > 0, tf.int32)))
    return tf.gather(v1.get_variable("vectors", [2, 600]), rows) + np.ones(1200, np.float32)[:600]


def noisy(x):
    return keras.layers.Dense(4)(x + tf.random.normal([3]))


def summarized(x):
    v1.summary.scalar("mean", tf.reduce_mean(x))
    return layers(x)


def noisy_and_summarized(x):
    return summarized(x + tf.random.normal([3]))


def old_variable(x):
    return x * v1.get_variable("scale", [], use_resource=False)


@pytest.mark.parametrize(
    ("network", "is_looped"),
    [
        *[(each, True) for each in (layers, branches, lookups, noisy, summarized)],
        *[(each, False) for each in (noisy_and_summarized, old_variable)],
    ],
)
@pytest.mark.thorough(after=3)
def test_the_loop_changes_no_result(network, is_looped, tmp_path, monkeypatch, capsys):
    def model_fn(features, mode):
        loss = tf.reduce_mean((network(features) - 1) ** 2)
        train_op = v1.train.AdamOptimizer(0.01).minimize(loss, v1.train.get_global_step())
        return qnd.EstimatorSpec(mode, loss=loss, train_op=train_op)

    def train(name):
        config = qnd.RunConfig(tmp_path / name, tf_random_seed=1, save_summary_steps=7)
        qnd.Estimator(model_fn, config=config).train(qnd.inputs.numpy_input_fn(ROWS, None, 4, 2))
        assert steps_taken(capsys.readouterr().out) == 25
        return weights(tmp_path / name)

    loops, make_loop = [], training.make_loop
    monkeypatch.setattr(
        training, "make_loop", lambda *a, **k: loops.append(make_loop(*a, **k)) or loops[0]
    )
    looped = train("looped")
    monkeypatch.setattr(training, "make_loop", lambda *a, **k: None)
    plain = train("plain")

    assert (loops[0] is not None) == is_looped
    for name, value in plain.items():
        np.testing.assert_allclose(looped[name], value, atol=1e-5, err_msg=name)
