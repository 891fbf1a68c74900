"""An evaluation's results as single numbers, which logs, curves and a job's status can hold."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from qnd.process import logs

# Room for a value for each of ImageNet's classes. A table of them all would flood the log.
MAX_ELEMENTS = 1024


def as_scalars(results: Mapping[str, Any]) -> dict[str, float]:
    """An array's elements become `name_0`, `name_1`... and come last, where a status cuts."""
    scalars: dict[str, float] = {}
    elements: dict[str, float] = {}
    for name in sorted(results.keys() - {"global_step"}):
        value = np.asarray(results[name])
        if value.dtype.kind not in "biuf" and value.dtype != tf.bfloat16.as_numpy_dtype:
            continue
        if value.ndim == 0:
            scalars[name] = float(value)
        elif value.size > MAX_ELEMENTS:
            size = f"{value.size} values, over {MAX_ELEMENTS}"
            logs.warn_once(f"{name} has {size}: it is returned, but not reported")
        else:
            for index, element in np.ndenumerate(value):
                elements["_".join([name, *map(str, index)])] = float(element)
    return scalars | {name: value for name, value in elements.items() if name not in scalars}
