"""Keras jobs on batches of many forms, which write down the rows that each step has seen.

`replay` gives those steps to plain Keras.
"""

import functools
import os
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import qnd

layers = keras.layers
# Of two replicas, one gets a last batch of one row, when the other has run out.
ROWS, BATCH = 19, 3
RNG = np.random.RandomState(0)
IDS, Y = RNG.randint(1, 9, [ROWS, 7]), RNG.uniform(size=[ROWS, 1]).astype(np.float32)
# Some batches are as wide as the next, and some are not.
LENGTHS = RNG.randint(1, 4, ROWS)


def ragged(rows, lengths=LENGTHS):
    return tf.RaggedTensor.from_tensor(tf.gather(IDS, rows), tf.gather(lengths, rows))


def graph_of(rows):
    """The nodes of all its examples, each with the place of its example."""
    ids = ragged(rows, LENGTHS + 1)
    return {"nodes": ids.values, "owners": ids.value_rowids()}


FEATURES = {
    "dense": lambda rows: {"ids": tf.gather(IDS, rows)},
    "mixed": lambda rows: {
        "text": tf.strings.as_string(tf.gather(IDS, rows)),
        "ragged": ragged(rows),
        "sparse": ragged(rows).to_sparse(),
    },
    "padded": lambda rows: {"ids": ragged(rows).to_tensor()},
    "widening": lambda rows: {"ids": ragged(rows, 1 + np.arange(ROWS) // BATCH).to_tensor()},
    "graphs": graph_of,
}


def across_rows(predicted, labels):
    """None of the terms is a mean or a sum over the rows of a replica."""
    errors = (predicted - labels)[:, 0] ** 2
    terms = [
        tf.norm(errors),
        tf.reduce_mean(errors[errors >= tf.reduce_mean(errors) / 2]),
        tf.nn.compute_average_loss(errors),
        tf.nn.compute_average_loss(errors, global_batch_size=64),
        tf.function(tf.reduce_sum)(errors) / 8,
        keras.losses.Dice()(labels, tf.sigmoid(predicted)),
    ]
    return tf.add_n(terms) / 4


class Bags(keras.Model):
    def __init__(self, noise):
        super().__init__()
        self.noise, self.table = noise, self.add_weight((9, 3), name="table")
        self.dropout, self.top = layers.Dropout(0.3), layers.Dense(1)

    def bag(self, ids):
        if isinstance(ids, tf.SparseTensor):
            return tf.nn.safe_embedding_lookup_sparse(self.table.value, ids)
        ids = tf.strings.to_hash_bucket_fast(ids, 9) if ids.dtype == tf.string else ids
        # Padding counts, so a batch that is padded in another way gives other numbers.
        return tf.reduce_mean(tf.gather(self.table.value, ids), 1)

    def call(self, x, training=False):
        if "nodes" in x:
            bags = tf.math.segment_sum(tf.gather(self.table.value, x["nodes"]), x["owners"])
        else:
            bags = tf.add_n([self.bag(x[name]) for name in sorted(x)])
        if self.noise == "normal":
            bags += tf.random.normal(tf.shape(bags))
        elif self.noise == "of one size":
            bags += tf.random.normal([BATCH, 3])
        elif self.noise == "categorical":
            bags += tf.cast(tf.random.categorical(bags * 0, 3), tf.float32)
        return self.top(self.dropout(bags, training=training))

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return across_rows(y_pred, y)

    def train_step(self, data):
        rows, *batch = data
        if "SEEN" in os.environ:
            path = f"file://{os.environ['SEEN']}/seen-{os.getpid()}-{id(self)}"
            tf.print(self.optimizer.iterations.value, rows, summarize=-1, output_stream=path)
        return super().train_step(tuple(batch))


def build(noise):
    model = Bags(noise)
    model.compile(keras.optimizers.Adagrad(0.1))
    return model


def batch_of(form, rows):
    return rows, FEATURES[form](rows), tf.gather(Y, rows)


def input_fn(form, *, is_batched):
    rows = tf.data.Dataset.range(ROWS)
    if not is_batched:
        return rows.map(lambda row: (row, {"ids": ragged([row])[0]}, tf.gather(Y, row)))
    return rows.batch(BATCH).map(functools.partial(batch_of, form))


def steps_seen(folder):
    steps = {}
    for file in Path(folder).glob("seen-*"):
        for line in file.read_text().splitlines():
            step, *rows = map(int, line.replace("[", " ").replace("]", " ").split())
            assert steps.setdefault(step, rows) == rows, "each replica sees the whole batch"
    return [steps[step] for step in sorted(steps)]


def replay(form, noise, steps):
    keras.utils.set_random_seed(1)
    model, spec = build(noise), input_fn(form, is_batched=True).element_spec
    # `fit` would trace anew for another shape, which starts the stream of `tf.random` again.
    step = tf.function(model.train_step, [spec], autograph=False)
    for rows in steps:
        step(batch_of(form, tf.constant(rows, tf.int64)))
    return model


if __name__ == "__main__":
    form, noise = os.environ["FORM"], os.environ["NOISE"]
    devices = [tf.config.LogicalDeviceConfiguration()] * int(os.environ["DEVICES"])
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], devices)
    is_batched = form != "padded"
    run = qnd.def_run(batch_inputs=not is_batched, prepare_filename_queues=False)
    run(qnd.from_keras(lambda: build(noise)), lambda: input_fn(form, is_batched=is_batched))
