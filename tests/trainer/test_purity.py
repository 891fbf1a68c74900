"""Tasks share a PyDataset's loads only if its code is sure to keep no stream of its own."""

import argparse
import dataclasses
import functools
import itertools
import os
import pathlib
import random
import time
import types

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from numpy.random import normal
from PIL import Image

from qnd.fit import purity

ROWS = np.arange(8.0)
count = 0


def module_of(code):
    module = types.ModuleType("helpers")
    exec(code, vars(module))
    return module


PLAIN_HELPERS = module_of("def scale(x): return x / SCALE\ndef unused(): import random\nSCALE = 2")
NOTING_HELPERS = module_of("seen = []\ndef note(at): seen.append(at)")
DRAWING_HELPERS = module_of(
    "import numpy\nnoise = numpy.random.default_rng(0)\ndef scale(x): return x * noise.normal()"
)


@dataclasses.dataclass
class Scaler:
    factor: float

    def __call__(self, x):
        return x * self.factor


class Counter:
    def __call__(self):
        self.count = 1


def counting():
    global count
    count += 1


def enclosing():
    calls = 0

    def call():
        nonlocal calls
        calls += 1

    return call


def importing():
    import math

    return math.pi


def batches(load, held=None):
    class Batches(keras.utils.PyDataset):
        def __init__(self):
            super().__init__()
            self.held, self.unused = held, np.random.default_rng(0)

        __getitem__ = load

        @property
        def through_a_property(self):
            return self.held

        def on_epoch_end(self):
            self.order = np.random.permutation(8)

    return Batches()


PURE = {
    "arrays": batches(lambda self, at: (ROWS[at], self.held[at]), ROWS),
    "images": batches(lambda _, at: np.array(Image.open(os.path.join("a", f"{at}.jpg")))),
    "Keras' loader": batches(lambda self, at: keras.utils.load_img(self.held[at]), ["a.jpg"]),
    "paths": batches(lambda self, at: self.held[at].read_bytes(), [pathlib.Path("a")]),
    "a frame": batches(lambda self, at: self.held.iloc[at], pd.DataFrame(ROWS)),
    "a tensor": batches(lambda self, at: tf.gather(self.held, at), tf.constant(ROWS)),
    "a helper module": batches(lambda _, at: PLAIN_HELPERS.scale(at)),
    "own objects": batches(lambda self, at: [f(at) for f in self.held], [Scaler(2), np.abs]),
    "options": batches(lambda self, at: at * self.held.size, argparse.Namespace(size=2)),
}
IMPURE = {
    "NumPy's generator": batches(lambda *_: np.random.rand()),
    "under another name": batches(lambda *_: normal()),
    "Python's": batches(lambda *_: random.choice(ROWS)),
    "TensorFlow's": batches(lambda *_: tf.image.random_flip_up_down(ROWS, seed=1)),
    "its own": batches(lambda self, _: self.held.normal(), np.random.default_rng(0)),
    "in a list": batches(lambda self, _: self.held[0].choice(ROWS), [random.Random(0)]),
    "a method of one": batches(lambda self, _: self.held(), random.Random(0).gauss),
    "by a property": batches(lambda self, _: self.through_a_property(), counting),
    "in a helper module": batches(lambda _, at: DRAWING_HELPERS.scale(at)),
    "layers": batches(lambda self, at: self.held(at), keras.Sequential([keras.layers.ReLU()])),
    "a traced function": batches(lambda self, at: self.held(at), tf.function(abs)),
    "an attribute": batches(lambda self, _: self.held(), Counter()),
    "a global": batches(lambda *_: counting()),
    "an enclosed variable": batches(lambda self, _: self.held(), enclosing()),
    "an iterator": batches(lambda self, _: next(self.held), itertools.count()),
    "a generator": batches(lambda self, _: next(self.held), (each for each in ROWS)),
    "the clock": batches(lambda *_: time.time()),
    "an import": batches(lambda *_: importing()),
    "a computed name": batches(lambda self, at: getattr(self, f"part_{at}")),
    "a partial": batches(lambda self, _: self.held(), functools.partial(counting)),
    "Keras' own": keras.utils.PyDataset(),
}


@pytest.mark.parametrize("name", PURE)
def test_code_that_only_reads_is_found_so(name):
    assert purity.data_behind(PURE[name]) is not None


@pytest.mark.parametrize("name", IMPURE)
def test_code_that_may_draw_or_count_is_not(name):
    assert purity.data_behind(IMPURE[name]) is None


@pytest.mark.parametrize(
    ("load", "changes"),
    [
        (lambda self, at: self.held["rows"][at] * len(self.held["names"]), False),
        (lambda self, at: self.held["names"].pop(), True),
        (lambda self, at: self.held["cache"].setdefault(at, ROWS), True),
        (lambda self, at: self.held["rows"].sort(), True),
        (lambda self, at: NOTING_HELPERS.note(at), True),
    ],
)
def test_a_change_in_place_is_seen(load, changes):
    dataset = batches(load, {"rows": -ROWS, "names": ["a", "b"], "cache": {}})
    data = purity.data_behind(dataset)
    before = purity.state_of(data)

    dataset[1]

    assert (purity.state_of(data) != before) == changes


def test_of_many_records_only_some_are_watched():
    records = [{"name": str(number)} for number in range(50_000)]

    data = purity.data_behind(batches(lambda self, at: self.held[at], records))

    assert any(each is records for each in data)
    assert 500 < len(data) < 1100
