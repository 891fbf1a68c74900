"""Event files for TensorBoard."""

from collections.abc import Mapping

import tensorflow as tf

v1 = tf.compat.v1


class Summaries:
    def __init__(self, folder: str) -> None:
        with tf.Graph().as_default():  # The writer refuses to be made in eager mode.
            self._writer = v1.summary.FileWriter(folder, flush_secs=10)

    def write(
        self, step: int, scalars: Mapping[str, float], serialized: bytes | None = None
    ) -> None:
        summary = v1.Summary.FromString(serialized or b"")
        # The model's own summary of a name wins: two values a step would zigzag.
        taken = {value.tag for value in summary.value}
        for tag, value in scalars.items():
            if tag not in taken:
                summary.value.add(tag=tag, simple_value=value)
        self._writer.add_summary(summary, step)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
