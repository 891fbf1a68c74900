"""Event files for TensorBoard.

TensorFlow's own writer works in a thread, where a full disk is a traceback that stops nothing.
"""

import os
import socket
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import tensorflow as tf

from qnd.process import supervisor_link
from qnd.process.errors import StorageError
from qnd.process.logs import printable
from qnd.storage import background, fence, files, graph_outline
from qnd_api import stores

v1 = tf.compat.v1

# Each flush uploads the whole file to an object store, so there a long one is followed by another.
_FLUSH_SECONDS = 10
_MAX_STORED_BYTES = 1 << 20


class Summaries:
    def __init__(self, folder: str) -> None:
        # TensorBoard reads files in the order of their names, and a restart can take under 1 s.
        now = time.time_ns()
        name = f"events.out.tfevents.{now // 10**9}.{socket.gethostname()}.{now}"
        self._url = os.path.join(folder, name)
        self._scratch = supervisor_link.temporary_folder() if stores.is_url(folder) else None
        self._path = os.path.join(self._scratch.name if self._scratch else folder, name)
        self._number = 0
        self._flushed_at = -float("inf")
        self._begin()

    def _begin(self) -> None:
        files.make_folder(folder := os.path.dirname(self._path))
        with files.writing(folder):
            self._writer = tf.io.TFRecordWriter(self._path)
        try:
            self._add(file_version="brain.Event:2")
            if not self._number:  # Whether the folder can be written is known now or never.
                self._wait()
        except StorageError:
            self.close()
            files.remove(self._path)
            raise

    def forget_from(self, step: int) -> None:
        """Have TensorBoard drop what earlier runs wrote for this step and later ones."""
        self._add(step=step, session_log=v1.SessionLog(status=v1.SessionLog.START))

    def write(
        self, step: int, scalars: Mapping[str, float], serialized: bytes | None = None
    ) -> None:
        summary = v1.Summary.FromString(serialized or b"")
        # The model's own summary of a name wins: two values a step would zigzag.
        taken = {value.tag for value in summary.value}
        for tag, value in scalars.items():
            if tag not in taken:
                summary.value.add(tag=printable(tag), simple_value=value)
        self._add(step=step, summary=summary)

    def write_graph(self, operations: Collection[Any]) -> None:
        self._add(graph_def=graph_outline.outline(operations))
        self.flush()

    def replace(self, step: int, scalars: Mapping[str, float]) -> None:
        """Make this the last point of each curve, at once."""
        self.forget_from(step)
        self.write(step, scalars)
        self.flush()

    def _add(self, **fields: Any) -> None:
        with files.writing(self._path):
            self._writer.write(v1.Event(wall_time=time.time(), **fields).SerializeToString())
        if time.monotonic() - self._flushed_at >= _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        with files.writing(self._path):
            self._writer.flush()
        self._flushed_at = time.monotonic()
        if self._scratch:
            url, content = f"{self._url}.{self._number:06}", Path(self._path).read_bytes()
            background.later(url, lambda: fence.write(url, content))
            if len(content) >= _MAX_STORED_BYTES:
                self._writer.close()
                self._number += 1
                self._begin()

    def _wait(self) -> None:
        if self._scratch:
            background.wait()

    def close(self) -> None:
        """Silent, so as not to hide the error that ends the task. `flush` reports its own."""
        with suppress(tf.errors.OpError):
            self._writer.close()
        if self._scratch:
            self._scratch.cleanup()
