"""A table of numbers on a ps, through which tasks agree on when to start, step and end.

It travels over TensorFlow's own connections, so a task needs no other port and no shared disk.
"""

from contextlib import suppress
from typing import Any

import tensorflow as tf

from qnd.contracts.cluster import Task
from qnd.runtime.sessions import DroppableSession

v1 = tf.compat.v1

# The leader has initialised or restored the model.
READY = "ready"
# The global step up to which steps have been handed out, and up to which they may be.
CLAIMED, LIMIT = "claimed", "limit"
# The leader has saved its last checkpoint.
FINISHED = "finished"
# No task needs this ps any more.
RELEASED = "released"

_TIMEOUT_MS = 60_000


def left(task: Task) -> str:
    return f"{task} left"


class CoordinationTable:
    def __init__(self, target: str, task: Task, ps: Task, session_config: Any) -> None:
        with tf.Graph().as_default() as graph:
            with v1.device(f"{task.device}/cpu:0"):
                self._keys = v1.placeholder(tf.string, [None])
                self._values = v1.placeholder(tf.int64, [None])
                # A fed tensor goes straight to its consumer. This one the ps has to fetch.
                own = tf.random.uniform([])
            with v1.device(f"{ps.device}/cpu:0"):
                self._echo = own + 1
                # Unlike a variable, a table is usable before anybody has initialised it.
                self._table = tf.raw_ops.MutableHashTableV2(
                    key_dtype=tf.string, value_dtype=tf.int64, shared_name="qnd_board"
                )
                self._read = self._find(self._keys)
                self._write = self._insert(self._keys, self._values)
                self._claim = self._build_claim(self._values[0])
        config = v1.ConfigProto()
        config.CopyFrom(session_config)
        config.log_device_placement = False
        config.operation_timeout_in_ms = _TIMEOUT_MS
        config.device_filters[:] = sorted({task.device, ps.device})
        # There is nothing to optimise, and trying costs time at each call's first use.
        config.graph_options.rewrite_options.disable_meta_optimizer = True
        self._session = DroppableSession(target, graph, config)

    def is_reachable(self) -> bool:
        """Whether tensors pass both ways. The ps may not find this task's name at first."""
        try:
            self._session.run(self._echo)
        except (tf.errors.UnavailableError, tf.errors.DeadlineExceededError):
            return False
        return True

    def read(self, *keys: str) -> list[int]:
        """The keys' values, 0 for one that was never written."""
        return [int(value) for value in self._session.run(self._read, {self._keys: keys})]

    def write(self, entries: dict[str, int]) -> None:
        feeds = {self._keys: list(entries), self._values: list(entries.values())}
        self._session.run(self._write, feeds)

    def write_text(self, key: str, text: str) -> None:
        content = {f"{key} {at}": byte for at, byte in enumerate(text.encode())}
        self.write(content)
        self.write({key: len(content)})

    def read_text(self, key: str) -> str:
        """Empty until it has been written."""
        (length,) = self.read(key)
        return bytes(self.read(*(f"{key} {at}" for at in range(length)))).decode() if length else ""

    def write_last(self, key: str) -> None:
        # The write itself may let the task exit before its answer is back.
        with suppress(tf.errors.UnavailableError):
            self.write({key: 1})

    def claim(self, steps: int) -> int:
        """Ask for steps, and learn how many this task may take. A negative number gives back."""
        return int(self._session.run(self._claim, {self._values: [steps]}))

    def _build_claim(self, wanted: Any) -> Any:
        lock = tf.raw_ops.MutexLock(mutex=tf.raw_ops.MutexV2(shared_name="qnd_board_lock"))
        with tf.control_dependencies([lock]):
            claimed, limit = tf.unstack(self._find([CLAIMED, LIMIT]), num=2)
        granted = tf.minimum(wanted, tf.maximum(limit - claimed, 0))
        with tf.control_dependencies([self._insert([CLAIMED], [claimed + granted])]):
            unlock = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
        with tf.control_dependencies([unlock]):
            return tf.identity(granted)

    def _find(self, keys: Any) -> Any:
        zero = tf.constant(0, tf.int64)
        return tf.raw_ops.LookupTableFindV2(table_handle=self._table, keys=keys, default_value=zero)

    def _insert(self, keys: Any, values: Any) -> Any:
        return tf.raw_ops.LookupTableInsertV2(table_handle=self._table, keys=keys, values=values)
