"""Has a replay read an input as far ahead as training does.

Under plain `python`, threads fill a buffer while a step runs. A replay takes no steps, so what they
draw, or whether they come to the next shuffle, would otherwise be left to chance.
"""

import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import tensorflow as tf

_POLL_SECS = 0.002
# A thread that is handing over to another, or waits for Python's lock, looks idle for a moment.
_IDLE_POLLS = 5
# A script may have a thread that never rests.
_PATIENCE_SECS = 2


def with_fixed_buffers(dataset: Any) -> Any:
    """The autotuner would double a buffer whenever a replay has emptied it."""
    options = tf.data.Options()
    options.autotune.ram_budget = 1
    return dataset.with_options(options)


def wait() -> None:
    deadline, idle = time.monotonic() + _PATIENCE_SECS, 0
    while idle < _IDLE_POLLS and time.monotonic() < deadline:
        time.sleep(_POLL_SECS)
        idle = 0 if _is_another_thread_busy() else idle + 1


def _is_another_thread_busy() -> bool:
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(OSError):  # It has ended.
            state = (thread / "stat").read_bytes().rpartition(b") ")[2][:1]
            if state in (b"R", b"D") and int(thread.name) != threading.get_native_id():
                return True
    return False
