"""Training, evaluation and prediction outside `fit`."""

import os

import keras
import numpy as np
import tensorflow as tf
from keras import layers, optimizers

from fit_cases.common import TOKENS, X, Y, dense
from fit_cases.registry import case

IS_LEADER = os.environ.get("QND_IS_LEADER", "1") == "1"


def noisy_model():
    return dense(layers.BatchNormalization(epsilon=0.1), layers.Dropout(0.3))


def step_of(model, optimizer):
    def step(x, y):
        with tf.GradientTape() as tape:
            predicted = model(x + 0.1 * tf.random.normal(tf.shape(x)), training=True)
            loss = tf.math.reduce_std(predicted - y) + tf.add_n(model.losses)
        gradients = tape.gradient(loss, model.trainable_weights)
        optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
        return loss

    return step


def loop(step, epochs=3):
    batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8)
    return {"loss": [float(step(*batch)) for _ in range(epochs) for batch in batches]}


@case(tasks=[1, 2, 3], shares_calls=True)
def a_loop_in_a_function():
    model = noisy_model()
    return model, loop(tf.function(step_of(model, optimizers.SGD(0.05, momentum=0.9))))


@case(shares_calls=True)
def an_eager_loop():
    model = noisy_model()
    return model, loop(step_of(model, optimizers.SGD(0.05, momentum=0.9)))


@case(shares_calls=True)
def an_eager_loop_with_masks_a_table_and_an_unused_head():
    tokens = keras.Input([4], dtype="int64")
    x = layers.Embedding(9, 3, mask_zero=True)(tokens)
    model = keras.Model(tokens, [layers.Dense(1, activity_regularizer="l2")(x), layers.Dense(1)(x)])
    optimizer, losses, unused = optimizers.Adagrad(0.1), [], []
    for at in range(6 + IS_LEADER):  # No other task comes to its last call.
        batch = TOKENS[at : at + 8]
        with tf.GradientTape() as tape:
            loss = keras.losses.MeanSquaredError()(batch[..., None] / 9, model(batch)[0])
            loss += sum(model.losses)
        gradients = tape.gradient(loss, model.trainable_weights)
        optimizer.apply(gradients[:3], model.trainable_weights[:3])
        losses.append(float(loss))
        unused.append(sum(each is None for each in gradients))
    return model, {"loss": losses, "unused": unused}


@case(shares_calls=True)
def a_traced_call_with_an_unused_head_under_an_eager_tape():
    rows = keras.Input([3])
    model = keras.Model(rows, [layers.Dense(1)(rows), layers.Dense(1)(rows)])
    call, optimizer = tf.function(model), optimizers.SGD(0.1, weight_decay=0.5)
    for _ in range(2):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(call(tf.constant(X[:8]))[0] ** 2)
        gradients = tape.gradient(loss, model.trainable_weights)
        optimizer.apply(gradients, model.trainable_weights)
    return model, {"unused": [sum(each is None for each in gradients)]}


@case(shares_calls=True)
def an_eager_model_that_reads_and_changes_python_state():
    settings = {"scale": 1.0}

    class Scaled(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = dense()

        def call(self, x):
            return self.inner(x) * settings["scale"]

    class Counting(Scaled):
        calls = 0

        def call(self, x):
            self.calls += 1
            return self.inner(x) * np.random.uniform() / self.calls

    results = []
    for model in (Scaled(), Counting()):
        step, losses = step_of(model, optimizers.SGD(0.05)), []
        for settings["scale"] in (1.0, 0.5):
            losses += loop(step, epochs=2)["loss"]
        results.append((model, {"loss": losses}))
    return results


@case(shares_calls=True)
def keras_own_calls():
    model = noisy_model()
    numbers = loop(model.train_on_batch)
    numbers["evaluated"] = [model.evaluate(X, Y, batch_size=8, verbose=0)]
    return model, numbers | {"predicted": model.predict(X, batch_size=8, verbose=0).tolist()}


@case(shares_calls=True)
def calls_that_only_some_tasks_make():
    model = noisy_model()
    step, predicted = step_of(model, optimizers.SGD(0.05)), []
    for epoch in range(3):
        numbers = loop(model.train_on_batch, epochs=1)
        if IS_LEADER:
            predicted += model.predict(X, batch_size=8, verbose=0).tolist()
        elif epoch == 1:
            model.evaluate(X, Y, batch_size=26, verbose=0)
        model.reset_metrics()  # In older Keras, `train_on_batch` goes on from them.
    loop(step, epochs=1)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(model(tf.constant(X[:8]), training=True) ** 2)
    slope = tape.gradient(loss, model.weights[0]).numpy().tolist() if IS_LEADER else None
    return model, numbers | {"predicted": predicted, "slope": slope}
