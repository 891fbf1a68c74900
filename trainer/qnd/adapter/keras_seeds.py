"""The global random generators of Keras and NumPy."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from qnd.adapter.capability import needed_to
from qnd.adapter.patching import Patch, intercepted

_needed = needed_to("keep random generators alike in each task")
SEED = "seed_generator_state"


def is_seed(name: str) -> bool:
    """Whether a variable of this name is a `SeedGenerator`'s state."""
    return SEED in name


@contextmanager
@_needed
def noting_unseeded() -> Iterator[Callable[[int], None]]:
    """Gives what seeds the block's random layers that have no seed, counting from a number."""
    made: list[Any] = []

    def make(original: Callable[..., None], generator: Any, *positional: Any, **named: Any) -> None:
        original(generator, *positional, **named)
        if generator.get_config()["seed"] is None and tf.executing_eagerly():
            made.append(generator)

    def seed(first: int) -> None:
        own = (each for each in made if each is not existing_seed_generator())
        for number, generator in enumerate(own, first % 2**30):
            generator.state.assign([number, 0])

    with intercepted(keras.random.SeedGenerator, "__init__", make):
        yield seed


@_needed
def global_seed_generator() -> Any:
    """The one behind `keras.random` calls that have no seed."""
    from keras.src.random import seed_generator

    return seed_generator.global_seed_generator()


@_needed
def existing_seed_generator() -> Any:
    """The same, or None if nothing has needed it yet: making it draws from Python's generator."""
    from keras.src.backend.common import global_state

    return global_state.get_global_attribute("global_seed_generator")


@_needed
def seeding_generators(seed: int) -> Patch:
    """NumPy's generators that are given no seed get one from this and their number."""
    numbers = itertools.count()

    def default_rng(original: Callable[..., Any], given: Any = None, **named: Any) -> Any:
        given = named.get("seed", given)
        return original([seed, next(numbers)] if given is None else given)

    return intercepted(np.random, "default_rng", default_rng)
