"""A trace stands for an eager call only while all that the call's Python can read is the same."""

import argparse
import itertools
import time

import keras
import numpy as np
import pytest

from qnd.fit.calls import guards


def layer_that_reads(thing):
    def helper():
        return thing

    class Reading(keras.Layer):
        def call(self, x):
            return x if helper() else -x

    return Reading()


@pytest.mark.parametrize(
    ("thing", "change"),
    [
        ({"scale": 1}, lambda x: x.update(scale=1.0)),
        ([1], lambda x: x.append(2)),
        (np.ones(3), lambda x: x.fill(2)),
        (argparse.Namespace(beta=0.1), lambda x: setattr(x, "beta", 0.2)),
        (keras.layers.Dropout(0.1), lambda x: setattr(x, "rate", 0.2)),
        (keras.layers.Dense(1), lambda x: setattr(x, "trainable", False)),
        (keras.regularizers.L2(0.1), lambda x: setattr(x, "l2", 0.2)),
    ],
)
def test_a_change_behind_a_helper_is_seen(thing, change):
    layer = layer_that_reads(thing)
    before = guards.snapshot(layer)
    assert guards.snapshot(layer) == before

    change(thing)

    assert guards.snapshot(layer) != before


@pytest.mark.parametrize(
    "thing",
    [time.time, itertools.count(), iter([1]), np.random.default_rng(0), np.ones(1 << 20)],
    ids=["clock", "counter", "iterator", "generator", "large array"],
)
def test_what_cannot_be_watched_keeps_the_call_eager(thing):
    with pytest.raises(guards.OpaqueError):
        guards.snapshot(layer_that_reads(thing))


def test_calls_and_new_weights_change_nothing():
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(2), keras.layers.Dropout(0.5)])
    model(np.ones([2, 2]))
    before = guards.snapshot(model)

    model(np.ones([2, 2]), training=True)
    model.set_weights([each + 1 for each in model.get_weights()])

    assert guards.snapshot(model) == before
