"""Each row must get the random numbers that it gets in one process."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from numpy.random import uniform

from fit_cases.common import RNG, TOKENS, X, Y, dense, fit
from fit_cases.registry import case

IMAGES = RNG.uniform(size=[26, 6, 6, 3]).astype(np.float32)


class Applying(layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)


@case(tasks=[1, 2, 3], whole=["noisy"])
def noise_of_every_source():
    class Noisy(layers.Layer):
        def call(self, x):
            shape = tf.shape(x)
            x += 0.1 * tf.random.normal(shape) + 0.1 * tf.random.truncated_normal(shape)
            x += 0.1 * keras.random.uniform(shape) + 0.1 * tf.random.shuffle(x[0])
            self.add_loss(0.1 * tf.reduce_mean(x**2))
            return x * tf.cast(tf.random.uniform([shape[0], 1], 1, 3, tf.int32), x.dtype)

    return fit(dense(layers.Dropout(0.3), layers.GaussianNoise(0.1), Noisy(name="noisy")), epochs=3)


@case(tasks=[1, 3])
def seeds_that_are_drawn_as_the_step_is_traced():
    def noisy(x):
        x += tf.keras.backend.random_normal(tf.shape(x), stddev=0.3)
        if not offsets:  # This one is drawn once, and the next in each trace.
            offsets.append(uniform())
        return x + keras.random.uniform(tf.shape(x)) + offsets[0] + uniform()

    offsets = []

    return fit(dense(Applying(noisy), layers.Dense(4), optimizer="adam"))


@case(tasks=[1, 3])
def a_seed_that_is_set_again_between_epochs():
    noisy = Applying(lambda x: x + tf.random.normal(tf.shape(x)))
    again = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: tf.random.set_seed(5))
    model = dense(noisy, steps_per_execution=3)
    return fit(model, callbacks=[again], shuffle=False, validation_split=0.2, epochs=3)


@case()
def dropout_in_attention_and_in_a_recurrent_layer():
    tokens = keras.Input([4], dtype="int32")
    x = layers.Embedding(9, 4, mask_zero=True)(tokens)
    x = layers.MultiHeadAttention(2, 2, dropout=0.2, use_bias=False)(x, x)
    model = keras.Model(tokens, layers.GRU(1, dropout=0.2, recurrent_dropout=0.2)(x))
    model.compile("sgd", "mse")
    return fit(model, TOKENS[:24], Y[:24])


@case()
def augmentation_and_batch_normalisation():
    augment = [layers.RandomFlip(), layers.RandomRotation(0.1), layers.RandomContrast(0.2, (0, 1))]
    block = [layers.Conv2D(4, 3), layers.BatchNormalization(momentum=0.5), layers.ReLU()]
    model = keras.Sequential([*augment, *block, layers.GlobalAveragePooling2D(), layers.Dense(1)])
    model.compile("sgd", "mse")
    return fit(model, IMAGES, Y, validation_data=(IMAGES[:8], Y[:8]))


@case()
def the_noise_of_xla():
    recurrent = layers.Reshape([2, 2]), layers.SimpleRNN(2, dropout=0.3)
    return fit(dense(layers.GaussianNoise(0.3), *recurrent, jit_compile=True), X[:24], Y[:24])


@case(whole=["draws from Multinomial"])
def noise_whose_stream_is_out_of_reach():
    def chosen(x):
        return x * tf.one_hot(tf.random.categorical(x, 1)[:, 0], 4)

    return fit(dense(Applying(chosen)), X, Y)
