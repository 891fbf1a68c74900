"""A traced step with noise, and Python between its calls that reads and writes variables."""

import json
import os
import signal
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

if "QND_IS_LEADER" in os.environ:
    from qnd.fit.calls import shared

    shared.MIN_MULTIPLICATIONS = 0

keras.utils.set_random_seed(1)
x = np.random.normal(size=[24, 3]).astype("float32")
batches = tf.data.Dataset.from_tensor_slices((x, x.sum(1, keepdims=True))).shuffle(24).batch(8)
model = keras.Sequential([keras.Input([3]), keras.layers.Dense(4), keras.layers.Dropout(0.2)])
optimizer, mean = keras.optimizers.Adam(0.05, epsilon=1e-3), keras.metrics.Mean()
scale = tf.Variable([1.0, 1.0])


@tf.function
def step(x, y):
    with tf.GradientTape() as tape:
        predicted = model(x + tf.random.normal([3]) / 9, training=True) * scale[0]
        loss = tf.reduce_mean((predicted - y) ** 2)
    weights = [*model.trainable_weights, scale]
    optimizer.apply(tape.gradient(loss, weights), weights)
    mean.update_state(loss)
    tf.print("computed")
    return {"loss": loss, "first": predicted[0]}


found, count = [], 0
for _ in range(4):
    for rows, labels in batches:
        logs = step(rows + (os.environ.get("OTHER_DATA") == str(count)), labels)
        found += [logs["loss"], *logs["first"]]
        if "PEEK" in os.environ:
            print(model.get_weights())
        if (count := count + 1) == int(os.environ.get("STOP", 0)):
            os.kill(os.getpid(), signal.SIGTERM)
    # The second is read by TensorFlow's C++.
    found += [mean.result(), tf.math.sin(scale)[0], *model(x[:1])[0]]
    mean.reset_state()
    optimizer.learning_rate *= 0.8
    if os.environ.get("QND_IS_LEADER", "1") == "1":
        found += list(model.predict(x[:4], verbose=0)[0])
print({op.type for op in step.get_concrete_function(rows, labels).graph.get_operations()})
model.compile("sgd", "mse")
found += model.fit(x, x[:, :1], batch_size=12, verbose=0).history["loss"]
Path("found.json").write_text(json.dumps([*map(float, found), *model.get_weights()[1].tolist()]))
