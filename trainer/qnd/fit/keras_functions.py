"""How the functions that Keras makes for a step read their batch.

Keras 3.16 reads it first, and so traces the step for each shape that it meets. Earlier ones read it
within the graph, and trace once for the iterator. Each trace has its own random streams, so qnd
must make the very same traces.

Such a graph also runs once more at the end of an input of unknown length, until its read fails. By
then it has done all that needs no batch: counted a step, decayed the weights, moved seeds on.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import keras
import tensorflow as tf

from qnd.adapter import tf_datasets
from qnd.fit.calls.tracer import Tracer
from qnd.keras_model import building

_TRACED = "qnd_traced"


class _Traced(BaseException):
    pass


class _Probe(keras.Model):  # type: ignore[misc]
    def test_step(self, data: Any) -> NoReturn:
        raise _Traced(data.shape[0])


@functools.cache
def _reads_in_graph() -> bool:
    """Then a step is traced with the iterator's unknown number of rows."""
    model = _Probe(name="probe")
    model.jit_compile = model.run_eagerly = False
    model.make_test_function()
    try:
        model.test_function(tf_datasets.iterate_unnoticed(tf.data.Dataset.range(1).batch(2)))
    except _Traced as traced:
        return traced.args[0] is None
    return False


def traces_for_the_iterator(model: Any) -> bool:
    return model.steps_per_execution > 1 or _reads_in_graph()


def runs_past_the_end(model: Any) -> bool:
    return model.steps_per_execution == 1 and not model.run_eagerly and _reads_in_graph()


@contextmanager
def evaluating_by_batches(model: Any, tracer: Tracer) -> Iterator[None]:
    """Tasks can share a call on a batch, and not one on an iterator."""
    is_own = building.has_strategy(model) or building.overrides(model, "make_test_function")
    if is_own or not (model.compiled and runs_past_the_end(model)):
        yield
        return

    def test(own: Callable[[Any], Any], iterator: Any) -> Any:
        if iterator.element_spec not in (traced := vars(own).setdefault(_TRACED, [])):
            tracer.ahead(functools.partial(own, iterator))
            traced.append(iterator.element_spec)
        batches = list(itertools.islice(iterator, 1))
        return own(iter(batches) if batches else iterator)

    model.make_test_function()
    own = model.test_function
    model.test_function = ours = functools.partial(test, own)
    try:
        yield
    finally:
        if model.test_function is ours:
            model.test_function = own
