"""A small fit. FAULT is `TRAINER STEP ACT`, and strikes only once among jobs with one STRUCK."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import keras
import numpy as np

import qnd.fit.sharding
from qnd.process import logs

rank, size = qnd.fit.sharding.rank_and_size
logs.line(f"trainer {rank} of {size} leads={os.environ.get('QND_IS_LEADER')} pid={os.getpid()}")
victim, at, act = os.environ.get("FAULT", "-1 0 none").split()
is_armed = act != "none" and not os.path.exists(os.environ["STRUCK"])

if is_armed and act == "kill" and rank == 0:
    from qnd.keras_model import state

    def write_slowly(*arguments, write=state.write):
        """Longer than a supervisor lets a leader live that has not said that it saves."""
        time.sleep(2 * os.path.exists(os.environ["STRUCK"]))
        write(*arguments)

    state.write = write_slowly


class Fault(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        if is_armed and int(self.model.optimizer.iterations) == int(at):
            if rank == int(victim):
                # A follower's own writes outside its folder are diverted.
                subprocess.run(["mkdir", os.environ["STRUCK"]], check=True)
            if rank == int(victim) and act == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            while act == "wait" and not os.path.exists(f"{os.environ['STRUCK']}/go"):
                time.sleep(0.05)


if is_armed and act == "raise":
    if rank == int(victim):
        raise ValueError("only this trainer fails")
    signal.pause()  # Far from any sum, so it cannot notice by itself.

keras.utils.set_random_seed(1)
x = np.random.normal(size=[48, 3]).astype("float32")
model = keras.Sequential([keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)])
model.compile("adam", "mse")
model.fit(x, x.sum(1), batch_size=12, epochs=3, callbacks=[Fault()], verbose=0)
weights = np.concatenate([each.ravel() for each in model.get_weights()])
Path("weights.json").write_text(json.dumps(weights.tolist()))
