"""Gives a noisy map that cannot be deferred a seed for each element, where the map stands.

The seed comes from the element's number and from a variable, which is set as each pass begins. The
stages after the map are put on the new one.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_datasets, tf_pipelines
from qnd.inputs.deferred_maps import Stateless, fold_in, has_streams


class _UnsupportedError(Exception):
    pass


def numbered(dataset: Any, stateless: Stateless, seed: Any) -> Any:
    """None unless all of its seeded noise can be drawn so."""

    def rebuilt(stage: Any) -> Any:
        if not has_streams(stage):
            return stage
        if tf_pipelines.is_zip(stage):
            return tf_pipelines.zipped_like(stage, list(map(rebuilt, tf_datasets.inputs_of(stage))))
        # Behind a repeat the numbers would begin again, and the noise with them.
        if "Repeat" in type(stage).__name__ or not (found := tf_pipelines.taken_off(stage)):
            raise _UnsupportedError
        before, put_on = found
        if not has_streams(stage, after=before):
            return put_on(rebuilt(before))
        function, inner = tf_pipelines.map_function(stage), rebuilt(before)
        is_dense = tf_pipelines.is_dense(stage) and tf_pipelines.is_dense(before)
        if not (decode := function and is_dense and stateless(function)):
            raise _UnsupportedError

        def draw(flat: Sequence[Any]) -> Any:
            return decode(flat[1:], fold_in(seed.read_value(), flat[0]))

        return tf_pipelines.mapped(inner.enumerate(), draw, stage)

    try:
        return rebuilt(dataset)
    except _UnsupportedError:
        return None


def seed_variable() -> Any:
    with tf.device("CPU:0"):
        return tf.Variable(0, trainable=False, dtype=tf.int64)
