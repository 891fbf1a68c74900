"""Keeps `Dataset.list_files` from reading the names that qnd has found as patterns again."""

import os
from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import tensorflow as tf

from qnd.adapter import tf_readers


def as_they_are(files: Collection[str]) -> AbstractContextManager[Any]:
    """For the block that calls an input function. Other patterns are left to TensorFlow."""

    def match(patterns: Any) -> Any:
        known = tf.get_static_value(patterns)
        names = [] if known is None else sorted(map(os.fsdecode, np.ravel(known)))
        return tf.constant(names) if any(name in files for name in names) else None

    return tf_readers.matching(match)
