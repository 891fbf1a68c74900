"""Turns an eager call of a model into a call of its trace, which can then be split.

That is done only for a call that has been seen to leave Python's own state alone, and only while
all that it could read there is as it was.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from qnd.adapter import keras_models, tf_functions, tf_tapes
from qnd.fit.calls import guards

# Calls in one state before a trace, so that a call that is made once or twice costs nothing.
_EAGER_CALLS = 2
# A model whose settings or shapes keep changing is left eager.
_MAX_TRACES, _MAX_STATES = 8, 64


_MARK = "qnd_of_an_eager_call"


class NotSharedError(Exception):
    """The eager call is to be made after all. Its trace would give zeros for a gradient of None."""


def is_its_trace(function: Any) -> bool:
    return _MARK in vars(function)


@dataclass
class _Calls:
    counts: Counter[Hashable] = field(default_factory=Counter)
    traces: dict[Hashable, Any] = field(default_factory=dict)
    is_hopeless: bool = False


class EagerLayers:
    def __init__(
        self,
        can_meet: Callable[[], bool],
        is_worth_it: Callable[[Any, Sequence[Any]], bool],
    ) -> None:
        self._can_meet, self._is_worth_it = can_meet, is_worth_it
        self._calls: weakref.WeakKeyDictionary[Any, _Calls] = weakref.WeakKeyDictionary()
        self.is_inside = False

    def call(self, call: Callable[..., Any], layer: Any, *positional: Any, **named: Any) -> Any:
        if self.is_inside or not self._can_meet():
            return call(layer, *positional, **named)
        self.is_inside = True
        try:
            return self._outermost(call, layer, (positional, named))
        finally:
            self.is_inside = False

    def _outermost(self, call: Callable[..., Any], layer: Any, given: Any) -> Any:
        calls, leaves = self._calls.setdefault(layer, _Calls()), keras.tree.flatten(given)
        key = None if calls.is_hopeless else self._key(calls, layer, given, leaves)
        if key and key not in calls.traces and calls.counts[key] >= _EAGER_CALLS:
            calls.traces[key] = None
            with suppress(Exception):  # It may need its tensors' values.
                calls.traces[key] = self._trace(call, layer, given, leaves)
            calls.is_hopeless = len(calls.traces) > _MAX_TRACES or (
                len(calls.traces) > 1 and not any(calls.traces.values())
            )
        if key and (traced := calls.traces.get(key)):
            tensors = [tf.convert_to_tensor(each) for each in leaves if _is_array(each)]
            if tf_tapes.is_first_order([*tensors, *traced.captured_inputs], traced):
                with suppress(NotSharedError):
                    outputs, masks, losses = traced(*tensors)
                    keras_models.set_call_results(layer, outputs, masks, losses)
                    return outputs
        if not key or key in calls.traces:
            return call(layer, *given[0], **given[1])
        drawn = guards.generators()
        outputs = call(layer, *given[0], **given[1])
        is_pure = drawn == guards.generators() and key == self._key(calls, layer, given, leaves)
        calls.counts[key] += is_pure
        calls.is_hopeless |= len(calls.counts) > _MAX_STATES
        return outputs

    def _key(self, calls: _Calls, layer: Any, given: Any, leaves: Sequence[Any]) -> Hashable:
        arrays = list(filter(_is_array, leaves))
        others = [each for each in leaves if not _is_array(each)]
        is_plain = all(
            each is None or isinstance(each, bool | int | float | str) for each in others
        )
        if not (layer.built and is_plain and any(x.shape[0] > 1 for x in arrays if len(x.shape))):
            return None
        if (
            any(keras_models.mask_of(each) is not None for each in arrays)
            or keras_models.is_in_a_scope()
        ):
            return None
        form = keras.tree.map_structure(
            lambda x: f"{x.dtype}{x.shape}" if _is_array(x) else repr(x), given
        )
        try:
            return repr(form), guards.snapshot(layer)
        except guards.OpaqueError:
            calls.is_hopeless = True
            return None

    def _trace(
        self, call: Callable[..., Any], layer: Any, given: Any, leaves: Sequence[Any]
    ) -> Any:
        tensors = [tf.convert_to_tensor(each) for each in leaves if _is_array(each)]

        def model_call(*symbolic: Any) -> Any:
            rest = iter(symbolic)
            positional, named = keras.tree.map_structure(
                lambda x: next(rest) if _is_array(x) else x, given
            )
            outputs = call(layer, *positional, **named)
            if not all(isinstance(each, tf.Tensor) for each in keras.tree.flatten(outputs)):
                raise TypeError
            return outputs, *keras_models.call_results(layer, outputs)

        model_call.__name__ = layer.name
        with tf_tapes.paused():
            traced = tf.function(model_call, autograph=False).get_concrete_function(*tensors)
        vars(traced)[_MARK] = True
        inputs = tf_functions.flat_inputs(traced, tensors, {})
        return traced if self._is_worth_it(traced, inputs) else None


def _is_array(thing: Any) -> bool:
    return isinstance(thing, tf.Tensor) or (
        isinstance(thing, np.ndarray) and thing.dtype.kind in "biuf"
    )
