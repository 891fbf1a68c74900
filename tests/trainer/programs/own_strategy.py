"""Mirrors a model over two devices of one process. With STOP, it is stopped in its third epoch."""

import json
import os
import signal
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


def stop(batch, logs):
    if "STOP" in os.environ and model.optimizer.iterations.numpy() == 10:
        os.kill(os.getpid(), signal.SIGTERM)


keras.utils.set_random_seed(1)
x = np.random.normal(size=[32, 3]).astype("float32")
y = np.tanh(x.sum(1, keepdims=True))
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    normalised = keras.layers.BatchNormalization(momentum=0.9)
    model = keras.Sequential([keras.Input([3]), normalised, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=stop)]
history = model.fit(x, y, 8, 4, 0, callbacks, validation_data=(x, y)).history
found = [*model.get_weights(), *history.values()]
Path("results.json").write_text(json.dumps(np.concatenate(list(map(np.ravel, found))).tolist()))
