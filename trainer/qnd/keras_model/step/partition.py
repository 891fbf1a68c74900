"""One traced function, planned and built for a share of its rows."""

import enum
import functools
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from qnd.keras_model.step import propagation, random_ops, schedule, shapes, sizes
from qnd.keras_model.step.emitter import Emitter, Tensors, either
from qnd.keras_model.step.graph import Graph, Node, Value
from qnd.keras_model.step.layouts import Facts, NotSplittableError, Split
from qnd.keras_model.step.propagation import LayoutPlan, Premises
from qnd.keras_model.step.schedule import Schedule
from qnd.keras_model.step.shards import LocalShares
from qnd.keras_model.step.undo import Undo

ROWS = Split(0)
_GRADIENTS = re.compile(r"(^|/)(gradient_tape|gradients(_\d+)?)/")


class Reach(enum.IntFlag):
    """What a partition tries, beyond the operations that it is sure of."""

    LOOPS = 1
    # Taking a first dimension that only a run knows, as after a ragged tensor, to be the rows.
    GUESSES = 2
    # Compiling all between two exchanges, for a step that was traced for XLA.
    XLA = 4


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Which of a graph's inputs have a row for each example. The caller makes sure of that."""

    inputs: Sequence[Value]
    # Whether each replica is given only its share of them.
    is_split: bool = False
    # Other inputs that come from the examples, such as the parts of a ragged tensor.
    others: Collection[Value] = ()
    late: Collection[Value] = ()


class Partition:
    def __init__(self, graph: Graph, batch: Batch, reach: Reach) -> None:
        """Raises a NotSplittableError if that would split nothing."""
        for node in graph.all_nodes():
            # Its stream would start again in each graph that is built from this one.
            if node.has_effect and "seed2" in node.attrs and node.type != random_ops.RESERVE:
                raise NotSplittableError(f"draws from {node.type} in {scope_of(node)}")
        self.graph, self.batch, self.reach = graph, batch, reach
        self.guessed: list[Value] = []
        self.plan = plan_for(graph, batch, reach)
        while Reach.GUESSES in reach and (new := self.plan.wanted - {*self.guessed}):
            self.guessed += sorted(new, key=lambda each: each.digest)
            self.plan = plan_for(graph, batch, reach, self.guessed)
        if not any(propagation.is_worth_splitting(each) for each in self.plan.placements):
            raise NotSplittableError("has no costly operation that takes the batch by rows")
        self.steps = self.schedule(graph.outputs, with_effects=True)
        self.compiles = Reach.XLA in reach
        if self.compiles and not _suits_xla(self.steps):
            raise NotSplittableError("exchanges in the midst of a loop, or around a TensorList")

    def schedule(self, targets: Sequence[Value], *, with_effects: bool) -> Schedule:
        wanted = [(each, None) for each in targets]
        return schedule.schedule(
            self.plan, wanted, with_effects=with_effects, given=self.guessed, late=self.batch.late
        )

    def tensors(self, inputs: Mapping[Value, Any]) -> Tensors:
        """An input that is split is a list, with a tensor for each of this process's shares."""
        return {(value, self.plan.facts[value].layout): x for value, x in inputs.items()}

    def guess(self, inputs: Mapping[Value, Any], rows: Any) -> tuple[dict[Value, Any], Any]:
        """The inputs with the values that are taken to have rows, and whether they all have."""
        early = Emitter(LocalShares([]), None, with_effects=False)
        found = early.whole(self.graph, inputs, self.guessed) if self.guessed else []
        is_right = tf.reduce_all([tf.equal(tf.shape(each)[0], rows) for each in found])
        return {**inputs, **dict(zip(self.guessed, found, strict=True))}, is_right

    def emit(
        self, inputs: Sequence[Any], shards: LocalShares, counters: Any, undo: Undo | None = None
    ) -> list[Any]:
        """In the graph that is being traced. The outputs are whole."""
        emitter, given = (
            Emitter(shards, counters),
            dict(zip(self.graph.inputs, inputs, strict=True)),
        )

        def split() -> list[Any]:
            tensors = self.tensors(given)
            emitter.emit(self.plan, self.steps.waves, tensors, compiles=self.compiles, undo=undo)
            return [tensors[each, None] for each in self.graph.outputs]

        if not self.guessed:
            return split()
        given, is_right = self.guess(given, shards.shares[0].rows)
        whole = functools.partial(emitter.whole, self.graph, given)
        return either(is_right, split, whole)

    def unsplit_scopes(self) -> dict[str, str]:
        """Where the forward pass computes on all rows, each with the operation that needs them."""
        backward: set[Node] = set()
        for node in self.graph.nodes:
            if _GRADIENTS.search(node.name) or any(x.node in backward for x in node.inputs):
                backward.update(node.nested())
        nodes = (each for each in self.plan.unsplit[::-1] if each not in backward)
        return dict(reversed({scope_of(each): each.op.type for each in nodes}.items()))


def plan_for(
    graph: Graph, batch: Batch, reach: Reach, guessed: Collection[Value] = ()
) -> LayoutPlan:
    rows = batch.inputs[0].shape[0] or sizes.ROWS

    def facts(value: Value) -> Facts:
        dims, has_rows = shapes.dims_of(value), value in batch.inputs
        return Facts(
            dims=(rows, *dims[1:]) if dims and has_rows else dims,
            elements=shapes.own_elements(value),
            layout=ROWS if has_rows and batch.is_split else None,
            hint=ROWS if has_rows and not batch.is_split else None,
            is_from_rows=has_rows or value in batch.others or value in batch.late,
            is_early=not (has_rows and batch.is_split) and value not in batch.late,
        )

    premises = Premises(rows=rows, assumed={*guessed}, splits_loops=Reach.LOOPS in reach)
    return propagation.propagate(graph, list(map(facts, graph.inputs)), premises)


def _suits_xla(steps: Schedule) -> bool:
    """XLA cannot compile an exchange, and no TensorList can leave what it has compiled."""
    results = (value for each in steps.waves for value in each.results)
    return not (steps.exchanges_in_loops() or any(each.dtype == tf.variant for each in results))


def scope_of(node: Node) -> str:
    """The layer, loss or metric that has made it, as far as its name tells."""
    # TensorFlow's own functions name their scopes in CamelCase.
    scopes = itertools.takewhile(lambda each: not each[:1].isupper(), node.name.split("/")[:-1])
    return "/".join(scopes) or "a part of the step"
