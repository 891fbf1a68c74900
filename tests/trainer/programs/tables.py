"""A model with two tables of 101 rows, which here count as large. All its batches are the same."""

import keras
import numpy as np
import tensorflow as tf

import qnd
from qnd.runtime import large_tables
from qnd.storage import tensor_slices

v1, optimizers = tf.compat.v1, keras.optimizers
ROWS, WIDTH = 101, 4
# Rows come twice, and most never come.
IDS = np.int64([[0, 100], [7, 7], [0, 3], [50, 98]])
LABELS = np.float32([[1], [-1], [2], [0]])
OPTIMIZERS = {
    "sgd": (lambda: optimizers.SGD(0.1), lambda: v1.train.GradientDescentOptimizer(0.1)),
    "adagrad": (lambda: optimizers.Adagrad(0.1), lambda: v1.train.AdagradOptimizer(0.1)),
    "adam": (
        lambda: optimizers.AdamW(0.01, weight_decay=0.5, global_clipnorm=0.1),
        lambda: v1.train.AdamOptimizer(0.01),
    ),
    "momentum": (
        lambda: optimizers.SGD(0.1, momentum=0.5, clipvalue=0.05),
        lambda: v1.train.MomentumOptimizer(0.1, 0.5),
    ),
    "nadam": (lambda: optimizers.Nadam(0.01), None),
}


def build(optimizer, twist=None):
    keras.utils.set_random_seed(1)
    penalty = keras.regularizers.L2(0.1) if twist == "penalty" else None
    table = keras.layers.Embedding(ROWS, WIDTH, name="table", embeddings_regularizer=penalty)
    given = np.linspace(-1, 1, ROWS * WIDTH, dtype="f").reshape(ROWS, WIDTH)
    other = keras.layers.Embedding(ROWS, WIDTH, name="other", weights=given)
    ids = keras.Input([2], dtype="int64")
    rows = table(ids) * other(ids) + table(keras.ops.flip(ids, 1))
    model = keras.Model(ids, keras.layers.Dense(1, name="out")(keras.layers.Flatten()(rows)))
    model.compile(OPTIMIZERS[optimizer][0](), "mse")
    return model


def graph(ids, labels):
    table = v1.get_variable("table", [ROWS, WIDTH], initializer=v1.glorot_normal_initializer(1))
    start = keras.initializers.RandomUniform(-1, 1, seed=1)
    other = keras.layers.Embedding(ROWS, WIDTH, start, name="other")
    rows = tf.nn.embedding_lookup(table, ids) * other(ids) + tf.gather(table, ids[:, ::-1])
    output = tf.reduce_sum(rows, [1, 2])[:, None]
    if labels is None:
        return output
    v1.summary.scalar("total", tf.reduce_sum(table))
    loss = tf.reduce_mean((output - labels) ** 2)
    loss += tf.nn.l2_loss(table) if qnd.FLAGS.twist == "penalty" else 0
    optimizer = OPTIMIZERS[qnd.FLAGS.optimizer][1]()
    return output, loss, optimizer.minimize(loss, v1.train.get_global_step())


def batches():
    return tf.data.Dataset.from_tensors((IDS, LABELS))


if __name__ == "__main__":
    qnd.add_flag("kind")
    qnd.add_flag("optimizer")
    qnd.add_flag("twist")
    qnd.add_flag("devices", type=int, default=1)
    devices = [tf.config.LogicalDeviceConfiguration()] * qnd.FLAGS.devices
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], devices)
    large_tables.LARGE_BYTES, large_tables.SPLIT_BYTES, tensor_slices.SLICE_BYTES = 1000, 1000, 500
    run = qnd.def_run(batch_inputs=False, prepare_filename_queues=False)
    if qnd.FLAGS.twist == "huge":
        large_tables.WHOLE_BYTES = 1000
    from_keras = qnd.from_keras(lambda: build(qnd.FLAGS.optimizer, qnd.FLAGS.twist))
    run(graph if qnd.FLAGS.kind == "graph" else from_keras, batches, batches)
