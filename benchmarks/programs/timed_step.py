"""Prints what a large model's step costs, and what it exchanges: timed_step.py resnet50|bert."""

import json
import sys
import timeit

import keras
import tensorflow as tf

from qnd.keras_model.step import fused_adam
from qnd.keras_model.step.function import SplitFunction
from qnd.keras_model.step.partition import Reach
from qnd.process import allocator

layers = keras.layers
FEW, MORE = 2, 6


def bert_base():
    x = layers.Embedding(30_522, 768)(words := keras.Input([128], dtype="int32"))
    for _ in range(12):
        y = layers.MultiHeadAttention(12, 64, dropout=0.1)(x, x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(y))
        y = layers.Dense(768)(layers.Dense(3072, "gelu")(x))
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(y))
    return keras.Model(words, layers.Dense(2, "softmax")(x[:, 0]))


allocator.keep_freed_memory()
model = bert_base() if sys.argv[1] == "bert" else keras.applications.ResNet50(weights=None)
model.compile("adam", "sparse_categorical_crossentropy")
model.optimizer.build(model.trainable_weights)
spec = tf.TensorSpec(model.input.shape, model.input.dtype), tf.TensorSpec([None], tf.int32)
with fused_adam.in_one_pass():
    step = tf.function(model.train_step, autograph=False).get_concrete_function(spec)

seconds = []
for rows in (FEW, MORE):
    batch = tuple(tf.ones([rows, *each.shape[1:]], each.dtype) for each in spec)
    seconds.append(min(timeit.repeat(lambda batch=batch: step(batch), number=1, repeat=3)))
per_row = (seconds[1] - seconds[0]) / (MORE - FEW)

split = SplitFunction(step)
split.find_batch([*batch, *step.captured_inputs])
waves = split.partition_for(Reach.LOOPS).steps.waves
found = {
    "fixed": max(0, seconds[0] - FEW * per_row),
    "per_row": per_row,
    "exchanges": sum(bool(each.exchanged) for each in waves),
    "megabytes": sum(4e-6 * each.shape.num_elements() for each in model.trainable_weights),
}
print(json.dumps(found))
