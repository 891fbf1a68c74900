"""A job in which one part is slow: one_slow_part.py keras|graph|fit input|step TASK."""

import os
import sys
import time

import keras
import numpy as np
import tensorflow as tf

import qnd
from qnd.training import progress, time_shares

kind, slow = sys.argv.pop(1), sys.argv.pop(1)
is_slow = os.path.basename(os.getcwd()) == sys.argv.pop(1)
time_shares.WINDOW_SECONDS, progress.SECONDS_PER_LINE = 1, 0.1
STEPS = 40


def delayed(x, where):
    def wait(value):
        time.sleep(0.1 * (is_slow and slow == where))
        return value

    zero = tf.numpy_function(wait, [tf.stop_gradient(tf.reduce_sum(x)) * 0], tf.float32)
    # A Keras step whose gradients depended on Python would not be split. Its sum waits anyway.
    return x if where == "step" and kind != "graph" else x + tf.reshape(zero, [])


def batches():
    rows = tf.data.Dataset.from_tensors((np.ones([4, 2], "f"), np.ones([4, 1], "f"))).repeat(1000)
    return rows.map(lambda x, y: (delayed(x, "input"), y))


def build():
    delay = keras.layers.Lambda(lambda x: delayed(x, "step"), output_shape=(2,))
    model = keras.Sequential([keras.Input([2]), delay, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def graph(x, y):
    loss = tf.reduce_mean((keras.layers.Dense(1)(delayed(x, "step")) - y) ** 2)
    train = tf.compat.v1.train
    return x, loss, train.GradientDescentOptimizer(0.01).minimize(loss, train.get_global_step())


if kind == "fit":
    build().fit(batches(), steps_per_epoch=STEPS, verbose=0)
else:
    sys.argv.append(f"--train_steps={STEPS}")
    run = qnd.def_run(batch_inputs=False, prepare_filename_queues=False)
    run(graph if kind == "graph" else qnd.from_keras(build), batches)
