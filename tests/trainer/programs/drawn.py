"""A small Keras job of many kinds, which writes down the rows that each of its steps has seen.

`replay` gives those steps to plain Keras.
"""

import json
import os
import re
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import qnd

layers, losses, optimizers = keras.layers, keras.losses, keras.optimizers
RNG = np.random.RandomState(0)
X = RNG.normal(size=[700, 3]).astype(np.float32)
Y = np.tanh(X @ np.float32([[1], [-2], [3]]))
WEIGHTS = RNG.uniform(0.2, 2, 700).astype(np.float32)
TOKENS = RNG.randint(1, 9, [700, 4]) * (np.arange(4) <= RNG.randint(0, 4, [700, 1]))

OPTIMIZERS = {
    "sgd": lambda: optimizers.SGD(0.02, momentum=0.5),
    "adam": lambda: optimizers.Adam(0.01, epsilon=1e-3),
    "clipped": lambda: optimizers.SGD(0.1, global_clipnorm=0.3),
    "accumulating": lambda: optimizers.SGD(0.05, gradient_accumulation_steps=3),
    "averaging": lambda: optimizers.AdamW(0.01, epsilon=1e-3, use_ema=True, ema_momentum=0.8),
    "scaling": lambda: optimizers.LossScaleOptimizer(optimizers.SGD(0.02), 8, 2),
    "scheduled": lambda: optimizers.SGD(optimizers.schedules.ExponentialDecay(0.05, 3, 0.5)),
    "adagrad": lambda: optimizers.Adagrad(0.1),
}


class Witness(layers.Layer):
    """From rows' numbers to their data."""

    def __init__(self, tokens=False, **options):
        super().__init__(autocast=False, **options)
        self.tokens = tokens
        self.steps = self.add_weight((), "zeros", trainable=False, name="steps")

    def call(self, rows, training=False):
        if training and "SEEN" in os.environ:
            path = f"file://{os.environ['SEEN']}/seen-{os.getpid()}-{id(self)}"
            tf.print(tf.cast(self.steps, tf.int32), rows, summarize=-1, output_stream=path)
        if training:
            self.steps.assign_add(1)
        return tf.gather(TOKENS if self.tokens else X, rows)


def own_step(loss_of):
    class Own(keras.Model):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = loss_of(self, (self(data[0], training=True) - data[1])[:, 0] ** 2)
            self.optimizer.apply(
                tape.gradient(loss, self.trainable_weights), self.trainable_weights
            )
            return {"loss": loss}

    return Own


class OwnLoss(keras.Model):
    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return keras.ops.mean(keras.ops.abs(y - y_pred)) + sum(self.losses)


class TwoOptimizers(keras.Model):
    @tf.function
    def train_step(self, data):
        self.second = getattr(self, "second", None) or optimizers.Adam(0.02, epsilon=1e-3)
        for optimizer, layer in ((self.optimizer, "hidden"), (self.second, "head")):
            with tf.GradientTape() as tape:
                is_first = optimizer is self.optimizer
                loss = tf.reduce_mean((self(data[0], training=is_first) - data[1]) ** 2)
            variables = self.get_layer(layer).trainable_weights
            optimizer.apply(tape.gradient(loss, variables), variables)
        return {"loss": loss}


CLASSES = {
    "own mean": own_step(lambda _, errors: tf.reduce_mean(errors)),
    "own sum": own_step(lambda _, errors: tf.reduce_sum(errors) / 16),
    "own scaled": own_step(lambda _, errors: tf.nn.compute_average_loss(errors)),
    "own spread": own_step(lambda _, errors: tf.reduce_mean(tf.cumsum(errors)) / 8),
    "own loss": OwnLoss,
    "two optimizers": TwoOptimizers,
}
LOSSES = {
    "summed": lambda: losses.MeanSquaredError("sum"),
    "weighted": lambda: losses.MeanSquaredError("mean_with_sample_weight"),
}
MODELS = ["plain", "normalized", "masked", *CLASSES, *LOSSES]


def build(case):
    kind = case["model"]
    rows = keras.Input([], dtype="int32")
    x = Witness(tokens=kind == "masked")(rows)
    if kind == "masked":
        x = layers.Embedding(400_000, 3, mask_zero=True)(x)
    x = layers.Dense(4, "tanh", kernel_regularizer=keras.regularizers.L2(0.01), name="hidden")(x)
    if kind == "normalized":
        x = layers.Dropout(0.3)(layers.BatchNormalization(epsilon=0.1)(x))
    model = CLASSES.get(kind, keras.Model)(rows, layers.Dense(1, name="head")(x))
    model.compile(OPTIMIZERS[case["optimizer"]](), LOSSES.get(kind, lambda: "mse")())
    return model


def example(case, rows):
    labels = tf.gather(Y, rows)
    if case["model"] == "masked":
        return rows, tf.repeat(labels[..., None, :], 4, -2)
    return rows, labels, tf.gather(WEIGHTS, rows)


def input_fn(case):
    def parse(line):
        return example(case, tf.strings.to_number(line, tf.int32))

    def arrays(filenames):
        rows = np.int32([line for name in filenames for line in Path(name).read_text().split()])
        return tuple(np.asarray(part) for part in example(case, rows))

    return {
        "queue": lambda queue: parse(tf.compat.v1.TextLineReader().read(queue)[1]),
        "dataset": lambda filenames: tf.data.TextLineDataset(filenames).map(parse),
        "arrays": arrays,
    }[case["input"]]


def steps_seen(folder):
    steps = {}
    for file in Path(folder).glob("seen-*"):
        for line in file.read_text().splitlines():
            step, *rows = map(int, re.findall(r"\d+", line))
            assert steps.setdefault(step, rows) == rows, "each replica sees the whole batch"
    return [steps[step] for step in sorted(steps)]


def replay(case, steps):
    keras.utils.set_random_seed(1)
    model = build(case)
    batches = [example(case, tf.constant(rows)) for rows in steps]
    spec = tuple(tf.TensorSpec([None, *part.shape[1:]], part.dtype) for part in batches[0])
    dataset = tf.data.Dataset.from_generator(lambda: batches, output_signature=spec)
    model.fit(dataset, steps_per_epoch=len(steps), shuffle=False, verbose=0)
    return model


if __name__ == "__main__":
    drawn = json.loads(os.environ["CASE"])
    devices = [tf.config.LogicalDeviceConfiguration()] * drawn["devices"]
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], devices)
    qnd.def_run()(qnd.from_keras(lambda: build(drawn)), input_fn(drawn))
