"""Trains with all that a fault could spoil, and writes what came of it. See `faults_at`."""

import json
import os
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import faults_at

KIND = sys.argv[1]
keras.utils.set_random_seed(1)
x = np.random.normal(size=[250, 6]).astype("float32")
y = np.tanh(x.sum(1, keepdims=True))


def build(width=8):
    layers = [
        keras.layers.Dense(width, use_bias=False),
        keras.layers.BatchNormalization(),
        keras.layers.Activation("tanh"),
        keras.layers.Dropout(0.2),
        keras.layers.Dense(width, "tanh"),
        keras.layers.Dense(1),
    ]
    return keras.Sequential([keras.Input([6]), *layers])


class Noisy(keras.Sequential):
    def train_step(self, data):
        return super().train_step((data[0] + tf.random.normal(tf.shape(data[0]), 0, 0.1), data[1]))


class Batches(keras.utils.PyDataset):
    order = np.arange(250)

    def __len__(self):
        return 10

    def __getitem__(self, number):
        return x[self.order[25 * number :][:25]], y[self.order[25 * number :][:25]]

    def on_epoch_end(self):
        self.order = np.random.permutation(self.order)


def records():
    def decode(text):
        row = tf.reshape(tf.io.decode_raw(text, tf.float32), [7])
        return row[:6], row[6:]

    texts = [row.tobytes() for row in np.hstack([x, y])]
    return tf.data.Dataset.from_tensor_slices(texts).shuffle(250).map(decode).batch(24).prefetch(2)


def own_share():
    import qnd

    def share(index, count):
        parts = (each[:240].reshape(10, count, 24 // count, -1)[:, index] for each in (x, y))
        return tf.data.Dataset.from_tensor_slices(tuple(parts))

    return qnd.fit.own_share(share)


class Events(keras.callbacks.Callback):
    def on_train_begin(self, logs):
        self.losses = []

    def on_train_batch_end(self, batch, logs):
        self.losses.append(logs["loss"])
        faults_at.pace()

    def on_test_batch_begin(self, batch, logs):
        faults_at.event("validation")

    def on_epoch_end(self, epoch, logs):
        faults_at.event("epoch_end")
        # It keeps one file, so a new leader must not bring an earlier one back.
        Path(f"epoch-{epoch}.txt").write_text(str(epoch))
        Path(f"epoch-{epoch - 1}.txt").unlink(missing_ok=True)
        if "MLFLOW_TRACKING_URI" in os.environ:
            mlflow.log_metric("own", logs["loss"], step=epoch)

    def on_train_end(self, logs):
        faults_at.event("train_end")


def fit():
    model, events = Noisy(build().layers), Events()
    model.compile(keras.optimizers.SGD(0.02, 0.9, weight_decay=0.01), "mse", metrics=["mae"])
    data = {"arrays": {"x": x, "y": y, "batch_size": 24}, "py": {"x": Batches()}}
    data = data.get(KIND) or {"x": own_share() if KIND == "share" else records(), "shuffle": False}
    first = model.fit(**data, verbose=0).history
    board = keras.callbacks.TensorBoard("board", update_freq=1)
    callbacks = [events, keras.callbacks.CSVLogger("log.csv"), board]
    second = model.fit(
        **data,
        epochs=int(sys.argv[2]),
        validation_data=(x[:60], y[:60]),
        validation_batch_size=30,
        callbacks=callbacks,
        verbose=0,
    ).history
    faults_at.event("after_fit")
    log = np.loadtxt("log.csv", delimiter=",", skiprows=1)
    return [*first.values(), *second.values(), events.losses, log, *model.get_weights()]


def loop():
    model, optimizer, mean = build(512), keras.optimizers.SGD(0.002), keras.metrics.Mean()

    @tf.function
    def step(rows, labels):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(rows, training=True) - labels) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        mean.update_state(loss)
        return loss

    losses, means = [], []
    for _ in range(int(sys.argv[2])):
        for rows in np.random.permutation(250).reshape(2, 125):
            losses.append(float(step(x[rows], y[rows])))
            faults_at.pace()
        means.append(float(mean.result()))
        mean.reset_state()
    return [losses, means, *model.get_weights()]


if "MLFLOW_TRACKING_URI" in os.environ:
    import mlflow

    mlflow.start_run()
    mlflow.log_param("started", os.getpid())
    mlflow.log_metric("rows", len(x))
found = loop() if KIND == "loop" else fit()
Path("result.json").write_text(json.dumps(np.concatenate(list(map(np.ravel, found))).tolist()))
