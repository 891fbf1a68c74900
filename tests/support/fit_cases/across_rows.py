"""Losses, metrics, layers and steps whose result for a row depends on the other rows."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, optimizers

from fit_cases.common import CLASSES, TOKENS, X, Y, dense, fit
from fit_cases.registry import case


class Stepping(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.loss_of(*data)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        return {"loss": loss}


@case(tasks=[2, 3])
def a_dice_loss_and_a_metric_of_each_batch():
    class Spread(keras.metrics.Metric):
        def __init__(self):
            super().__init__(name="spread")
            self.most = self.add_weight((), "zeros")

        def update_state(self, _, predicted, sample_weight=None):
            self.most.assign(tf.maximum(self.most, tf.math.reduce_std(predicted)))

        def result(self):
            return self.most

    model = keras.Sequential([layers.Dense(4, "tanh"), layers.Dense(1, "sigmoid")])
    model.compile("sgd", keras.losses.Dice(), metrics=[Spread(), keras.metrics.AUC(name="auc")])
    return fit(model, X, np.float32(CLASSES[:, None]))


@case()
def a_contrastive_step():
    class Twins(Stepping):
        def loss_of(self, x, _):
            scores = tf.matmul(self(x), self(x[:, ::-1]), transpose_b=True)
            labels = tf.range(tf.shape(x)[0])
            return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, scores))

    model = Twins([layers.Dense(4, "tanh"), layers.Dense(3)])
    model.compile("sgd")
    return fit(model)


@case()
def a_gradient_penalty_through_batch_statistics():
    class Critic(Stepping):
        def loss_of(self, x, _):
            with tf.GradientTape() as inner:
                inner.watch(x)
                scores = self(x, training=True) ** 2
            slopes = tf.norm(inner.gradient(scores, x), axis=1)
            return tf.reduce_mean((slopes - 1) ** 2)

    model = Critic(
        [layers.Dense(4, "tanh"), layers.BatchNormalization(epsilon=0.1), layers.Dense(1)]
    )
    model.compile(optimizers.SGD(0.001))
    return fit(model, X[:24], Y[:24])


@case()
def batch_normalisation_with_a_mask():
    embedded = [layers.Embedding(9, 3, mask_zero=True), layers.BatchNormalization(epsilon=0.1)]
    model = keras.Sequential([*embedded, layers.Dense(1)])
    model.compile("sgd", "mse")
    return fit(model, TOKENS, np.float32(TOKENS[..., None] / 9))


@case(whole=["running_total"])
def a_layer_that_mixes_rows_and_sets_a_variable_from_them():
    class RunningTotal(layers.Layer):
        def build(self, shape):
            self.centre = self.add_weight(shape[1:], "zeros", trainable=False)

        def call(self, x):
            self.centre.assign(0.5 * self.centre + 0.5 * tf.reduce_mean(x, 0))
            return tf.cumsum(x - self.centre, axis=0) / 8

    return fit(dense(RunningTotal(name="running_total"), layers.Dense(4)))


@case()
def a_stateful_rnn():
    model = keras.Sequential([layers.SimpleRNN(2, stateful=True, name="rnn"), layers.Dense(1)])
    model.compile("sgd", "mse")
    return fit(model, X[:24, :, None], Y[:24], shuffle=False)


@case()
def a_batch_whose_tensors_differ_in_rows():
    class Prototypes(keras.Model):
        def __init__(self):
            super().__init__()
            self.embed = layers.Dense(3)

        def call(self, inputs):
            return self.embed(inputs[0]) @ tf.transpose(self.embed(inputs[1]))

    model = Prototypes()
    model.compile("sgd", "mse")
    batches = tf.data.Dataset.from_tensor_slices((X, Y)).batch(8)
    return fit(model, batches.map(lambda x, y: ((x, X[:5]), tf.repeat(y, 5, 1))))


@case(tasks=[1, 3], whole=["own make_train_function runs whole"])
def an_own_train_function():
    class Own(keras.Sequential):
        def make_train_function(self, force=False):
            self.train_function = self.train_function or tf.function(
                lambda iterator: self.train_step(next(iterator))
            )

    return fit(dense(layers.Dropout(0.2), kind=Own))


@case(tolerance=2e-2)
def overflows_in_half_precision():
    """The first scale is too large, so that which steps are skipped decides the result."""
    scaling = optimizers.LossScaleOptimizer(optimizers.SGD(0.05), 2.0**19, dynamic_growth_steps=2)
    hidden = [layers.Dense(4, dtype="mixed_float16") for _ in range(2)]
    scales = []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: scales.append(float(scaling.dynamic_scale))
    )
    model, _ = fit(dense(*hidden, optimizer=scaling), X[:24], Y[:24], epochs=8, callbacks=[note])
    return model, {"scales": scales}
