"""line.py as a leader whose worker dies between ending a call and handing over its outcome."""

import itertools
import os
import runpy
import signal
import time
from pathlib import Path

from tensorflow.python.distribute.coordinator.values import RemoteValueImpl

copy_to_local, copies = RemoteValueImpl._copy_to_local, itertools.count()


def copy_too_late(value):
    if next(copies) == 10:
        os.kill(int(os.environ["WORKER_PID"]), signal.SIGKILL)
        time.sleep(0.5)  # A slow network, during which the leader looks at its calls.
    return copy_to_local(value)


RemoteValueImpl._copy_to_local = copy_too_late
runpy.run_path(str(Path(__file__).with_name("line.py")), run_name="__main__")
