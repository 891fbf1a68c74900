"""Two calls of `fit` with callbacks that gather state. STOP=EVENT:N sends it a signal there."""

import argparse
import json
import os
import queue
import signal
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float, default=0.05)
parser.add_argument("--units", type=int, default=4)
parser.add_argument("--input", default="dataset")
args = parser.parse_args()
EVENT, _, NUMBER = os.environ.get("STOP", "").partition(":")
# Each process counts anew, since a restart leaves the objects of libraries alone.
events = queue.SimpleQueue()


class Saboteur(keras.callbacks.Callback):
    def strike(self, event):
        is_victim = os.environ.get("QND_IS_LEADER") == os.environ.get("VICTIM_LEADS", "1")
        if event == EVENT:
            events.put(event)
        if event == EVENT and events.qsize() == int(NUMBER) and is_victim:
            os.kill(os.getpid(), getattr(signal, os.environ.get("SIGNAL", "SIGTERM")))

    def on_train_batch_end(self, batch, logs):
        self.strike("batch")

    def on_test_begin(self, logs):
        self.strike("validation")

    def on_epoch_end(self, epoch, logs):
        self.strike("epoch")


class Tally(keras.callbacks.Callback):
    def on_train_begin(self, logs):
        self.begun, self.losses = 0, []

    def on_train_batch_begin(self, batch, logs):
        self.begun += 1

    def on_train_batch_end(self, batch, logs):
        self.losses.append(logs["loss"])


class Batches(keras.utils.PyDataset):
    order = np.arange(40)

    def __len__(self):
        return 5

    def __getitem__(self, number):
        rows = self.order[8 * number :][:8]
        noise = np.random.normal(0, 0.1, [8, 3]).astype("float32") if self.workers == 1 else 0
        return x[rows] + noise, y[rows]

    def on_epoch_end(self):
        self.order = np.random.permutation(self.order)


def gather(epoch, logs):
    """State that is no attribute of a callback."""
    global epochs
    epochs += 1
    gathered.append(logs["loss"])
    shrink()


def shrink():
    """Only the step shows that this variable matters."""
    scale.assign(scale * 0.9)


def scaled_loss(true, predicted):
    return tf.square(true - predicted) * scale


epochs, gathered, scale = 0, [], tf.Variable(1.0)
keras.utils.set_random_seed(1)
os.mkdir("made")
x = np.random.normal(size=[40, 3]).astype("float32")
y = np.tanh(x.sum(1, keepdims=True))
shuffled = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(40).shuffle(5).batch(8)
data = {
    "dataset": {"x": shuffled.filter(lambda *_: True)},
    "endless": {"x": shuffled.repeat(), "steps_per_epoch": 5},
    "py": {"x": Batches()},
    "arrays": {"x": x, "y": y, "batch_size": 8},
}[args.input]
dropout = keras.layers.Dropout(1e-9 if args.input == "arrays" else 0.1)
layers = [keras.layers.Dense(args.units, "tanh"), dropout, keras.layers.Dense(1)]
model = keras.Sequential(layers)
model.compile(keras.optimizers.Adam(args.rate), scaled_loss, metrics=["mae"])
tally = Tally()
callbacks = [
    tally,
    keras.callbacks.CSVLogger("made/log.csv"),
    keras.callbacks.ModelCheckpoint("made/best.keras", save_best_only=True, mode="max"),
    keras.callbacks.ReduceLROnPlateau(mode="max", patience=1),
    keras.callbacks.ReduceLROnPlateau("loss", 0.9, patience=1, min_delta=10),
    keras.callbacks.LambdaCallback(on_epoch_end=gather),
    keras.callbacks.EarlyStopping(mode="max", patience=3, restore_best_weights=True),
    Saboteur(),
]
if args.input == "py":
    note = keras.callbacks.LambdaCallback(on_test_end=lambda logs: gathered.append(logs["loss"]))
    callbacks.append(note)
first = model.fit(**data, epochs=9, validation_data=(x, y), callbacks=callbacks)
restored = model.evaluate(x, y)
model = keras.models.load_model("made/best.keras", {"scaled_loss": scaled_loss})
data = {"x": Batches(workers=2)} if args.input == "py" else data
second = model.fit(**data, epochs=2, callbacks=[Saboteur()])
print("the script has ended")
results = {
    "histories": [first.history, second.history],
    "tally": [tally.begun, tally.losses],
    "gathered": [epochs, gathered],
    "restored": restored,
    "log": Path("made/log.csv").read_text(),
    "weights": [each.tolist() for each in model.get_weights()],
    "drawn": np.random.rand(),
}
Path("results.json").write_text(json.dumps(results))
