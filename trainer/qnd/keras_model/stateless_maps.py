"""Has a pipeline's maps draw noise from their element's seed, and not from the elements before.

So whichever task reads an element, and after whatever restart, it gets the same noise. A call keeps
its random streams in variables of its own, which start at a place that the seed gives.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from qnd.adapter import keras_seeds, tf_functions, tf_variables
from qnd.adapter.tf_pipelines import called
from qnd.inputs.deferred_maps import Decode, fold_in, is_harmless
from qnd.keras_model.rare_noise import TWINS, TwinEmitter
from qnd.keras_model.step import graph, random_ops
from qnd.keras_model.step.random_ops import RESERVE, STATELESS, STREAM

_KEY = "qnd_stateless"
_VARIABLE_USES = ("VarHandleOp", "ReadVariableOp", "AssignVariableOp", "AssignAddVariableOp")
# Keras' seeds must suit 32 bits with a sign.
_SEED_BITS = 30


class StatelessMaps:
    """For one walk over a pipeline.

    Streams with equal seeds stay equal, as those of an image and its mask must. One that is used
    twice gives other numbers each time, as the two views of an image need.
    """

    def __init__(self, seed: int) -> None:
        """The job's `seed` serves noise that has none."""
        self._seed, self._uses = seed % 2**31, Counter[int]()

    def __call__(self, function: Any) -> Decode | None:
        """None if the map has other state than noise."""
        if _KEY not in vars(function):
            vars(function)[_KEY] = _rewritten(function)
        if not vars(function)[_KEY]:
            return None
        stateless, has_seeds = vars(function)[_KEY]
        use = self._next_use(function)
        starts = [0 if has_seed else self._seed for has_seed in has_seeds]
        generators = [(self._next_use(x), self._seed_of(x)) for x in function.variables]

        def call(inputs: Sequence[Any], seed: Any) -> Sequence[Any]:
            counters = fold_in(fold_in(seed, use), tf.constant(starts, tf.int64))
            states = [fold_in(fold_in(seed, nth), own) for nth, own in generators]
            return called(stateless, [counters, *states, *inputs])

        return call

    def _next_use(self, stream: Any) -> int:
        self._uses[id(stream)] += 1
        return self._uses[id(stream)]

    def _seed_of(self, state: Any) -> int:
        """The global generator moves both of its numbers on, and any other only the second."""
        shared = keras_seeds.existing_seed_generator()
        return self._seed if shared and shared.state.value is state else int(state.numpy()[0])


def _rewritten(function: Any) -> tuple[Any, list[bool]] | None:
    """It takes the streams' counters and the generators' seeds first. Also which have a seed."""
    if not all(keras_seeds.is_seed(each.name) for each in function.variables):
        return None
    # Keras' layers need only other variables, and RandAugment has 20,000 operations to copy.
    draws = random_ops.is_drawn_in(function, {*STATELESS, *TWINS})
    loaded = graph.load(function) if draws else None
    nodes = list(loaded.all_nodes()) if loaded else []
    streams = sorted((x for x in nodes if x.type == RESERVE), key=lambda x: x.attrs[STREAM].i)
    streams += (node for node in nodes if node.type in TWINS)
    count, variables = len(function.variables), function.variables

    def call(counters: Any, *rest: Any) -> list[Any]:
        own = {id(x.handle): _generator(x, y) for x, y in zip(variables, rest, strict=False)}
        inputs = [*rest[count:], *(own.get(id(x), x) for x in function.captured_inputs)]
        if not loaded:
            return tf_functions.call_in_graph(function, inputs)
        given = dict(zip(loaded.inputs, inputs, strict=True))
        return TwinEmitter(tf_variables.local(counters), streams).whole(loaded, given)

    arguments = function.inputs[: len(function.inputs) - len(function.captured_inputs)]
    stateless = tf.function(call, autograph=False).get_concrete_function(
        tf.TensorSpec([len(streams)], tf.int64),
        *[tf.TensorSpec([], tf.int64)] * count,
        *(tf.TensorSpec(each.shape, each.dtype) for each in arguments),
    )
    left = tf_functions.stateful_in(stateless)
    if not all(x.op in _VARIABLE_USES or is_harmless(x, may_draw=True) for x in left):
        return None
    return stateless, [bool(node.attr("seed") or node.attr("seed2")) for node in streams]


def _generator(state: Any, seed: Any) -> Any:
    words = tf.bitwise.right_shift(seed, tf.constant([4, 4 + _SEED_BITS], tf.int64))
    return tf_variables.local(tf.cast(words % 2**_SEED_BITS, state.dtype)).handle
