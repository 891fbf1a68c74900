"""What keeps `tf.data` from wasting time on every input."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_datasets


def unconverted(function: Callable[..., Any]) -> Callable[..., Any]:
    """AutoGraph would spend a second on our functions, which have no use for it."""
    plain: Callable[..., Any] = tf.autograph.experimental.do_not_convert(function)
    return plain


def tuned(dataset: Any) -> Any:
    """Turn the autotuner off, unless the user has asked for it.

    Its thread can miss the news that its iterator is being destroyed, and then holds up the
    task's exit for up to a minute. Without it, AUTOTUNE means as many calls as there are threads.
    """
    if tf_datasets.options_of(dataset).autotune.enabled is not None:
        return dataset
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)
