"""Models whose prediction is their step, and so whose loss is least at step `best`."""

import os

import keras
import numpy as np
import tensorflow as tf

import qnd
from qnd.process import network

v1 = tf.compat.v1


def rows(best=30):
    def input_fn():
        return np.ones([4, 1], np.float32), np.full([4, 1], best, np.float32)

    return input_fn


def graph_model(x, y=None):
    step = v1.train.get_global_step()
    prediction = x * tf.cast(step, tf.float32)
    if y is None:
        return prediction
    loss = tf.reduce_mean(abs(prediction - y))
    with tf.control_dependencies([loss]):
        return prediction, loss, step.assign_add(1)


def build():
    """It trains towards a target that is far off, by one with each step."""
    model = keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(1.0), "mae")
    return model


MODELS = {"graph": graph_model, "keras": qnd.from_keras(build)}


def held_back():
    """An evaluation says that it has begun, and waits for the file `go`."""
    print("evaluating", flush=True)
    network.wait_for("go", lambda: os.path.exists("go"))
    return rows(qnd.FLAGS.best)()


if __name__ == "__main__":
    qnd.add_flag("best", type=int)
    qnd.def_run(prepare_filename_queues=False)(graph_model, rows(10**6), held_back)
