"""Takes back a split step that has lost a peer halfway.

Only a sum fails so, and all that follows the last sum waits for it. So just the variables that are
written earlier need a copy: seeds, moving statistics and metrics, and seldom the weights.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_functions
from qnd.keras_model.step.graph import Value
from qnd.keras_model.step.schedule import Wave


class Undo:
    def __init__(self, waves: Sequence[Wave], counters: Any) -> None:
        """`counters` is the variable of the graph's random streams."""
        last = waves[-1]
        has_last_sum = bool(last.exchanged) and not any(x.exchanges for x in last.runs)
        self.last_wave = last if has_last_sum else None
        runs = (run for wave in waves if wave is not self.last_wave for run in wave.runs)
        handles = (x for run in runs if run.node.has_effect for x in run.node.inputs)
        inputs = dict.fromkeys(x for x in handles if x.dtype == tf.resource and not x.node)
        dtypes = {each: tf_functions.variable_dtype(each.tensor) for each in inputs}
        self._counters = counters
        with tf.init_scope():
            self._copies = {each: _holder(dtype) for each, dtype in dtypes.items() if dtype}
            self._counted = _holder(tf.int64)
            with tf.device("CPU:0"):
                self._is_open = tf.Variable(False, trainable=False)

    def open(self, inputs: Mapping[Value, Any]) -> Any:
        """In the step's graph: an operation that its effects and its first sum must wait for."""
        copied = [
            # A value that is read stays as it is: the variable's next update copies it.
            copy.assign(_read(inputs[each], copy.dtype), read_value=False)
            for each, copy in self._copies.items()
        ]
        if self._counters is not None:
            copied.append(self._counted.assign(self._counters.read_value(), read_value=False))
        with tf.control_dependencies(copied):
            return self._is_open.assign(True, read_value=False)

    def close(self) -> None:
        """In the step's graph, once no sum can fail any more."""
        self._is_open.assign(False, read_value=False)

    def restore(self, inputs: Sequence[Any]) -> None:
        """After a call has failed. `inputs` are flat, as the graph has them."""
        if not self._is_open.numpy():
            return
        for each, copy in self._copies.items():
            tf.raw_ops.AssignVariableOp(resource=inputs[each.index], value=copy.read_value())
        if self._counters is not None:
            self._counters.assign(self._counted)
        self._is_open.assign(False)


def _holder(dtype: Any) -> Any:
    return tf.Variable(tf.zeros([0], dtype), trainable=False, shape=tf.TensorShape(None))


def _read(handle: Any, dtype: Any) -> Any:
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
