"""Trains by all-reduce, through `from_keras` or an ordinary `fit`. A task is held up as it is told.

`held_up.py WAY TROUBLE`, with the stall timeout in QND_STALL_SECS.
"""

import ctypes
import os
import sys
import time

import keras
import numpy as np
import tensorflow as tf

import qnd

way, trouble = sys.argv[1:]
X = np.ones([4, 1], np.float32)


def hold_up(*_):
    if trouble == "busy":  # For longer than a follower would wait for a leader that is frozen.
        time.sleep(5)
    elif trouble == "frozen":  # It keeps the lock that all of Python's threads need.
        ctypes.PyDLL(None).sleep(600)


def build():
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


def stuck_in_the_input():
    time.sleep(600)


def batches():
    for number in range(6):
        if number == 4 and trouble == "stuck":
            stuck_in_the_input()
        yield X, X


def dataset():
    return tf.data.Dataset.from_generator(batches, output_signature=(tf.TensorSpec([4, 1]),) * 2)


def evaluation_batches():
    hold_up()
    yield X, X


if way == "fit":
    held = keras.callbacks.LambdaCallback(on_epoch_end=hold_up)
    build().fit(batches(), steps_per_epoch=6, verbose=0, callbacks=[held])
else:
    del sys.argv[1:]
    seconds = int(os.environ["QND_STALL_SECS"])
    run = qnd.def_run(batch_inputs=False, prepare_filename_queues=False)
    qnd.FLAGS.set_defaults(stall_timeout_secs=seconds, train_steps=6)
    run(qnd.from_keras(build), dataset, evaluation_batches)
