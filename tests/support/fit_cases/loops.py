"""Ways to run and to steer the steps."""

import multiprocessing
import signal

import keras
import tensorflow as tf
from keras import layers, optimizers

from fit_cases.common import X, Y, dataset, dense, fit
from fit_cases.registry import case


@case(tasks=[1, 3])
def compiled_by_xla():
    return fit(dense(jit_compile=True))


@case(shares_calls=True)
def eager():
    return fit(dense(run_eagerly=True, metrics=["mae"]), validation_data=(X, Y))


@case()
def own_steps():
    unlisted = keras.metrics.RootMeanSquaredError()

    class Own(keras.Model):
        def __init__(self, reduce):
            super().__init__()
            self.reduce, self.body, self.head = reduce, layers.Dense(4, "tanh"), layers.Dense(1)
            self.tracker = keras.metrics.Mean("tracked_loss")

        def train_step(self, data):
            for optimizer, layer in ((self.optimizer, self.body), (self.second, self.head)):
                with tf.GradientTape() as tape:
                    loss = self.reduce((self.head(self.body(data[0])) - data[1]) ** 2)
                weights = layer.trainable_weights
                optimizer.apply(tape.gradient(loss, weights), weights)
            self.tracker.update_state(loss)
            unlisted.update_state(data[1], self.head(self.body(data[0])))
            return {"raw_loss": loss, "renamed": self.tracker.result(), "root": unlisted.result()}

    for reduce in (tf.reduce_mean, tf.reduce_sum):
        model = Own(reduce)
        model.compile(optimizers.SGD(0.01))
        model.second = optimizers.Adam(0.01, epsilon=1e-3)
        yield fit(model)


@case()
def several_calls_and_callbacks():
    def use_a_pool(_):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(abs, [1])
            pool.apply_async(signal.pause)

    batches = []
    callbacks = [
        keras.callbacks.LambdaCallback(on_train_end=use_a_pool),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.5),
        keras.callbacks.ModelCheckpoint("best.keras", save_best_only=True),
        keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda _, logs: batches.append(logs["loss"])
        ),
    ]
    model, history = fit(dense(), validation_data=(X, Y), callbacks=callbacks)
    history.history["batches"] = batches
    yield model, history
    model = keras.models.load_model("best.keras")
    model.layers[0].trainable = False
    model.compile("adam", "mae")
    model, history = fit(model, X, model.predict(X, verbose=0) + Y)
    history.history["evaluated"] = [model.evaluate(X, Y, verbose=0)]
    yield model, history


@case()
def an_own_strategy():
    with tf.distribute.MirroredStrategy().scope():
        model = dense()
    return fit(model, dataset())
