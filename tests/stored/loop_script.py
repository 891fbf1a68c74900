"""The script behind the sample `loop-format-2`, which is the `fit` folder of the output of

    STOP=1 python -m qnd.fit loop_script.py

Its own loop was stopped after three of its five steps.
"""

import json
import os
import signal
from pathlib import Path

import tensorflow as tf

weight = tf.Variable(1.0)


@tf.function(autograph=False)
def step(rows):
    tf.print("computed")
    return weight.assign_add(tf.reduce_mean(rows) * weight)


found = []
for number in range(5):
    found.append(float(step(tf.constant([1.0, number]))))
    if number == 2 and "STOP" in os.environ:
        os.kill(os.getpid(), signal.SIGTERM)
Path("found.json").write_text(json.dumps(found))
