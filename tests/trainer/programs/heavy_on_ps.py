"""A step that is all traffic or all work: heavy_on_ps.py keras|graph traffic|work."""

import sys

import keras
import numpy as np
import tensorflow as tf

import qnd
from qnd.training import progress, time_shares

kind, heavy = sys.argv.pop(1), sys.argv.pop(1)
time_shares.WINDOW_SECONDS, progress.SECONDS_PER_LINE = 2, 0
# A large weight that is fetched for one of its numbers, or a small one that is used a lot.
size, rows, uses = (16_000_000, 1, 1) if heavy == "traffic" else (1, 20_000, 10)
width = 64


class Offset(keras.layers.Layer):
    def build(self, _):
        self.numbers = self.add_weight([size], "zeros", trainable=False, name="numbers")

    def call(self, x):
        return x + tf.convert_to_tensor(self.numbers)[0]


def apply(x):
    x = Offset(name="offset")(x)
    layer = keras.layers.Dense(width, "tanh", name="only")
    for _ in range(uses):
        x = layer(x)
    return x


def build():
    model = keras.Model(x := keras.Input([width]), apply(x))
    model.compile("sgd", "mse")
    return model


def graph(x, y):
    loss, train = tf.reduce_mean((apply(x) - y) ** 2), tf.compat.v1.train
    return x, loss, train.GradientDescentOptimizer(0.01).minimize(loss, train.get_global_step())


def batches():
    ones = tf.data.Dataset.from_tensors(np.ones([1, width], "f"))
    return ones.map(lambda x: (tf.tile(x, [rows, 1]),) * 2).repeat()


run = qnd.def_run(batch_inputs=False, prepare_filename_queues=False)
run(graph if kind == "graph" else qnd.from_keras(build), batches)
