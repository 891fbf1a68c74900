"""An ordinary script for Fashion-MNIST, with three constants to tune."""

import gzip
import os
from pathlib import Path

import keras
import numpy as np

RATE = 0.001
UNITS = 128
DROPOUT = 0.0
EPOCHS = 10


def read(name, header_bytes):
    content = gzip.decompress(Path(os.environ["FASHION_MNIST"], name).read_bytes())
    return np.frombuffer(content, np.uint8, offset=header_bytes).reshape(60_000, -1)


x = read("train-images-idx3-ubyte.gz", 16) / np.float32(255)
y = read("train-labels-idx1-ubyte.gz", 8)
keras.utils.set_random_seed(0)
layers = keras.layers
model = keras.Sequential(
    [layers.Dense(UNITS, "relu"), layers.Dropout(DROPOUT), layers.Dense(10, "softmax")]
)
model.compile(keras.optimizers.Adam(RATE), "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x, y, batch_size=128, epochs=EPOCHS, validation_split=1 / 6, verbose=0)
model.save("model.keras")
