"""Turns a plan into steps: which nodes run in which layout, with as few exchanges as can be."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from qnd.keras_model.step import propagation, rules, shapes
from qnd.keras_model.step.graph import Node, Value
from qnd.keras_model.step.layouts import Layout, NotSplittableError, Split
from qnd.keras_model.step.propagation import MEASURES, LayoutPlan, Placement

# Added to the wave of all that follows from a late input.
LATE = 1 << 30


@dataclass(frozen=True)
class Run:
    node: Node
    # None for whole inputs and outputs.
    placement: Placement | None
    # Of a loop's condition and body, if it is split.
    bodies: Sequence["Schedule"] = ()

    @property
    def exchanges(self) -> bool:
        return any(each.exchanged() or each.exchanges_in_loops() for each in self.bodies)


@dataclass(frozen=True)
class Wave:
    """One exchange, which makes some values whole, and all that can run before the next."""

    number: int
    exchanged: Sequence[Value]
    runs: Sequence[Run]
    # Of the values that its runs make, those that are wanted afterwards.
    results: Collection[Value]


@dataclass(frozen=True)
class Schedule:
    plan: LayoutPlan
    waves: Sequence[Wave]

    def all_runs(self) -> list[Run]:
        return [run for each in self.waves for run in each.runs]

    def exchanged(self) -> list[Value]:
        return [value for each in self.waves for value in each.exchanged]

    def exchanges_in_loops(self) -> bool:
        return any(run.exchanges for run in self.all_runs())


def schedule(
    plan: LayoutPlan,
    targets: Iterable[tuple[Value, Layout]],
    *,
    with_effects: bool,
    given: Collection[Value] = (),
    late: Collection[Value] = (),
) -> Schedule:
    """`given` are whole already. `late` are inputs that come only after all else is done."""
    demand = _Demand(plan, with_effects, given)
    for value, layout in targets:
        demand.ask(value, layout)
    wanted = set(demand.layouts)
    runs = {node: demand.runs_of(node) for node in reversed(plan.graph.nodes)}
    exchanged = {
        value
        for value, layouts in demand.layouts.items()
        if None in layouts and plan.facts[value].layout and value not in demand.made_whole
    }
    if any(plan.facts[each].is_list for each in exchanged):
        raise NotSplittableError("needs a whole TensorList of which each task has a share")
    return Schedule(plan, _in_waves(plan, runs, exchanged, demand, late, wanted))


def _in_waves(
    plan: LayoutPlan,
    runs: Mapping[Node, Sequence[Run]],
    exchanged: Collection[Value],
    demand: "_Demand",
    late: Collection[Value],
    wanted: Collection[Value],
) -> list[Wave]:
    """Each node runs, and each value is exchanged, in the first wave in which it can."""
    waves: dict[Node, int] = {}

    def made_in(value: Value) -> int:
        return waves[value.node] if value.node else LATE * (value in late)

    by_wave: dict[int, list[Run]] = defaultdict(list)
    for node in plan.graph.nodes:
        waits = [waves[each] for each in node.after]
        for run in runs[node]:
            layouts = run.placement.inputs if run.placement else [None] * len(node.inputs)
            for value, layout in zip(node.inputs, layouts, strict=True):
                is_sent = value in exchanged and demand.source(value, layout) is None
                waits.append(made_in(value) + is_sent)
        waves[node] = max(waits, default=0)
        by_wave[waves[node]] += runs[node]
    sent: dict[int, list[Value]] = defaultdict(list)
    for value in sorted(exchanged, key=lambda x: (x.node.depth if x.node else 0, x.digest)):
        sent[made_in(value) + 1].append(value)
    results: dict[int, set[Value]] = defaultdict(set)
    passed = (x for node in waves if runs[node] for x in node.inputs if made_in(x) < waves[node])
    for value in (*wanted, *exchanged, *passed):
        results[made_in(value)].add(value)
    return [Wave(n, sent[n], by_wave[n], results[n]) for n in sorted({*sent, *by_wave})]


class _Demand:
    """The layouts in which each value is needed, found from the last node to the first."""

    def __init__(self, plan: LayoutPlan, with_effects: bool, given: Collection[Value]) -> None:
        self._plan, self._with_effects, self._given = plan, with_effects, given
        self.layouts: dict[Value, dict[Layout, None]] = defaultdict(dict)
        self.made_whole: set[Value] = set()

    def source(self, value: Value, layout: Layout) -> Layout:
        """The layout that it is made in, to be had in this one. Any can be cut from the whole."""
        if layout == self._plan.facts[value].layout or self._as_share(value, layout):
            return layout
        if layout and self._plan.facts[value].is_list:
            raise NotSplittableError("needs a share of a TensorList that is whole")
        return None

    def ask(self, value: Value, layout: Layout) -> None:
        if value not in self._given:
            self.layouts[value][self.source(value, layout)] = None

    def runs_of(self, node: Node) -> list[Run]:
        asked = [(value, layout) for value in node.outputs for layout in self.layouts[value]]
        acts = node.has_effect and self._with_effects
        if not (asked or acts):
            return []
        is_only_whole = all(layout is None for _, layout in asked)
        placement = self._plan.placements.get(node)
        if placement and is_only_whole and self._may_gather_before(node, placement):
            self.made_whole.update(node.outputs)
            placements: list[Placement | None] = [None]
        elif placement or node.type in MEASURES:
            placements = [placement or self._measuring(node)]
        else:
            shares = {layout: self._as_share(value, layout) for value, layout in asked if layout}
            placements = [*sorted(shares.values(), key=lambda each: str(each and each.outputs))]
            placements += [None] if acts or any(layout is None for _, layout in asked) else []
        for each in placements:
            for at, value in enumerate(node.inputs):
                self.ask(value, each.inputs[at] if each else None)
        return [Run(node, each, self._bodies(each)) for each in placements]

    def _bodies(self, placement: Placement | None) -> list[Schedule]:
        if not (placement and placement.bodies):
            return []
        pairs = zip(placement.bodies, ([None], placement.outputs), strict=True)
        return [
            schedule(plan, zip(plan.graph.outputs, x, strict=True), with_effects=self._with_effects)
            for plan, x in pairs
        ]

    def _as_share(self, value: Value, layout: Layout) -> Placement | None:
        """For a value that is whole: how to compute just this share of it."""
        plan, facts, node = self._plan, self._plan.facts[value], value.node
        if not (node and isinstance(layout, Split)) or facts.layout or value in self._given:
            return None
        if facts.is_empty_list:
            new = rules.new_list(layout.axis)
            every = Placement([layout] * len(node.inputs), [layout])
            return (
                propagation.place(node, new, layout.blocks)
                if node.type in shapes.NEW_LISTS
                else every
            )
        if node.has_effect or not (facts.hint and plan.fits(facts, layout)):
            return None
        for sharding in plan.shardings.get(node, ()):
            blocks = layout.blocks / sharding.blocks
            # Noise can be drawn for one run of rows only.
            is_possible = blocks.denominator == 1 and (blocks == 1 or not sharding.compute)
            if is_possible and sharding.outputs[value.index] == layout.axis:
                return propagation.place(node, sharding, int(blocks))
        return None

    def _measuring(self, node: Node) -> Placement:
        facts = [self._plan.facts[each] for each in node.inputs]
        pairs = zip(node.inputs, facts, strict=True)
        layouts = [f.layout or (f.hint if self._as_share(x, f.hint) else None) for x, f in pairs]
        return Placement(layouts, [None] * len(node.outputs))

    def _may_gather_before(self, node: Node, placement: Placement) -> bool:
        """Then one exchange serves all that is made of a value, such as a table's gradient."""
        facts = self._plan.facts
        shares = {each for each in node.inputs if facts[each].layout}
        if len(shares) != 1 or not isinstance(placement.outputs[0], Split):
            return False
        (share,) = shares
        is_as_large = facts[share].dims == facts[node.outputs[0]].dims and not facts[share].is_list
        return node.type in rules.ELEMENTWISE and is_as_large
