"""A Keras model whose variables live on ps, and its step as a worker runs it."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import tensorflow as tf

from qnd.adapter import keras_optimizers, keras_variables
from qnd.engines.keras.stepping import Stepper, inputs_of
from qnd.keras_model import metrics
from qnd.keras_model.embeddings import sharded
from qnd.keras_model.step import batches
from qnd.keras_model.step.function import SplitFunction
from qnd.keras_model.step.shards import LocalShares
from qnd.runtime import step_timing


@contextmanager
def on_ps(devices: Sequence[str]) -> Iterator[None]:
    """New variables go round-robin over these, and an optimizer's slots beside their variable."""
    turns = itertools.cycle(devices)

    def create(next_creator: Callable[..., Any], **options: Any) -> Any:
        owner = slot_owner()
        beside = owner.value if isinstance(owner, keras.Variable) else owner
        with tf.init_scope(), tf.device(next(turns) if beside is None else beside.device):
            return next_creator(**options)

    with keras_optimizers.making_slots() as slot_owner, tf.variable_creator_scope(create):
        yield


def on_worker(stepper: Stepper) -> Callable[[Any], Any]:
    """The step on one batch, to be traced."""

    def step(batch: Any) -> Any:
        sharded.begin_step(stepper.model)
        with ExitStack() as stack:
            # The metrics on the ps would mix all workers' batches, and change while they are read.
            for variable in metrics.variables_of(stepper.model):
                zeros = tf.zeros(variable.shape, variable.dtype)
                stack.enter_context(keras_variables.held_locally(variable, zeros))
            return stepper.step(batch)

    return step


def on_devices(split: SplitFunction, devices: Sequence[str]) -> Callable[..., Any]:
    """The step on a batch for each device, as one batch."""

    def step(*given: Any) -> Any:
        inputs = inputs_of(split, batches.joined(given))
        if not split.partition:
            return split.emit_whole(inputs)[0]
        shares = [
            dataclasses.replace(split.even_share(inputs, rank, len(devices)), device=device)
            for rank, device in enumerate(devices)
        ]
        return split.emit_split(inputs, LocalShares(shares))[0]

    return step


def timed(step: Callable[..., Any], specs: Sequence[Any]) -> Any:
    """A concrete function that gives the step's logs, and its seconds of work."""

    def function(*given: Any) -> tuple[Any, Any]:
        logs, graph = step(*given), tf.compat.v1.get_default_graph()
        return logs, step_timing.time_to_compute(graph.get_operations())

    return tf.function(function, specs, autograph=False).get_concrete_function()
