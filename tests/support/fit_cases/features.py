"""Text, ragged and sparse features, and data that the tasks read differently."""

import os

import keras
import numpy as np
import tensorflow as tf
from keras import layers, optimizers

from fit_cases.common import KERAS, TOKENS, X, Y, dense, fit
from fit_cases.registry import case


class Bag(keras.Model):
    def __init__(self, pool):
        super().__init__()
        self.pool, self.table, self.top = pool, self.add_weight(shape=(9, 3)), layers.Dense(1)

    def call(self, ids):
        return self.top(self.pool(self.table.value, ids))


@case(whole=["words"])
def text_that_is_padded_to_the_longest_of_its_batch():
    texts = tf.constant([" ".join("abcdefghi"[n] for n in row if n) for row in TOKENS])
    words = layers.TextVectorization(vocabulary=list("abcdefghi"), name="words")
    model = keras.Sequential(
        [words, layers.Embedding(11, 3), layers.GlobalAvgPool1D(), layers.Dense(1)]
    )
    model.compile("sgd", "mse")
    return fit(model, texts, Y)


@case()
def ids_that_two_tasks_hold_in_a_sparse_feature():
    model = Bag(tf.nn.safe_embedding_lookup_sparse)
    batches = tf.data.Dataset.from_tensor_slices((TOKENS, Y)).batch(8)
    batches = batches.map(lambda x, y: (tf.sparse.from_dense(x), y))
    model(next(iter(batches))[0])
    model.compile(optimizers.Adagrad(0.1), "mse")
    return fit(model, batches)


@case(whole=["bag"] * (KERAS >= (3, 16)))
def a_ragged_feature():
    model = Bag(lambda table, ids: tf.reduce_mean(tf.gather(table, ids), 1))
    rows = tf.data.Dataset.from_tensor_slices((tf.RaggedTensor.from_tensor(TOKENS, padding=0), Y))
    model.compile(optimizers.Adagrad(0.1), "mse")
    return fit(model, rows.ragged_batch(8))


@case(whole=["the leader sends its batches"])
def data_that_differs_from_the_second_epoch_on():
    def batches():
        for number in range(8):
            is_odd = number > 4 and os.environ.get("QND_IS_LEADER") == "0"
            rows = np.arange(8 - (is_odd and number == 7))[:: -1 if is_odd else 1] + number
            yield X[rows], Y[rows]

    return fit(dense(layers.Dropout(0.2)), batches(), steps_per_epoch=4, shuffle=False)


@case()
def a_callback_that_changes_only_the_leaders_weights():
    model = dense()

    def shrink(batch, logs):
        if os.environ.get("QND_IS_LEADER", "1") == "1":
            model.set_weights([each * 0.9 for each in model.get_weights()])

    return fit(model, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=shrink)])
