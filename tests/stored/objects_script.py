"""The script behind the sample `objects-format-4`, which is the `fit` folder of the output of

    STOP=1 python -m qnd.fit objects_script.py

It was stopped in its third epoch, with what a callback had changed in the script's own objects.
"""

import collections
import dataclasses
import datetime
import itertools
import json
import os
import signal
from pathlib import Path

import keras
import numpy as np

X = np.float32([[1], [2], [3], [4]])


@dataclasses.dataclass
class Row:
    loss: float
    took: datetime.timedelta


class Annealed(keras.Sequential):
    beta = 1.0

    def compute_loss(self, *arguments, **named):
        return super().compute_loss(*arguments, **named) * self.beta


class Gather(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs):
        self.model.beta = 0.5 / (epoch + 1)

    def on_train_batch_end(self, batch, logs):
        rows.append(Row(np.float32(logs["loss"]), datetime.timedelta(seconds=next(seconds))))
        sums[batch] += own.random()
        counts[batch] += 1
        if len(rows) == 5 and "STOP" in os.environ:
            os.kill(os.getpid(), signal.SIGTERM)


rows, seconds, own = [], itertools.count(1), np.random.default_rng(1)
sums, counts = np.zeros(2), collections.Counter()
model = Annealed([keras.layers.Dense(1, kernel_initializer="zeros")])
model.compile(keras.optimizers.SGD(0.05), "mse")
model.fit(X, 2 * X, batch_size=2, epochs=4, shuffle=False, callbacks=[Gather()])
found = [float(each.loss + each.took.seconds) for each in rows]
found += [*sums, *counts.values(), model.beta]
Path("found.json").write_text(json.dumps(found))
