"""Each kind of data that `fit` takes."""

import os
import tempfile
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from keras import layers, optimizers

from fit_cases.common import CLASSES, KERAS, X, Y, dataset, dense, fit
from fit_cases.registry import case


@case(tasks=[1, 2, 3], whole=["Reshape", "Tile"] * (KERAS < (3, 13)))
def class_weights_and_a_split():
    model = dense(
        optimizer=optimizers.Adam(0.02, epsilon=1e-3, global_clipnorm=0.2),
        loss=keras.losses.BinaryCrossentropy(from_logits=True),
        metrics=[keras.metrics.AUC(from_logits=True), keras.metrics.Precision(thresholds=0)],
    )
    return fit(model, X, CLASSES, class_weight={0: 1, 1: 3}, validation_split=0.3)


@case()
def frames_dicts_and_heads():
    x = {"a": keras.Input([2]), "b": keras.Input([1])}
    joined = layers.Concatenate()(list(x.values()))
    heads = {"y": layers.Dense(1, name="y")(joined), "c": layers.Dense(2, name="c")(joined)}
    model = keras.Model(x, heads)
    losses = {"y": "mae", "c": keras.losses.SparseCategoricalCrossentropy(from_logits=True)}
    model.compile("sgd", losses, metrics={"c": ["accuracy"]})
    frame = pd.DataFrame(X)
    data = {"a": frame[[0, 1]], "b": frame[[2]]}, {"y": Y, "c": CLASSES}
    return fit(model, *data, validation_data=data, validation_batch_size=7)


@case()
def a_repeating_dataset_and_a_later_epoch():
    options = {"steps_per_epoch": 3, "initial_epoch": 2, "epochs": 4, "validation_steps": 2}
    return fit(dense(), dataset().repeat(), validation_data=dataset(), **options)


@case()
def a_dataset_of_unknown_length():
    return fit(dense(steps_per_execution=3), dataset().filter(lambda *_: True))


class Batches(keras.utils.PyDataset):
    order = np.arange(26)

    def __len__(self):
        return 7

    def __getitem__(self, number):
        rows = self.order[4 * number :][:4]
        return self.changed(X[rows], number), Y[rows]

    def changed(self, x, number):
        return x

    def on_epoch_end(self):
        self.order = np.random.permutation(26)


@case(has_own_rows=True)
def a_py_dataset():
    return fit(dense(), Batches(), validation_data=Batches())


@case(has_own_rows=True, is_thorough=True)
def a_py_dataset_with_several_steps_in_a_call():
    return fit(dense(steps_per_execution=2), Batches(), epochs=3, steps_per_epoch=7)


@case(is_thorough=True)
def a_py_dataset_with_augmentation():
    class Noisy(Batches):
        def changed(self, x, number):
            return x + np.random.rand()

    return fit(dense(), Noisy())


def fit_changing_at(*numbers):
    class Counting(Batches):
        def changed(self, x, number):
            if number in numbers:
                seen.append(number)
            return x * sum(seen[-1:]) * 0.2

    seen = []
    return fit(dense(), Counting(), shuffle=False)


@case(has_own_rows=True)
def a_py_dataset_that_changes_at_one_batch():
    return fit_changing_at(5)


@case(tasks=[2], has_own_rows=True, whole=["sends its batches"], is_thorough=True)
def a_py_dataset_that_changes_out_of_order_in_a_follower():
    return fit_changing_at(5, 6)


@case(tasks=[2], whole=["sends its batches"], is_thorough=True)
def a_py_dataset_with_a_state_that_python_cannot_see():
    class Reading(Batches):
        def changed(self, x, number):
            return x * os.read(file, 1)[0] / 50

    with tempfile.TemporaryFile(buffering=0) as numbers:
        numbers.write(bytes(range(99)))
        os.lseek(file := numbers.fileno(), 0, 0)
        return fit(dense(), Reading())


@case()
def a_generator():
    batches = ((X[at % 20 :][:6], Y[at % 20 :][:6]) for at in range(999))
    yield fit(dense(), batches, steps_per_epoch=3)
    if "QND_IS_LEADER" in os.environ:  # Tasks that read ahead would each lose other batches.
        assert np.array_equal(next(batches)[0], X[6:12])


def fit_images(folder):
    for number, (row, kind) in enumerate(zip(X, CLASSES, strict=True)):
        Path(folder, str(kind)).mkdir(parents=True, exist_ok=True)
        keras.utils.save_img(f"{folder}/{kind}/{number}.png", np.tile(row, [2, 2, 1]))
    images = keras.utils.image_dataset_from_directory(folder, image_size=(2, 2), batch_size=8)
    next(iter(images))  # As for a plot.
    model = keras.Sequential([layers.RandomFlip(), layers.Flatten(), layers.Dense(1)])
    model.compile("sgd", "mse")
    return fit(model, images.map(lambda x, y: (x / 255, y)), validation_data=images, epochs=3)


@case(has_own_rows=True)
def images_from_a_directory():
    return fit_images(os.path.abspath("images"))


@case(is_thorough=True)
def images_whose_names_differ_among_the_tasks():
    with tempfile.TemporaryDirectory() as folder:
        return fit_images(folder)


@case(has_own_rows=True, is_thorough=True)
def records_that_are_parsed_before_a_shuffle():
    with tf.io.TFRecordWriter("rows.tfrecord") as file:
        for row in np.hstack([X, Y]):
            file.write(row.tobytes())

    def parse(record):
        row = tf.reshape(tf.io.decode_raw(record, tf.float32), [4])
        return row[:3], row[3:]

    rows = tf.data.TFRecordDataset("rows.tfrecord").map(parse).shuffle(10).batch(8)
    model = dense(layers.BatchNormalization(), steps_per_execution=2)
    yield fit(model, rows, epochs=3)
    yield fit(model, rows.repeat(), steps_per_epoch=6)


@case()
def an_input_of_unknown_length_with_noise_and_decay():
    model = dense(layers.Dropout(0.3), optimizer=optimizers.AdamW(0.02, weight_decay=0.5))
    rows = tf.data.Dataset.from_tensor_slices((X[:24], Y[:24])).filter(lambda *_: True)
    return fit(model, rows.batch(8), epochs=3)
