"""Rough figures for a whole step, from the sizes in its plan."""

import math

from qnd.keras_model.step import propagation, sizes
from qnd.keras_model.step.graph import Value
from qnd.keras_model.step.propagation import LayoutPlan

# For a size that only a run knows, and for the passes of a loop.
_GUESS = 32


def bytes_held(plan: LayoutPlan, rows: int) -> float:
    """Of all tensors that come from the batch, of which a backward pass keeps most."""
    made = (x for node in plan.graph.nodes for x in node.outputs if plan.facts[x].is_from_rows)
    own = sum(_elements(plan, x, rows) * (x.dtype.size or 1) for x in made)
    return own + _GUESS * sum(bytes_held(each, rows) for each in _bodies(plan))


def multiplications(plan: LayoutPlan, rows: int) -> float:
    """In the operations that are split. That of three matrices' sizes is a product's, squared."""
    costly = (node for node in plan.placements if propagation.is_costly(node) and not node.bodies)
    own = sum(
        math.sqrt(
            math.prod(
                _elements(plan, x, rows)
                for x in (*node.inputs, *node.outputs)
                if x.dtype.is_floating
            )
        )
        for node in costly
    )
    return own + _GUESS * sum(multiplications(each, rows) for each in _bodies(plan))


def _bodies(plan: LayoutPlan) -> list[LayoutPlan]:
    return [body for each in plan.placements.values() for body in each.bodies]


def _elements(plan: LayoutPlan, value: Value, rows: int) -> float:
    size = sizes.product(plan.facts[value].dims or ())
    if isinstance(size, int):
        return size
    return size.factor * math.prod(
        rows if x in sizes.ROWS.symbols else _GUESS for x in size.symbols
    )
