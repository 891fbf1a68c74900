"""TensorFlow's own kernels judge the numbers of a share, and those of a stream kept outside."""

import random

import numpy as np
import pytest
import tensorflow as tf

from qnd.keras_model.step.function import SplitFunction
from qnd.keras_model.step.partition import Reach
from qnd.keras_model.step.shards import LocalShares

DRAWS = {
    "uniform": lambda shape: tf.random.uniform(shape),
    "double": lambda shape: tf.random.normal(shape, dtype=tf.float64),
    "half": lambda shape: tf.random.uniform(shape, dtype=tf.float16),
    "integers": lambda shape: tf.random.uniform(shape, 0, 1000, tf.int64),
    "truncated": lambda shape: tf.random.truncated_normal(shape, seed=3),
    "shuffled": lambda shape: tf.random.shuffle(tf.cumsum(tf.ones(shape))),
    "stateless": lambda shape: tf.random.stateless_normal(shape, [1, 2]),
}


@pytest.mark.parametrize("name", DRAWS)
def test_call_after_call_the_shares_draw_what_the_kernel_does(name):
    def noisy(x):
        product = tf.matmul(x, tf.eye(3))
        return product + tf.cast(DRAWS[name](tf.shape(product)), tf.float32)

    tf.random.set_seed(1)
    function = tf.function(noisy, autograph=False).get_concrete_function(tf.TensorSpec([None, 3]))
    split = SplitFunction(function)
    split.find_batch([tf.zeros([3, 3])])
    split.adopt(Reach(0))
    in_shares = split.traced(
        lambda x: split.emit_split(x, LocalShares([split.even_share(x, n, 3) for n in range(3)]))
    )

    for rows in random.Random(0).choices(range(3, 40), k=12):
        x = tf.zeros([rows, 3])
        np.testing.assert_array_equal(in_shares(x)[0], function(x))
