"""Small data and models for the cases."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from packaging.version import Version

# Older ones trace a step once, for any number of rows, and other parts of it then need them all.
KERAS = Version(keras.__version__).release
RNG = np.random.RandomState(0)
# 26 rows in batches of 8 leave a last batch with fewer rows than three tasks.
X = RNG.normal(size=[26, 3]).astype(np.float32)
Y = np.tanh(X @ np.float32([[1], [-2], [3]]))
CLASSES = (Y[:, 0] > 0).astype(np.int64)
WEIGHTS = RNG.uniform(0.2, 2, 26).astype(np.float32)
TOKENS = RNG.randint(1, 9, [26, 4]) * (np.arange(4) <= RNG.randint(0, 4, [26, 1]))


def dense(*more, kind=keras.Sequential, optimizer="sgd", loss="mse", **options):
    hidden = layers.Dense(4, "tanh", kernel_regularizer=keras.regularizers.L2(0.01))
    model = kind([hidden, *more, layers.Dense(1, dtype="float32")])
    model.compile(optimizer, loss, **options)
    return model


def fit(model, *data, **options):
    arrays = {} if len(data) == 1 else {"batch_size": 8}
    return model, model.fit(*(data or (X, Y)), **{"epochs": 2, "verbose": 0} | arrays | options)


def dataset():
    return tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(26).batch(8)
