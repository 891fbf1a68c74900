"""An ordinary Keras script with dropout and batch normalisation, whose result shows any fault.

Momentum, a falling rate and a shuffled order make the weights depend on every step. Plain SGD and
a smooth activation keep rounding errors from growing. A callback gathers state in the script's
own objects.
"""

import argparse
import itertools
import json
import time
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--preamble-secs", type=float, default=0, help="stands for loading data")
parser.add_argument("--step-secs", type=float, default=0, help="stands for an accelerator's step")
parser.add_argument("--print-steps", action="store_true", help="with --step-secs")
options = parser.parse_args()
epochs, layers = options.epochs, keras.layers


class Pace(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if options.print_steps:
            print(f"took step {int(self.model.optimizer.iterations)} at {time.time()}", flush=True)
        # Until the clock's next tick, so that the rate does not depend on the CPU or on the tasks.
        time.sleep(-time.time() % options.step_secs)


@dataclass
class Epoch:
    number: int
    loss: float


def note(epoch, logs):
    seen.append(Epoch(next(numbers), logs["loss"]))
    model.total += logs["loss"] / epochs


time.sleep(options.preamble_secs)
keras.utils.set_random_seed(1)
x = np.random.normal(size=[3200, 16]).astype("float32")
y = np.sin(x).sum(axis=1) + np.random.normal(size=3200).astype("float32")
hidden = [layers.Dense(8, "tanh"), layers.BatchNormalization(), layers.Dropout(0.1)]
model = keras.Sequential([keras.Input([16]), *hidden, layers.Dense(1)])
model.compile(keras.optimizers.SGD(momentum=0.5), "mse")
rate = keras.callbacks.LearningRateScheduler(lambda epoch: 0.05 / epochs * (1 - epoch / epochs / 2))
seen, numbers, model.total = [], itertools.count(), 0.0
callbacks = [rate, keras.callbacks.LambdaCallback(on_epoch_end=note)]
callbacks += [Pace()] if options.step_secs else []
history = model.fit(
    x, y, 32, epochs, verbose=0, validation_data=(x[:96], y[:96]), callbacks=callbacks
).history
weights = np.concatenate([each.ravel() for each in model.get_weights()]).tolist()
found = [*history["loss"], *history["val_loss"], *(x.number + x.loss for x in seen), model.total]
Path("result.json").write_text(json.dumps([*weights, *found]))
