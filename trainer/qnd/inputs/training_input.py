"""A job's training input: where the job is in it, and each reader's stream from there."""

import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from qnd.adapter import keras_seeds, tf_datasets
from qnd.contracts.config import RunConfig
from qnd.contracts.data_position import OWN, WHOLE, DataPosition
from qnd.contracts.engine import InputFn
from qnd.contracts.spec import ModeKeys
from qnd.inputs import pipeline
from qnd.inputs.deferred_maps import Stateless
from qnd.inputs.epochs import ReaderState, looking_ahead
from qnd.inputs.iterators import next_batch, running_queues
from qnd.inputs.source import Source
from qnd.inputs.source_fn import SourceFn, call_input_fn, some_seed
from qnd.inputs.tuning import tuned
from qnd.process import logs

_UNKNOWN = -1


class TrainingInput:
    def __init__(
        self,
        input_fn: InputFn,
        config: RunConfig,
        params: Mapping[str, Any],
        saved: DataPosition | None,
        stateless_maps: Callable[[int], Stateless] | None = None,
    ) -> None:
        """Only the leader knows the `saved` position."""
        self._config, self._saved = config, saved
        self._source = dataclasses.replace(
            input_fn
            if isinstance(input_fn, SourceFn)
            else Source(
                function=lambda: call_input_fn(input_fn, ModeKeys.TRAIN, config, params),
                batch_inputs=False,
                is_plain=True,
            ),
            mode=ModeKeys.TRAIN,
            kept={},
            stateless_maps=stateless_maps,
        )
        self.is_plain = self._source.is_plain

    def fingerprint(self) -> int:
        """A number, never 0, for a plain function's first batch, with its chance taken out.

        Only by comparing these can tasks tell whether the function shares the data by itself.
        """
        with _seeded(), keras_seeds.noting_unseeded() as seed_layers:
            returned = self._source.call()
            seed_layers(1)
            if isinstance(returned, keras.utils.PyDataset):
                first = [returned[0]]
            elif not isinstance(returned, tf.data.Dataset):
                return _UNKNOWN
            else:
                first = _first_batch(returned)
        leaves = [x for x in tf.nest.flatten(first, expand_composites=True) if x is not None]
        return _digest(tf.make_tensor_proto(np.asarray(x)).SerializeToString() for x in leaves) or 1

    def shares_itself(self, fingerprints: Iterable[int]) -> bool:
        distinct = set(fingerprints)
        return self.is_plain and (len(distinct) > 1 or _UNKNOWN in distinct)

    def position(self, readers: int, fingerprints: Iterable[int] = ()) -> DataPosition:
        """On the leader: where this run starts."""
        source, seed = self._source, self._config.tf_random_seed
        if self.is_plain:
            distinct = set(fingerprints)
            is_whole = not self.shares_itself(distinct)
            data = WHOLE if is_whole else f"{OWN} {readers}"
            if readers > 1 and _UNKNOWN not in distinct:
                logs.say(
                    "input_fn gives all tasks the same batches, so they take them in turn"
                    if is_whole
                    else "input_fn gives each task other batches, so each reads all of its own"
                )
        else:
            names = [os.path.basename(file) for file in source.files or ()]
            order = (source.shuffles, source.batch_inputs, source.example_capacity)
            size = None if source.batch_inputs else source.batch_size
            data = f"{_digest([repr((names, source.sizes, order, size)).encode()]):x}"
        fresh = DataPosition.beginning(
            seed=some_seed() if seed is None else seed,
            data=data,
            epochs=source.epochs,
            readers=readers,
        )
        if self._saved is None:
            return fresh
        goes_on = source.outlives_a_run or source.epochs is None
        position = self._saved.resumed(fresh, outlives_a_run=goes_on)
        if position.is_within_an_epoch:
            logs.say(f"going on in epoch {position.epoch - position.first_epoch + 1} of the data")
        elif data != self._saved.data and self._saved.ending != "data":
            logs.say("the training input has changed, so its epoch starts again")
        return position

    def stream(self, reader_state: ReaderState) -> Any:
        """A `Stream`, or one batch's tensors for input that is no dataset and so has no offsets."""
        position = reader_state.position
        shard = reader_state.reader if isinstance(reader_state.reader, int) else 0
        source = dataclasses.replace(
            self._source,
            shard=shard,
            shards=len(position.offsets),
            shares_itself=position.is_each_readers_own,
            seed=position.seed + shard,
        )
        built = pipeline.build(source, reader_state)
        if not isinstance(built, pipeline.Stream):
            return built
        self._source = dataclasses.replace(self._source, gives_arrays=built.is_of_arrays)
        dataset = looking_ahead(built.dataset) if self._config.eval_every_epoch else built.dataset
        return dataclasses.replace(built, dataset=tuned(dataset))


@contextmanager
def _seeded() -> Iterator[None]:
    before = tf.compat.v1.get_seed(None)[0]
    tf.compat.v1.set_random_seed(1)
    try:
        yield
    finally:
        tf.compat.v1.set_random_seed(before)


@contextmanager
def _seeded_layers(dataset: Any) -> Iterator[None]:
    """The script may have made them before its input function, with another seed in each task."""
    states = [each for each in tf_datasets.variables_in(dataset) if keras_seeds.is_seed(each.name)]
    before = [each.numpy() for each in states]
    for each in states:
        each.assign([1, 0])
    try:
        yield
    finally:
        for each, value in zip(states, before, strict=True):
            each.assign(value)


def _first_batch(dataset: Any) -> list[Any]:
    if tf.executing_eagerly():
        with _seeded_layers(dataset):
            return list(tuned(dataset.take(1)))
    batch, initializers = next_batch(dataset)
    with tf.compat.v1.Session() as session, running_queues(session, initializers):
        try:
            return [session.run(tf.nest.flatten(batch, expand_composites=True))]
        except tf.errors.OutOfRangeError:
            return []


def _digest(parts: Iterable[bytes]) -> int:
    digest = hashlib.blake2b(digest_size=7)
    for part in parts:
        digest.update(part)
    return int.from_bytes(digest.digest())
