"""The state of the global random generators, as JSON.

They are, in this order: Python's, NumPy's, the one that seeds each eager `tf.random` operation, and
the one behind `keras.random`. None stands for one that does not exist or is to be left alone. The
first format of save has only two.
"""

import base64
import itertools
import random
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from qnd.adapter import keras_seeds, tf_seeds
from qnd.runtime import seeding

KERAS = 3


def read() -> list[Any]:
    eager, shared = tf_seeds.operation_seeds(), keras_seeds.existing_seed_generator()
    return [*read_python(), eager and _read_python(eager), shared and shared.state.numpy().tolist()]


def read_python() -> list[Any]:
    """Python's and NumPy's, which are the ones that a trace can draw from."""
    name, keys, *rest = np.random.get_state()
    return [_read_python(random), [name, _text(keys), *rest]]


@contextmanager
def undone() -> Iterator[None]:
    """For a block that plain `python` does not run here. The input's threads must be at rest."""
    before = read_python()
    try:
        yield
    finally:
        load(before)


def load(drawn: list[Any], *, but: Collection[int] = ()) -> None:
    wanted = (None if at in but else each for at, each in enumerate(drawn))
    python, numpy, eager, shared = itertools.islice(itertools.chain(wanted, [None] * 2), 4)
    if shared:
        keras_generator().state.assign(shared)
    if python:
        _load_python(random, python)
    if numpy:
        name, keys, position, has_gauss, cached = numpy
        np.random.set_state((name, _words(keys), position, has_gauss, cached))
    if eager and (generator := tf_seeds.operation_seeds()):
        _load_python(generator, eager)


def drawn_since(before: list[Any]) -> set[int]:
    return {at for at, each in enumerate(read()) if each != before[at]}


def keras_generator() -> Any:
    """Made if need be, which would draw from Python's."""
    if existing := keras_seeds.existing_seed_generator():
        return existing
    with seeding.seeded_python(0):
        return keras_seeds.global_seed_generator()


def _read_python(generator: Any) -> list[Any]:
    version, words, gauss = generator.getstate()
    return [version, _text(words), gauss]


def _load_python(generator: Any, drawn: list[Any]) -> None:
    version, words, gauss = drawn
    generator.setstate((version, tuple(_words(words).tolist()), gauss))


def _text(words: Any) -> str:
    return base64.b64encode(np.array(words, "<u4").tobytes()).decode()


def _words(text: str) -> Any:
    return np.frombuffer(base64.b64decode(text), "<u4")
