"""TensorFlow's random operations, by how their state can be reached."""

from collections.abc import Collection
from typing import Any

from qnd.adapter import tf_functions

# The two nodes that stand for a stateful operation, and the number of its stream.
RESERVE, DRAW, STREAM = "ReserveRandom", "DrawRandom", "stream"
STATELESS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
    "RandomShuffle": "StatelessRandomUniformFullIntV2",
}
# Their inputs begin with a shape, a key and a counter.
BY_SHAPE = (DRAW, *STATELESS.values())


def is_drawn_in(function: Any, kinds: Collection[str] | None = None) -> bool:
    """Whether a concrete function has a stateful random operation, of these kinds or any."""
    return any(kinds is None or each in kinds for each in _stateful_kinds(function))


def hidden_streams(function: Any) -> list[str]:
    """The kinds of its random operations whose state stays in their kernels."""
    return [each for each in _stateful_kinds(function) if each not in STATELESS]


def _stateful_kinds(function: Any) -> list[str]:
    nodes = tf_functions.operations_in(function)
    return [node.op for node in nodes if "seed2" in node.attr or node.op in STATELESS]
