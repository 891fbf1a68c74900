"""Input of which each task reads only its own part."""

import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from qnd_api import variables

Data = TypeVar("Data")

rank_and_size = (0, 1)
_made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def own_share(make: Callable[[int, int], Data]) -> Data:
    """`make(index, count)` gives this task's batches, which `fit` then does not split.

    All tasks must have as many batches. Under plain `python` it is `make(0, 1)`.
    """
    from qnd.process.errors import UserError

    if variables.MIN_WORKERS in os.environ:
        raise UserError(
            "own_share makes the batches depend on the number of tasks, so that cannot change: "
            "drop --min-workers (worker.minReplicas), or let fit split the batches"
        )
    data = make(*rank_and_size)
    if isinstance(data, tuple | list | dict):
        raise UserError(
            "own_share's function must return a tf.data.Dataset, a PyDataset or a generator"
        )
    _made[id(data)] = data
    return data


def is_own_share(data: Any) -> bool:
    """Also of a dataset that was made from one."""
    import tensorflow as tf

    from qnd.adapter import tf_datasets

    behind = tf_datasets.datasets_behind(data) if isinstance(data, tf.data.Dataset) else [data]
    return any(_made.get(id(each)) is each for each in behind if each is not None)
