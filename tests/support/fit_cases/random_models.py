"""Models drawn from Keras' layers, losses, metrics and optimizers. QND_DRAWS=N draws N more."""

import os
import random

import keras
import numpy as np
from keras import layers, losses, metrics, optimizers

from fit_cases.common import fit
from fit_cases.registry import case

# Each takes sequences and gives sequences.
LAYERS = [
    lambda: layers.Dense(3, "tanh", activity_regularizer="l2"),
    lambda: layers.Conv1D(3, 2, padding="causal", dilation_rate=2),
    lambda: layers.SeparableConv1D(2, 2, padding="same", activation="gelu"),
    lambda: layers.BatchNormalization(momentum=0.8, epsilon=0.1),
    lambda: layers.BatchNormalization(axis=1, epsilon=0.1),
    lambda: layers.LayerNormalization(epsilon=0.1),
    lambda: layers.Dropout(0.2),
    lambda: layers.SpatialDropout1D(0.2),
    lambda: layers.AlphaDropout(0.1),
    lambda: layers.GaussianDropout(0.1),
    lambda: layers.GaussianNoise(0.1),
    lambda: layers.SimpleRNN(2, return_sequences=True, dropout=0.2),
    lambda: layers.PReLU("ones"),
    lambda: layers.ZeroPadding1D(1),
    lambda: layers.UpSampling1D(2),
    lambda: layers.AveragePooling1D(2, 1, "same"),
    lambda: layers.Permute((2, 1)),
    lambda: layers.Softmax(axis=1),
    lambda: lambda x: layers.Attention(dropout=0.2)([x, x]),
    lambda: lambda x: layers.Concatenate()([x, layers.Dense(1)(x)]),
]
POOLS = [layers.Flatten, layers.GlobalAveragePooling1D, layers.GlobalMaxPooling1D]
LOSSES = [
    *(losses.MeanSquaredError, losses.Huber, losses.CategoricalCrossentropy, losses.KLDivergence),
    *(losses.BinaryFocalCrossentropy, losses.CosineSimilarity, losses.Poisson, losses.LogCosh),
]
METRICS = [
    *(metrics.MeanAbsoluteError, metrics.RootMeanSquaredError, metrics.R2Score),
    *(metrics.CategoricalAccuracy, metrics.F1Score, metrics.PearsonCorrelation),
]
OPTIMIZERS = [
    lambda: optimizers.SGD(0.02, momentum=0.5, global_clipnorm=0.5),
    lambda: optimizers.AdamW(0.01, epsilon=1e-2),
    lambda: optimizers.RMSprop(0.01, epsilon=1e-2),
    lambda: optimizers.Adagrad(0.05, gradient_accumulation_steps=2),
]


def train(seed):
    rng, numbers = random.Random(seed), np.random.RandomState(seed)
    x = inputs = keras.Input([3, 2])
    for make in rng.choices(LAYERS, k=rng.randint(2, 4)):
        x = make()(x)
    x = rng.choice(POOLS)()(x)
    heads = [layers.Dense(3, "softmax", name=name)(x) for name in "ab"[: rng.randint(1, 2)]]
    model = keras.Model(inputs, heads)
    reductions = ["sum_over_batch_size", "sum", "mean_with_sample_weight"]
    model.compile(
        rng.choice(OPTIMIZERS)(),
        [rng.choice(LOSSES)(reduction=rng.choice(reductions)) for _ in heads],
        metrics=[[rng.choice(METRICS)(name="score")] for _ in heads],
    )
    rows = rng.randint(9, 22)
    data = numbers.normal(size=[rows, 3, 2]).astype(np.float32)
    labels = [np.eye(3, dtype=np.float32)[numbers.randint(0, 3, rows)] for _ in heads]
    weights = numbers.uniform(0.5, 2, rows).astype(np.float32) if rng.random() < 0.5 else None
    return fit(model, data, labels, sample_weight=weights, batch_size=rng.randint(4, 8))


for seed in range(8 + int(os.environ.get("QND_DRAWS", 0))):

    def drawn(seed=seed):
        return train(seed)

    drawn.__name__ = f"random_model_{seed}"
    case(tasks=[1, 2, 3], tolerance=1e-4, is_thorough=seed >= 1)(drawn)
