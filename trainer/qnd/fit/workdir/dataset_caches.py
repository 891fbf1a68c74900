"""`Dataset.cache` to a file, which TensorFlow locks while it fills it."""

import glob
import os
from contextlib import suppress
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_writers


def remove_stale_locks() -> None:
    """For a leader that may have been stopped while it filled one, which leaves the lock."""
    seen: set[str] = set()

    def unlock(_: Any, filename: Any = "", *__: Any, **___: Any) -> None:
        if isinstance(filename, str) and filename and filename not in seen:
            seen.add(filename)
            for path in glob.glob(f"{glob.escape(filename)}_*.lockfile"):
                with suppress(FileNotFoundError):
                    os.remove(path)

    tf_writers.precede([(tf.data.Dataset, "cache", unlock)])
