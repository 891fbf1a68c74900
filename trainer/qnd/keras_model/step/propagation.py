"""Decides, from a graph's inputs on, which operations run on shares, and so each tensor's layout.

A tensor stays whole for as long as that is cheap, with a hint of how it would split. It is split by
the first costly operation, and stays so until one has no rule for that.
"""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from qnd.keras_model.step import random_ops, rules, shapes, sizes
from qnd.keras_model.step.graph import Graph, Node, Value
from qnd.keras_model.step.layouts import (
    PARTIAL,
    Facts,
    Layout,
    NotSplittableError,
    Sharding,
    Site,
    Split,
)
from qnd.keras_model.step.sizes import Dims, Product, Size

# They need no elements, and so take any layout.
MEASURES = ("Shape", "ShapeN", "Size", "Rank", "TensorListLength", "TensorListElementShape")
_COSTLY = ("MatMul", "BatchMatMul", "Einsum", "Conv", "DepthwiseConv")
_LOOKUPS = ("GatherV2", "ResourceGather")
_ADDITIONS = ("AddV2", "AddN", "Sub")
# The input in which they are linear. The second kind may grow, and so is worth it only in a loop.
_LINEAR = dict.fromkeys(("Reshape", "Squeeze", "Sum", "Transpose"), 0)
_LINEAR_IN_LOOPS = _LINEAR | {"Pad": 0, "Cast": 0, "StridedSliceGrad": 4}
_MAX_PASSES = 20


@dataclass(frozen=True)
class Placement:
    """The layouts in which a node takes its inputs and gives its outputs."""

    inputs: Sequence[Layout]
    outputs: Sequence[Layout]
    sharding: Sharding | None = None
    # Of a loop's condition and body.
    bodies: Sequence["LayoutPlan"] = ()


@dataclass(frozen=True, kw_only=True)
class Premises:
    rows: Size
    # Values whose first dimension is taken to be the rows, which a run must check.
    assumed: Collection[Value] = ()
    splits_loops: bool = True


@dataclass(eq=False)
class LayoutPlan:
    graph: Graph
    premises: Premises
    facts: dict[Value, Facts] = field(default_factory=dict)
    # Any other node is whole.
    placements: dict[Node, Placement] = field(default_factory=dict)
    shardings: dict[Node, list[Sharding]] = field(default_factory=dict)
    # Those that got rows and have no way to run on a share of them.
    unsplit: list[Node] = field(default_factory=list)
    # Values that would let a costly operation be split, if they could be assumed.
    wanted: set[Value] = field(default_factory=set)

    def fits(self, facts: Facts, split: Split) -> bool:
        """Whether the axis is sure to hold whole rows."""
        if facts.dims is None or split.axis >= len(facts.dims):
            return False
        return sizes.is_multiple(facts.dims[split.axis], self.premises.rows * split.blocks)


def is_costly(node: Node) -> bool:
    return any(each.type.startswith(_COSTLY) for each in node.nested())


def place(node: Node, sharding: Sharding, blocks: int) -> Placement | None:
    """`blocks` are those of the inputs."""
    if (made := sharding.blocks * blocks).denominator != 1:
        return None
    axes = map(sharding.inputs.get, range(len(node.inputs)))
    return Placement(
        [None if axis is None else Split(axis, blocks) for axis in axes],
        [Split(x, int(made)) if isinstance(x, int) else x for x in sharding.outputs],
        sharding,
    )


def propagate(
    graph: Graph, inputs: Sequence[Facts], premises: Premises, *, in_loop: bool = False
) -> LayoutPlan:
    plan = LayoutPlan(graph, premises, dict(zip(graph.inputs, inputs, strict=True)))
    propagation = _Propagation(plan, in_loop)
    for node in graph.nodes:
        propagation.visit(node)
    return plan


def can_exchange(value: Any) -> bool:
    """Whether it can travel as a sum."""
    kind = value.dtype
    return bool(kind.is_floating or kind.is_bool or (kind.is_integer and kind != tf.uint64))


class _Propagation:
    def __init__(self, plan: LayoutPlan, in_loop: bool) -> None:
        self._plan, self._in_loop, self._rows = plan, in_loop, plan.premises.rows
        self._early: dict[int, Value] = {}

    def visit(self, node: Node) -> None:
        plan = self._plan
        inputs = [plan.facts[each] for each in node.inputs]
        outputs = self._loop(node, inputs) if node.is_loop else None
        for value, facts in zip(node.outputs, outputs or self._op(node, inputs), strict=True):
            plan.facts[value] = facts
            if facts.is_early:
                self._early[value.number] = value

    def _op(self, node: Node, inputs: Sequence[Facts]) -> list[Facts]:
        plan, outputs = self._plan, self._described(node, inputs)
        if node.type in MEASURES:
            return outputs
        if placement := self._linear(node, inputs, outputs):
            plan.placements[node] = placement
            return [replace(outputs[0], layout=PARTIAL)]
        has_shares = any(isinstance(each.layout, Split) for each in inputs)
        is_worth_it = self._is_costly(node, inputs)
        best = max(self._choices(node, inputs, outputs), key=lambda x: x[0], default=None)
        if best and (has_shares or is_worth_it):
            plan.placements[node] = best[1]
            pairs = zip(outputs, best[1].outputs, strict=True)
            return [replace(facts, layout=layout, is_early=False) for facts, layout in pairs]
        if best:
            pairs = zip(outputs, best[1].outputs, strict=True)
            return [replace(f, hint=x if isinstance(x, Split) else None) for f, x in pairs]
        if has_shares or (
            any(f.split and f.is_from_rows for f in inputs) and not rules.has_rule(node.type)
        ):
            plan.unsplit += [node] if node.outputs else []
        elif is_worth_it:
            self._want_rows(inputs)
        return [self._hinted(node, each) for each in outputs]

    def _described(self, node: Node, inputs: Sequence[Facts]) -> list[Facts]:
        """The outputs, as if they were whole."""
        plan, stated = self._plan, shapes.stated_dims(node, inputs)
        dims = [self._dims(*pair) for pair in zip(node.outputs, stated, strict=True)]
        site = Site(node, inputs, dims)
        is_known = all(x is not None and Product not in map(type, x) for x in dims)
        may_split = any(each.split for each in inputs) or not any(x.is_from_rows for x in inputs)
        shardings = plan.shardings[node] = (
            rules.shardings_of(site) if may_split or not is_known else []
        )
        for at, value in enumerate(node.outputs):
            if shardings and not is_known and dims[at] is not None:
                shared = shapes.shared_dims(site, shardings, at, self._rows)
                told = stated[at] if len(stated[at] or ()) == len(shared) else None
                pairs = zip(told or shared, shared, strict=True)
                found = [a if a is not None and sizes.is_dimension(a) else b for a, b in pairs]
                dims[at] = self._dims(value, found)
        if shardings and not is_known:
            plan.shardings[node] = rules.shardings_of(Site(node, inputs, dims))
        is_early = not (node.has_effect or node.after or self._in_loop) and all(
            each.is_early for each in inputs
        )
        is_from_rows = node.type not in MEASURES and any(
            each.is_from_rows and each.layout is not PARTIAL for each in inputs
        )
        is_noise = node.type in random_ops.BY_SHAPE
        return [
            Facts(
                dims=dims[at],
                elements=shapes.elements_of(node, inputs, at),
                is_from_rows=is_from_rows or (is_noise and (dims[at] or ())[:1] == (self._rows,)),
                is_early=is_early,
                is_list=value.dtype == tf.variant and _makes_list(node, inputs),
                is_empty_list=_makes_empty_list(node, inputs, value),
            )
            for at, value in enumerate(node.outputs)
        ]

    def _dims(self, value: Value, found: Sequence[Size | None] | None) -> Dims | None:
        dims = shapes.dims_of(value, found)
        return (self._rows, *dims[1:]) if dims and value in self._plan.premises.assumed else dims

    def _is_costly(self, node: Node, inputs: Sequence[Facts]) -> bool:
        if node.type in _LOOKUPS:
            is_table = node.outputs[0].dtype.is_floating and not inputs[0].is_from_rows
            return bool(is_table and inputs[1].is_from_rows)
        return node.type.startswith(_COSTLY) and any(each.is_from_rows for each in inputs)

    def _choices(
        self, node: Node, inputs: Sequence[Facts], outputs: Sequence[Facts]
    ) -> Iterator[tuple[tuple[int, ...], Placement]]:
        """Those that take some input as it is, each after its merit."""
        plan, has_shares = self._plan, any(isinstance(each.layout, Split) for each in inputs)
        for at, facts in enumerate(inputs):
            split = facts.layout if has_shares else facts.hint
            for sharding in plan.shardings[node] if isinstance(split, Split) else ():
                assert isinstance(split, Split)
                placement = place(node, sharding, split.blocks)
                if not placement or placement.inputs[at] != split:
                    continue
                if self._is_possible(node, placement, inputs, outputs):
                    taken = [
                        f
                        for f, x in zip(inputs, placement.inputs, strict=True)
                        if x and f.split == x
                    ]
                    shares = sum(each.layout is not None for each in taken)
                    rows = sum(each.is_from_rows for each in taken)
                    yield (shares, rows, PARTIAL not in placement.outputs, len(taken)), placement

    def _is_possible(
        self, node: Node, placement: Placement, inputs: Sequence[Facts], outputs: Sequence[Facts]
    ) -> bool:
        plan = self._plan
        for value, facts, layout in zip(node.outputs, outputs, placement.outputs, strict=True):
            if not (plan.premises.splits_loops if facts.is_list else can_exchange(value)):
                return False
            if isinstance(layout, Split) and not plan.fits(facts, layout):
                return False
        pairs = zip(inputs, placement.inputs, strict=True)
        return all(f.is_empty_list or f.split == x for f, x in pairs if f.is_list)

    def _hinted(self, node: Node, facts: Facts) -> Facts:
        """After an operation with no rule, or one that makes a tensor from a shape."""
        is_new = any(not each.inputs for each in self._plan.shardings[node])
        if facts.is_list or not (facts.is_from_rows or is_new):
            return facts
        axes = [0, *(axis for axis, size in enumerate(facts.dims or ()) if size == self._rows)]
        fitting = (Split(axis) for axis in axes if self._plan.fits(facts, Split(axis)))
        return replace(facts, hint=next(fitting, None))

    def _want_rows(self, inputs: Sequence[Facts]) -> None:
        for facts in inputs:
            first, *others = (facts.is_from_rows and facts.dims) or [0]
            for symbol in first.symbols if others and isinstance(first, Product) else ():
                is_a_first_axis = first == sizes.unknown(symbol) and symbol.place == 0
                if is_a_first_axis and symbol.value in self._early:
                    self._plan.wanted.add(self._early[symbol.value])

    def _linear(
        self, node: Node, inputs: Sequence[Facts], outputs: Sequence[Facts]
    ) -> Placement | None:
        """Partial sums are added up as late as they can be, which is often once for many."""
        linear = _LINEAR_IN_LOOPS if self._in_loop else _LINEAR
        if node.type in linear:
            terms = [linear[node.type]]
        elif node.type in _ADDITIONS or (self._in_loop and node.type == "ConcatV2"):
            terms = list(range(len(inputs) - (node.type == "ConcatV2")))
        else:
            return None
        layouts = {inputs[at].layout for at in terms}
        if layouts != {PARTIAL} and not (self._in_loop and layouts == {PARTIAL, None}):
            return None
        if node.type == "Cast" and not {*node.inputs, *node.outputs} <= _wide_floats(node):
            return None  # Half precision overflows in the sum, and so that comes first.
        return Placement([PARTIAL if n in terms else None for n in range(len(inputs))], [PARTIAL])

    def _loop(self, node: Node, inputs: Sequence[Facts]) -> list[Facts] | None:
        """Passes over the body until each variable comes out as it went in."""
        premises, (condition, body) = self._plan.premises, node.bodies
        is_worth_it = is_costly(node) and any(f.split and f.is_from_rows for f in inputs)
        if not (premises.splits_loops and (is_worth_it or any(f.layout for f in inputs))):
            return None
        first = state = list(map(_entering, node.inputs, inputs))
        for _ in range(_MAX_PASSES):
            plan = propagate(body, state, premises, in_loop=True)
            after = list(
                itertools.starmap(
                    _joined, zip([plan] * len(state), body.inputs, body.outputs, strict=True)
                )
            )
            if after == state:
                layouts = [each.layout for each in state]
                plans = [propagate(condition, state, premises, in_loop=True), plan]
                self._plan.placements[node] = Placement(layouts, layouts, bodies=plans)
                self._plan.unsplit += plan.unsplit
                return state
            # What a list takes depends on all else, so the lists start again until that is settled.
            is_settled = all(a == b for a, b in zip(after, state, strict=True) if not a.is_list)
            state = [
                a if is_settled or not a.is_list else f for a, f in zip(after, first, strict=True)
            ]
        raise NotSplittableError("has a loop whose layouts do not settle")


def _entering(value: Value, facts: Facts) -> Facts:
    """Zeros stay whole until the body says otherwise: they may begin a sum, such as a gradient."""
    is_split = facts.is_list or (facts.is_from_rows and can_exchange(value))
    layout = facts.split if is_split or isinstance(facts.layout, Split) else None
    return replace(facts, layout=layout, hint=None, is_early=False)


def _joined(plan: LayoutPlan, variable: Value, result: Value) -> Facts:
    """What holds for a loop's variable both before a pass and after it."""
    before, after = plan.facts[variable], plan.facts[result]
    if before.is_empty_list:
        return replace(after, layout=after.split, hint=None)
    if variable is result or after.is_empty_list:
        return before
    elements: Any = before.elements
    joined = replace(
        before,
        dims=shapes.dims_of(variable, shapes.in_common(before.dims, after.dims)),
        elements=elements if elements == after.elements else shapes.own_elements(variable),
        is_from_rows=before.is_from_rows or after.is_from_rows,
    )
    can_follow = before.layout is None and not before.is_list and can_exchange(variable)
    has_rows = after.is_from_rows and after.split and plan.fits(joined, after.split)
    if can_follow and (after.layout is PARTIAL or has_rows):
        return replace(joined, layout=after.layout or after.hint)
    if isinstance(before.layout, Split) and not plan.fits(joined, before.layout):
        raise NotSplittableError("has a loop that changes the number of rows")
    return joined


def _wide_floats(node: Node) -> set[Value]:
    values = (*node.inputs, *node.outputs)
    return {each for each in values if each.dtype.is_floating and each.dtype != tf.float16}


def _makes_list(node: Node, inputs: Sequence[Facts]) -> bool:
    return "TensorList" in node.type or (node.type in ("ZerosLike", "AddN") and inputs[0].is_list)


def _makes_empty_list(node: Node, inputs: Sequence[Facts], value: Value) -> bool:
    if node.type in ("ZerosLike", "AddN"):
        return all(each.is_empty_list for each in inputs)
    return value.dtype == tf.variant and node.type in shapes.NEW_LISTS


def is_worth_splitting(node: Node) -> bool:
    return is_costly(node) or node.type in _LOOKUPS
