"""What the leader does to get a Keras model ready to train, on any shape of cluster."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

from qnd.contracts.data_position import DataPosition
from qnd.engines.keras.warm_start import WarmStart
from qnd.inputs.epochs import ReaderState
from qnd.inputs.iterators import iterating
from qnd.inputs.pipeline import Stream
from qnd.inputs.training_input import TrainingInput
from qnd.keras_model import building, state, vocabularies
from qnd.process import logs
from qnd.process.errors import UserError


def stream_of(feed: TrainingInput, reading: ReaderState) -> Stream:
    stream = feed.stream(reading)
    if not isinstance(stream, Stream):
        raise UserError(NO_DATASET)
    return stream


NO_DATASET = "a Keras model's input_fn must return a tf.data.Dataset or a PyDataset of batches"


@contextmanager
def hinting(stream: Stream) -> Iterator[None]:
    try:
        yield
    except building.MisfitError as error:
        raise UserError(f"{stream.hint}. As it is, {error}") if stream.hint else error from None


def lead(
    builder: building.Builder, stream: Stream, replicas: int, checkpoint: str | None
) -> tuple[building.Built, state.ModelState, int]:
    """The leader's model, its state, and its global step."""
    saved = state.SavedValues(checkpoint) if checkpoint else None
    settings = builder.config.warm_start
    warm_start = WarmStart(settings) if settings and not checkpoint else None

    def prepare(model: Any) -> None:
        if warm_start:
            warm_start.prepare(model)
        if saved and (changed := vocabularies.load(model, saved)):
            logs.say(f"using what was learnt when training began for {', '.join(changed)}")

    with hinting(stream):
        built = builder.for_training(stream.batch_spec, replicas=replicas, prepare=prepare)
    own = state.ModelState(built.model, built.optimizers)
    if saved:
        own.resume(saved)
    if warm_start:
        warm_start.load(own)
    return built, own, int(saved[state.STEP]) if saved else 0


def first_batches(feed: TrainingInput, position: DataPosition, count: int) -> list[Any]:
    # A stream of its own, from the start, so that training's own is neither read nor empty.
    start = DataPosition.beginning(
        seed=position.seed, data=position.data, epochs=1, readers=len(position.offsets)
    )
    stream = stream_of(feed, ReaderState.of(start, 0))
    with iterating(stream.without_offsets()) as batches:
        found = list(itertools.islice(batches, count))
    if not found:
        raise UserError("this task's training input holds no examples")
    return found


def local_devices() -> list[str]:
    """This task's GPUs, or else its CPUs: several only where a script has asked for them."""
    if gpus := tf.config.get_visible_devices("GPU"):
        kind, physical = "GPU", gpus
    else:
        kind, physical = "CPU", tf.config.get_visible_devices("CPU")[:1]
    count = sum(len(tf.config.get_logical_device_configuration(each) or [1]) for each in physical)
    return [f"/device:{kind}:{number}" for number in range(count)]
