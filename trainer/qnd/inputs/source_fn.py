"""Calls an input function of any kind to read its data once, in one task."""

import dataclasses
import secrets
from collections.abc import Mapping
from typing import Any

from qnd.contracts.config import RunConfig
from qnd.contracts.data_position import DataPosition
from qnd.contracts.engine import InputFn
from qnd.inputs.source import Source
from qnd.process.arguments import asked_for


class SourceFn(Source):
    """A source as an Estimator's `input_fn`."""

    def __call__(self) -> Any:
        """A `tf.data.Dataset` of batches, or one batch's tensors if it takes real queues."""
        from qnd.inputs import pipeline
        from qnd.inputs.epochs import ReaderState

        seed = some_seed() if self.seed is None else self.seed
        position = DataPosition.beginning(
            seed=seed, data="", epochs=self.epochs, readers=self.shards
        )
        built = pipeline.build(self, ReaderState.of(position, self.shard))
        return built.without_offsets() if isinstance(built, pipeline.Stream) else built


def some_seed() -> int:
    """The one that the script gave TensorFlow, or else any."""
    import tensorflow as tf

    given = tf.compat.v1.get_seed(None)[0]
    return secrets.randbits(31) if given is None else int(given)


def call_input_fn(
    input_fn: InputFn, mode: str, config: RunConfig, params: Mapping[str, Any]
) -> Any:
    if isinstance(input_fn, SourceFn):
        return dataclasses.replace(input_fn, mode=mode, seed=config.tf_random_seed)()
    return input_fn(**asked_for(input_fn, mode=mode, params=params, config=config))
