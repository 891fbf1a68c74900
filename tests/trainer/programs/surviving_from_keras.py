"""All-reduce by `from_keras`, on rows that count themselves. See `faults_at`."""

import os

import keras
import numpy as np
import tensorflow as tf

import faults_at
import qnd
from qnd.process import logs

x = np.random.default_rng(1).normal(size=[242, 6]).astype("float32")


class Counting(keras.layers.Layer):
    """Its weight says how often each row has been trained on."""

    def build(self, _):
        self.seen = self.add_weight([len(x)], "zeros", trainable=False, name="seen")

    def call(self, numbers, training=False):
        if training:
            self.seen.assign_add(tf.reduce_sum(tf.one_hot(tf.cast(numbers, tf.int32), len(x)), 0))
        return tf.gather(x, tf.cast(numbers, tf.int32))


def build():
    layers = [Counting(name="counting"), keras.layers.Dense(8), keras.layers.BatchNormalization()]
    model = keras.Sequential(
        [keras.Input([]), *layers, keras.layers.Dropout(0.2), keras.layers.Dense(1)]
    )
    model.compile(keras.optimizers.SGD(0.01, 0.9), "mse")
    return model


def rows():
    logs.say("loading the rows")
    arrays = np.arange(len(x), dtype="float32"), np.tanh(x.sum(1, keepdims=True))
    if "OWN_SHUFFLE" not in os.environ:
        return arrays
    layer = keras.layers.GaussianNoise(0.5)

    def with_noise(number, target):
        return number, layer(target, training=True) + tf.random.normal([1], seed=2)

    noisy = tf.data.Dataset.from_tensor_slices(arrays).shuffle(100).map(with_noise)
    return noisy.filter(lambda *_: True) if os.environ["OWN_SHUFFLE"] == "filtered" else noisy


if __name__ == "__main__":
    if len(faults_at.FAULTS) > 1:
        faults_at.before_each_sum.append(faults_at.pace)
    logs.say(f"its size is in {os.environ.get('QND_SIZE_FILE')}")
    qnd.def_run(prepare_filename_queues=False)(qnd.from_keras(build), rows)
