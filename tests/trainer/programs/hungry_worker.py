"""All but the master hold 500 MiB more, and wait for their input. KIND=fit|keras|graph."""

import os
import sys
import time

import keras
import numpy as np
import tensorflow as tf

import qnd

kind, is_worker = os.environ["KIND"], os.environ["QND_IS_LEADER"] == "0"
held = b"x" * (is_worker * 500 << 20)
STEPS = int(os.environ.get("STEPS", 1500 if kind == "graph" else 60))


def batches():
    def rows():
        for _ in range(STEPS):
            time.sleep(0.2 * is_worker)
            yield np.ones([4, 2], "f"), np.ones([4, 1], "f")

    signature = tf.TensorSpec([4, 2]), tf.TensorSpec([4, 1])
    return tf.data.Dataset.from_generator(rows, output_signature=signature).repeat()


def build():
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def graph(x, y):
    loss = tf.reduce_mean((keras.layers.Dense(1)(x) - y) ** 2)
    train = tf.compat.v1.train
    return x, loss, train.GradientDescentOptimizer(0.01).minimize(loss, train.get_global_step())


if kind == "fit":
    build().fit(batches(), steps_per_epoch=STEPS, verbose=0)
else:
    run = qnd.def_run(batch_inputs=False, prepare_filename_queues=False)
    sys.argv += [f"--train_steps={STEPS}", "--eval_steps=1"]
    run(graph if kind == "graph" else qnd.from_keras(build), batches, batches)
