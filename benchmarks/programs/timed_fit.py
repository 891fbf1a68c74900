"""Ordinary Keras scripts, each of whose epochs is a turn: timed_fit.py KIND BATCH STEPS PHOTOS.

With TF_USE_LEGACY_KERAS it is the same model in Keras 2, under MultiWorkerMirroredStrategy.
"""

import os
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

kind, batch, steps, photos = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
if is_mirrored := "TF_USE_LEGACY_KERAS" in os.environ:
    import tf_keras as keras

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
else:
    import keras

    strategy = tf.distribute.get_strategy()

import turns  # noqa: E402

layers = keras.layers
keras.utils.set_random_seed(1)


def convolutions(x, *widths):
    for width in widths:
        x = layers.MaxPool2D()(layers.Conv2D(width, 3, activation="relu")(x))
    return layers.Dense(128, "relu")(layers.Flatten()(x))


def augmented(x):
    x = layers.RandomRotation(0.1)(layers.RandomFlip("horizontal")(x))
    return convolutions(layers.Rescaling(1 / 255)(x), 16, 32, 64, 64)


def resnet(x):
    """ResNet-20."""

    def normalised(x, width, size=3, strides=1):
        x = layers.Conv2D(width, size, strides, "same", use_bias=False)(x)
        return layers.BatchNormalization(synchronized=is_mirrored)(x)

    x = layers.ReLU()(normalised(x, 16))
    for width in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        strides = width // x.shape[-1]
        y = normalised(layers.ReLU()(normalised(x, width, 3, strides)), width)
        x = layers.ReLU()(y + (x if strides == 1 else normalised(x, width, 1, strides)))
    return layers.GlobalAvgPool2D()(x)


def transformer(x):
    x = layers.Embedding(2000, 128)(x)
    for _ in range(2):
        y = layers.MultiHeadAttention(4, 32, dropout=0.1)(x, x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(y))
        y = layers.Dense(128)(layers.Dense(512, "relu")(x))
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(y))
    return layers.GlobalAvgPool1D()(x)


def text(x):
    return layers.GlobalMaxPool1D()(layers.Conv1D(128, 5)(layers.Embedding(20_000, 64)(x)))


class Photos(keras.utils.Sequence):
    def __init__(self):
        super().__init__()
        self.paths = sorted(Path(photos).glob("*/*.jpg"))

    def __len__(self):
        return steps

    def __getitem__(self, number):
        paths = self.paths[number * batch :][:batch]
        images = [
            keras.utils.load_img(x, target_size=shape[:2], interpolation="bilinear") for x in paths
        ]
        return np.array(images, "f"), np.array([int(each.parent.name) for each in paths])


shape, hidden = {
    **dict.fromkeys(["jpeg", "pydataset"], ([128, 128, 3], augmented)),
    **dict.fromkeys(["resnet", "evaluate", "predict"], ([32, 32, 3], resnet)),
    **dict.fromkeys(["transformer", "xla"], ([64], transformer)),
    "tape": ([32, 32, 3], lambda x: convolutions(x, 64, 128)),
    **dict.fromkeys(["small", "grouped"], ([32], layers.Dense(64, "relu"))),
    "cnn": ([28, 28, 1], lambda x: convolutions(x, 32, 64)),
    "dense": ([784], lambda x: layers.Dense(2048, "relu")(layers.Dense(2048, "relu")(x))),
    "lstm": ([28, 28], layers.LSTM(128)),
    "text": ([100], text),
}[kind]

takes_words = hidden in (transformer, text)
if kind == "jpeg":
    batches = keras.utils.image_dataset_from_directory(
        photos, image_size=shape[:2], batch_size=batch, seed=1
    ).take(steps)
else:
    size = [batch * steps, *shape]
    x = np.random.randint(2000, size=size) if takes_words else np.random.rand(*size).astype("f")
    rows = tf.data.Dataset.from_tensor_slices((x, np.random.randint(10, size=len(x))))
    batches = rows.batch(batch).cache()
# With the autotuner, plain Keras may wait seconds at an epoch's end.
options = tf.data.Options()
options.autotune.enabled = False
batches = batches.with_options(options)
if kind == "pydataset":
    # Keras makes a dataset of it, which needs those options too.
    batches, make = Photos(), tf.data.Dataset.from_generator
    tf.data.Dataset.from_generator = lambda *x, **y: make(*x, **y).with_options(options)

with strategy.scope():
    inputs = keras.Input(shape, dtype="int64" if takes_words else "float32")
    model = keras.Model(inputs, layers.Dense(10, "softmax")(hidden(inputs)))
    loss = "sparse_categorical_crossentropy"
    model.compile(
        "adam",
        loss,
        metrics=["accuracy"],
        jit_compile=kind == "xla",
        steps_per_execution=32 if kind == "grouped" else 1,
    )


def train_step(x, y):
    with tf.GradientTape() as tape:
        losses = keras.losses.sparse_categorical_crossentropy(y, model(x, training=True))
        loss = tf.reduce_sum(losses) / batch
    weights = model.trainable_weights
    model.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
    return loss


@tf.function
def step(x, y):
    if is_mirrored:
        return strategy.reduce("sum", strategy.run(train_step, (x, y)), None)
    return train_step(x, y)


turns.wait()
while kind == "tape":
    turns.wait([step(*each) for each in strategy.experimental_distribute_dataset(batches)][-1])
while kind == "evaluate":
    turns.wait(model.evaluate(batches, verbose=0)[0])
while kind == "predict":
    turns.wait(model.predict(batches, verbose=0)[:, 0].mean())
turn = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: turns.wait(logs["loss"]))
model.fit(batches, epochs=1000, callbacks=[turn], verbose=0)
