"""An ordinary Keras script that times its own epochs: timed_fit.py KIND BATCH STEPS."""

import statistics
import sys
import time

import keras
import numpy as np
import tensorflow as tf

layers = keras.layers
kind, batch, steps = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
keras.utils.set_random_seed(1)
images = np.random.rand(batch * steps, 28, 28, 1).astype(np.float32)
labels = np.random.randint(10, size=len(images))

if kind == "cnn":
    stages = [(layers.Conv2D(n, 3, activation="relu"), layers.MaxPool2D()) for n in (32, 64)]
    hidden = [*stages[0], *stages[1], layers.Flatten(), layers.Dense(128, "relu")]
elif kind == "lstm":
    hidden = [layers.Reshape([28, 28]), layers.LSTM(128)]
elif kind == "text":
    images = np.random.randint(20_000, size=[len(images), 100])
    hidden = [layers.Embedding(20_000, 64), layers.Conv1D(128, 5), layers.GlobalMaxPool1D()]
else:
    hidden = [layers.Flatten(), layers.Dense(2048, "relu"), layers.Dense(2048, "relu")]
inputs = keras.Input(images.shape[1:], dtype=images.dtype.name)
model = keras.Sequential([inputs, *hidden, layers.Dense(10, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])

ends = []
timer = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.monotonic()))
# One iterator for all epochs. With arrays, plain Keras may wait seconds for its autotuner in each.
batches = tf.data.Dataset.from_tensor_slices((images, labels)).batch(batch).cache().repeat()
model.fit(batches, steps_per_epoch=steps, epochs=4, callbacks=[timer], verbose=0)
print(f"rate={len(images) / statistics.median(np.diff(ends))}")
