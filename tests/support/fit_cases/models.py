"""Layers, losses, metrics and optimizers."""

import keras
import numpy as np
from keras import layers, optimizers

from fit_cases.common import TOKENS, WEIGHTS, X, Y, dense, fit
from fit_cases.registry import case


@case()
def every_reduction():
    for reduction in ("sum", "mean_with_sample_weight", None):
        model = keras.Sequential([layers.Dense(1)])
        model.compile(optimizers.SGD(0.01), keras.losses.MeanSquaredError(reduction))
        yield fit(model, X, Y, sample_weight=WEIGHTS, validation_data=(X, Y, WEIGHTS))


@case()
def functions_of_a_whole_batch():
    def total(true, predicted):
        return keras.ops.sum((true - predicted) ** 2)

    def root(true, predicted):
        return keras.ops.sqrt(keras.ops.mean((true - predicted) ** 2))

    model = keras.Sequential([layers.Dense(1)])
    model.compile(optimizers.SGD(0.01), total, metrics=[root, total])
    return fit(model, validation_data=(X, Y))


@case()
def masks_and_sparse_gradients():
    model = keras.Sequential([layers.Embedding(9, 3, mask_zero=True), layers.Dense(1)])
    model.compile(optimizers.Adam(0.02, epsilon=1e-3), "mse", metrics=["mae"])
    return fit(model, TOKENS, np.repeat(Y[:, None], 4, 1))


@case()
def synchronized_norm_accumulation_and_averages():
    optimizer = optimizers.SGD(0.05, gradient_accumulation_steps=2, use_ema=True, ema_momentum=0.5)
    norm = layers.BatchNormalization(synchronized=True, epsilon=0.1)
    return fit(dense(norm, optimizer=optimizer), validation_data=(X, Y))


@case(tolerance=2e-3)
def half_precision():
    scaling = optimizers.LossScaleOptimizer(optimizers.SGD(0.01), 64)
    return fit(dense(layers.Dense(2, dtype="mixed_float16"), optimizer=scaling))
