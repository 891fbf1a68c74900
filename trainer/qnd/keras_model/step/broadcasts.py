"""Keeps a tensor that only repeats a smaller one from being written out.

The gradient of each mean begins so. In batch normalisation that is a third of all passes over the
activations. TensorFlow then prunes whatever repetition nothing reads.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from qnd.keras_model.step import moments
from qnd.keras_model.step.channels import in_lines
from qnd.keras_model.step.graph import Node
from qnd.keras_model.step.propagation import LayoutPlan

_BROADCASTING = frozenset({"AddN", "AddV2", "Sub", "Mul", "RealDiv", "Neg"})
# Beyond it, those kernels may refuse to broadcast.
_MAX_RANK = 5
_BY_CHANNEL = {"AddV2": tf.add, "Sub": tf.subtract, "Mul": tf.multiply}


@dataclass(frozen=True)
class _Repeated:
    small: Any
    shape: Callable[[], Any]


class Broadcasts:
    """For the shares of one graph that is being traced."""

    def __init__(self) -> None:
        self._known: dict[Any, _Repeated] = {}
        # The large and the small term of each sum that was made here.
        self._terms: dict[Any, tuple[Any, Any]] = {}

    def compute(
        self, plan: LayoutPlan, node: Node, inputs: Sequence[Any], copy: Callable[..., Any]
    ) -> Sequence[Any]:
        """What `copy(inputs)` gives."""
        if node.type in _BROADCASTING and (made := self._from_small(plan, node, inputs, copy)):
            return made
        # What is there early, such as a bias, TensorFlow fuses with the convolution before it.
        if node.type in _BY_CHANNEL and not plan.facts[node.inputs[1]].is_early:
            result, maker = in_lines(_BY_CHANNEL[node.type], *inputs), node.inputs[1].node
            if node.type == "Sub" and maker and maker.type == moments.CENTRAL:
                self._terms[result.ref()] = inputs[0], -inputs[1]
            return [result]
        outputs: Sequence[Any] = copy(inputs)
        if repeated := _repeated_by(plan, node, inputs):
            self._known[outputs[0].ref()] = repeated
        return outputs

    def _from_small(
        self, plan: LayoutPlan, node: Node, inputs: Sequence[Any], copy: Callable[..., Any]
    ) -> list[Any]:
        """Empty unless an input is repeated, and one is sure to have the result's shape."""
        known = [self._known.get(each.ref()) for each in inputs]
        dims = plan.facts[node.outputs[0]].dims
        full = [x for x, y in zip(known, node.inputs, strict=True) if plan.facts[y].dims == dims]
        if not (any(known) and full and dims and len(dims) <= _MAX_RANK):
            return []
        small = [each.small for each in known if each]
        large = [tensor for each, tensor in zip(known, inputs, strict=True) if not each]
        if node.type == "AddN":
            result = self._sum(large, small)
        elif node.type == "Mul" and large:
            result = self._product(*large, *small)
        else:
            (result,) = copy([x.small if x else y for x, y in zip(known, inputs, strict=True)])
        if not (full[0] and all(full)):
            return [result]
        whole = tf.broadcast_to(result, full[0].shape())
        self._known[whole.ref()] = _Repeated(result, full[0].shape)
        return [whole]

    def _sum(self, large: Sequence[Any], small: Sequence[Any]) -> Any:
        terms = [self._terms.get(each.ref(), (each,)) for each in large]
        rest = functools.reduce(tf.add, [*small, *(x for each in terms for x in each[1:])])
        return self._joined(tf.add_n([each[0] for each in terms]), rest) if terms else rest

    def _product(self, large: Any, small: Any) -> Any:
        """A constant factor, as in a square's gradient, costs less on the small one."""
        if large.op.type == "Mul" and (factor := large.op.inputs[1]).op.type == "Const":
            large, small = large.op.inputs[0], small * factor
        if not (terms := self._terms.get(large.ref())):
            return in_lines(tf.multiply, large, small)
        return self._joined(in_lines(tf.multiply, terms[0], small), terms[1] * small)

    def _joined(self, large: Any, small: Any) -> Any:
        total = in_lines(tf.add, large, small)
        self._terms[total.ref()] = large, small
        return total


def _repeated_by(plan: LayoutPlan, node: Node, inputs: Sequence[Any]) -> _Repeated | None:
    if node.type not in ("Tile", "BroadcastTo") or not node.outputs[0].dtype.is_floating:
        return None
    small, how = inputs
    if node.type == "BroadcastTo":
        return _Repeated(small, lambda: how)
    dims, times = plan.facts[node.inputs[0]].dims, plan.facts[node.inputs[1]].elements
    if not (dims and times and all(1 in pair for pair in zip(dims, times, strict=True))):
        return None
    return _Repeated(small, lambda: tf.shape(small, how.dtype) * how)
