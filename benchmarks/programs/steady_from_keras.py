"""The model and the data of steady.py, in qnd's own loop."""

import keras
import numpy as np

import qnd

layers = keras.layers


def build():
    hidden = [layers.Dense(8, "tanh"), layers.BatchNormalization(), layers.Dropout(0.1)]
    model = keras.Sequential([keras.Input([16]), *hidden, layers.Dense(1)])
    rate = keras.optimizers.schedules.PolynomialDecay(0.0025, 2000, 0.00125)
    model.compile(keras.optimizers.SGD(rate, momentum=0.5), "mse")
    return model


def examples():
    numbers = np.random.RandomState(1)
    x = numbers.normal(size=[3200, 16]).astype("float32")
    return x, np.sin(x).sum(axis=1) + numbers.normal(size=3200).astype("float32")


qnd.def_run(prepare_filename_queues=False)(qnd.from_keras(build), examples)
