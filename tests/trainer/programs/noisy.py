"""Dropout, batch norm and float16 on two devices a task, whose vocabularies come out different."""

import os

import keras
import numpy as np
import tensorflow as tf

import qnd

qnd.add_required_flag("seen")
layers = keras.layers


class Witness(layers.Layer):
    def call(self, ids, dropped, training=False):
        if training:
            drawn = keras.random.uniform([2]), tf.random.uniform([2])
            parts = [ids, tf.cast(tf.reshape(dropped, [-1]) > 0, tf.int32), tf.concat(drawn, 0)]
            line = tf.strings.format("{}|{}|{}", parts, summarize=-1)
            tf.print(line, output_stream=f"file://{qnd.FLAGS.seen}/seen")
        return dropped


def build():
    keras.mixed_precision.set_global_policy("mixed_float16")
    order = 1 if "chief" in os.environ["TF_CONFIG"].partition('"task"')[2] else -1
    word, ones = keras.Input([], dtype="string"), keras.Input([40])
    ids = layers.StringLookup(vocabulary=["a", "b"][::order])(word)
    dropped = Witness()(ids, layers.Dropout(0.5)(ones))
    normalized = layers.BatchNormalization(name="norm")(dropped)
    joined = layers.Concatenate()([layers.Embedding(3, 2)(ids), normalized])
    model = keras.Model([word, ones], layers.Dense(1, dtype="float32")(joined))
    model.compile(keras.optimizers.SGD(gradient_accumulation_steps=2), "mse")
    return model


def rows():
    return (np.array(["a"] * 8), np.ones([8, 40], np.float32)), np.ones([8, 1], np.float32)


cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
qnd.def_run(prepare_filename_queues=False)(qnd.from_keras(build), rows)
