"""The script behind the samples `keras-3.10-*`. Each is part of the output of

    STOP=1 python -m qnd.fit upgrade_script.py

under Keras 3.10, which has other settings for the loss and shuffles otherwise. An epoch is one
batch, so that the order of the rows does not matter.
"""

import json
import os
import signal
from pathlib import Path

import keras
import numpy as np

X = np.linspace(-1, 1, 16, dtype="float32")[:, None]


def stop(epoch, logs):
    if epoch == 4 and "STOP" in os.environ:
        os.kill(os.getpid(), signal.SIGTERM)


model = keras.Sequential([keras.layers.Dense(2, "softmax", kernel_initializer="zeros")])
model.compile(keras.optimizers.Adam(0.05), keras.losses.SparseCategoricalCrossentropy())
callbacks = [
    keras.callbacks.LambdaCallback(on_epoch_end=stop),
    keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=2, min_delta=100),
]
history = model.fit(X, np.int32(X > 0.3), batch_size=16, epochs=9, callbacks=callbacks).history
found = [*history["loss"], *history["learning_rate"]]
Path("found.json").write_text(json.dumps(found))
