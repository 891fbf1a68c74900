"""A small CNN on arrays, in qnd's own loop."""

import keras
import numpy as np

import qnd

layers = keras.layers


def build():
    stages = [(layers.Conv2D(n, 3, activation="relu"), layers.MaxPool2D()) for n in (32, 64)]
    hidden = [*stages[0], *stages[1], layers.Flatten(), layers.Dense(128, "relu")]
    model = keras.Sequential([keras.Input([28, 28, 1]), *hidden, layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def examples():
    numbers = np.random.RandomState(0)
    return numbers.rand(6400, 28, 28, 1).astype(np.float32), numbers.randint(10, size=6400)


qnd.def_run(prepare_filename_queues=False)(qnd.from_keras(build), examples)
