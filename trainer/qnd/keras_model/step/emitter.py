"""Builds a schedule's operations in the graph that is being traced."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_functions
from qnd.keras_model.step import moments, noise, peephole, propagation, random_ops, schedule
from qnd.keras_model.step.broadcasts import Broadcasts
from qnd.keras_model.step.graph import Graph, Node, Value
from qnd.keras_model.step.layouts import PARTIAL, Facts, Layout, NotSplittableError, Split
from qnd.keras_model.step.propagation import LayoutPlan, Placement, Premises
from qnd.keras_model.step.schedule import Run, Schedule, Wave
from qnd.keras_model.step.shards import LocalShares, Share
from qnd.keras_model.step.undo import Undo
from qnd.runtime import operations

# A whole tensor, or in any other layout a list with a tensor for each of this process's shares.
Tensors = dict[tuple[Value, Layout], Any]


def whole_plan(graph: Graph) -> LayoutPlan:
    """The one that splits nothing."""
    values = [*graph.inputs, *(each for node in graph.nodes for each in node.outputs)]
    return LayoutPlan(graph, Premises(rows=1), dict.fromkeys(values, Facts(dims=None)))


def either(is_true: Any, first: Callable[[], Any], second: Callable[[], Any]) -> list[Any]:
    """`tf.cond` for lists of any length: it would unpack one tensor, and refuse none."""
    _, *outputs = tf.cond(is_true, lambda: [0, *first()], lambda: [0, *second()])
    return list(outputs)


class Emitter:
    def __init__(
        self,
        shards: LocalShares,
        counters: Any,
        *,
        with_effects: bool = True,
        is_exact: bool = False,
    ) -> None:
        """`counters` is the variable of the graph's random streams.

        Unless it `is_exact`, it takes quicker ways that round differently.
        """
        self._shards, self._counters, self._with_effects = shards, counters, with_effects
        self._is_exact = is_exact
        self._broadcasts = Broadcasts()

    def whole(
        self, graph: Graph, given: Mapping[Value, Any], targets: Sequence[Value] | None = None
    ) -> list[Any]:
        """Compute these values, or else the outputs, with nothing split."""
        targets = graph.outputs if targets is None else targets
        steps = schedule.schedule(
            whole_plan(graph),
            [(each, None) for each in targets],
            with_effects=self._with_effects,
            given=given,
        )
        tensors: Tensors = {(value, None): tensor for value, tensor in given.items()}
        self.emit(steps.plan, steps.waves, tensors)
        return [tensors[each, None] for each in targets]

    def emit(
        self,
        plan: LayoutPlan,
        waves: Iterable[Wave],
        tensors: Tensors,
        *,
        compiles: bool = False,
        undo: Undo | None = None,
    ) -> None:
        """Adds to `tensors`. If it `compiles`, all between two exchanges is one call of XLA."""
        # What effects and sums wait for.
        gate = [undo.open({key[0]: x for key, x in tensors.items()})] if undo else []
        for each in waves:
            totals = self._exchange(plan, each.exchanged, tensors, gate)
            gate = totals if undo and each is undo.last_wave else gate
            if compiles and each.runs:
                with tf.control_dependencies(gate):
                    self._compile(plan, each, tensors)
            else:
                self._compute(plan, each.runs, tensors, gate)
        if undo:
            with tf.control_dependencies([*gate, self._shards.after_sums()]):
                undo.close()

    def _compute(
        self, plan: LayoutPlan, runs: Iterable[Run], tensors: Tensors, gate: Sequence[Any] = ()
    ) -> None:
        for run in runs:
            node, placement = run.node, run.placement
            layouts = placement.inputs if placement else [None] * len(node.inputs)
            pairs = zip(node.inputs, layouts, strict=True)
            inputs = [self._get(plan, tensors, *pair) for pair in pairs]
            with (
                tf.name_scope(node.name.rpartition("/")[0].strip("/_") or "step"),
                tf.control_dependencies(gate if node.has_effect or run.bodies else []),
            ):
                outputs = self._run(plan, run, inputs)
            layouts = placement.outputs if placement else [None] * len(node.outputs)
            for value, layout, made in zip(node.outputs, layouts, outputs, strict=True):
                tensors[value, layout] = _described(value, layout, made)

    def _compile(self, plan: LayoutPlan, wave: Wave, tensors: Tensors) -> None:
        keys: list[tuple[Value, Layout]] = []

        def compute() -> list[Any]:
            self._compute(plan, wave.runs, own := dict(tensors))
            keys[:] = [key for key in own if key[0] in wave.results and key not in tensors]
            return [own[key] for key in keys]

        results = tf.function(compute, jit_compile=True, autograph=False)()
        for key, made in zip(keys, results, strict=True):
            tensors[key] = _described(*key, made)

    def _get(self, plan: LayoutPlan, tensors: Tensors, value: Value, layout: Layout) -> Any:
        if (value, layout) not in tensors:
            whole, shares = tensors[value, None], self._shards.shares
            if isinstance(layout, Split):
                whole.set_shape([None] * len(plan.facts[value].dims or ()))
                is_sure = plan.fits(plan.facts[value], layout)
                made = [
                    x.take(whole, layout.axis, layout.blocks, may_broadcast=not is_sure)
                    for x in shares
                ]
            else:
                term = _widened(whole)
                made = [tf.where(tf.equal(x.first, 0), term, tf.zeros_like(term)) for x in shares]
            tensors[value, layout] = made
        return tensors[value, layout]

    def _exchange(
        self, plan: LayoutPlan, values: Sequence[Value], tensors: Tensors, gate: Sequence[Any]
    ) -> list[Any]:
        """Returns one of the totals, if there are any. None is there before all are."""

        def terms(value: Value) -> list[Any]:
            facts = plan.facts[value]
            own = tensors[value, facts.layout]
            shape = [x if isinstance(x, int) else None for x in facts.dims or ()]
            if isinstance(split := facts.layout, Split):
                own = [tf.cast(x, tf.int64) if not x.dtype.is_floating else x for x in own]
                for each in own:
                    each.set_shape([None] * len(shape))
                pairs = zip(self._shards.shares, own, strict=True)
                own = [share.pad(x, split.axis, split.blocks) for share, x in pairs]
            for each in own if facts.dims is not None else ():
                each.set_shape(shape)
            return list(own)

        # The last of a list is sent first.
        backwards = values[::-1]
        own = list(map(terms, backwards))
        with tf.control_dependencies(gate):
            totals = self._shards.totals(own) if values else []
        for value, total in zip(backwards, totals, strict=True):
            tensors[value, None] = _described(value, None, tf.cast(total, value.dtype))
        return totals[:1]

    def _run(self, plan: LayoutPlan, run: Run, inputs: list[Any]) -> Sequence[Any]:
        node, placement = run.node, run.placement
        if placement is None:
            return self._whole_node(node, inputs)
        if run.bodies:
            return self._split_loop(node, placement, run.bodies, inputs)
        if node.type in propagation.MEASURES:
            return _measure(node, placement, inputs, self._shards.shares)
        results = []
        for at, share in enumerate(self._shards.shares):
            own = [x if y is None else x[at] for x, y in zip(inputs, placement.inputs, strict=True)]
            with tf.device(share.device):
                results.append(self._on_share(plan, node, placement, own, share))
        return [list(each) for each in zip(*results, strict=True)]

    def _on_share(
        self, plan: LayoutPlan, node: Node, placement: Placement, inputs: list[Any], share: Share
    ) -> Any:
        sharding, is_sum = placement.sharding, PARTIAL in placement.outputs
        for at, axis in sharding.shapes.items() if sharding else ():
            inputs[at] = share.of_shape(inputs[at], axis)
        copy = functools.partial(_copy, node, widens=is_sum)
        if sharding and sharding.compute:
            return sharding.compute(inputs, share, copy)
        if is_sum or self._is_exact:
            return copy(inputs)
        quicker = peephole.optimised(plan, node, inputs)
        return quicker or self._broadcasts.compute(plan, node, inputs, copy)

    def _whole_node(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        if node.type == random_ops.RESERVE:
            return noise.reserve(node, inputs[0], self._counters, moves_on=self._with_effects)
        is_muted = node.has_effect and not self._with_effects
        if node.bodies and (is_muted or any(x.type == random_ops.RESERVE for x in node.nested())):
            return self._whole_control_flow(node, inputs)
        if is_muted and node.type == "RngReadAndSkip":
            return [tf.raw_ops.ReadVariableOp(resource=inputs[0], dtype=tf.int64)]
        if is_muted:
            raise NotSplittableError(
                f"computes with {node.type} in {node.name}, which cannot be tried without effect"
            )
        return _copy(node, inputs)

    def _whole_control_flow(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        def call(graph: Graph, given: Sequence[Any]) -> list[Any]:
            return self.whole(graph, dict(zip(graph.inputs, given, strict=True)))

        first, second = (functools.partial(call, each) for each in node.bodies)
        if node.is_loop:
            return _loop(node, [None] * len(inputs), first, second, inputs)
        is_true, given = tf.reshape(tf.cast(inputs[0], tf.bool), []), inputs[1:]
        return either(is_true, lambda: first(given), lambda: second(given))

    def _split_loop(
        self, node: Node, placement: Placement, bodies: Sequence[Schedule], inputs: list[Any]
    ) -> Sequence[Any]:
        def call(steps: Schedule, layouts: Sequence[Layout], given: Sequence[Any]) -> list[Any]:
            plan = steps.plan
            keys = zip(plan.graph.inputs, placement.inputs, strict=True)
            tensors: Tensors = dict(zip(keys, given, strict=True))
            self.emit(plan, steps.waves, tensors)
            pairs = zip(plan.graph.outputs, layouts, strict=True)
            return [self._get(plan, tensors, *pair) for pair in pairs]

        condition = functools.partial(call, bodies[0], [None])
        body = functools.partial(call, bodies[1], placement.outputs)
        return _loop(node, placement.inputs, condition, body, inputs)


def _loop(
    node: Node,
    layouts: Sequence[Layout],
    condition: Callable[[Sequence[Any]], list[Any]],
    body: Callable[[Sequence[Any]], list[Any]],
    inputs: list[Any],
) -> list[Any]:
    graph = node.bodies[1]
    changing = [at for at, value in enumerate(graph.inputs) if graph.outputs[at] is not value]

    def with_(variables: Sequence[Any]) -> list[Any]:
        now = dict(zip(changing, variables, strict=True))
        return [now.get(at, each) for at, each in enumerate(inputs)]

    def described(results: Sequence[Any]) -> list[Any]:
        return [_described(node.outputs[at], layouts[at], results[at]) for at in changing]

    def invariant(at: int) -> Any:
        shape = _shape(node.outputs[at], layouts[at])
        return [shape] * len(inputs[at]) if layouts[at] else shape

    return with_(
        tf.while_loop(
            lambda *variables: tf.reshape(tf.cast(condition(with_(variables))[0], tf.bool), []),
            lambda *variables: described(body(with_(variables))),
            described(inputs),
            shape_invariants=list(map(invariant, changing)),
            parallel_iterations=node.attr("parallel_iterations"),
        )
    )


def _measure(
    node: Node, placement: Placement, inputs: Sequence[Any], shares: Sequence[Share]
) -> Sequence[Any]:
    """The whole's shape, from a share's."""
    own = [x if y is None else x[0] for x, y in zip(inputs, placement.inputs, strict=True)]
    is_split = any(isinstance(each, Split) for each in placement.inputs)
    if not is_split or node.type in ("Rank", "TensorListLength"):
        return _copy(node, own, widens=PARTIAL in placement.inputs)
    if node.type == "TensorListElementShape":
        is_known = node.outputs[0].shape.is_fully_defined()
        return [tf.constant(-1, node.outputs[0].dtype, node.outputs[0].shape if is_known else [])]
    found = [
        shares[0].whole_shape(x, y.axis) if isinstance(y, Split) else tf.shape(x)
        for x, y in zip(own, placement.inputs, strict=True)
    ]
    found = [tf.cast(each, node.outputs[0].dtype) for each in found]
    return [tf.reduce_prod(found[0])] if node.type == "Size" else found


def _widened(tensor: Any) -> Any:
    """In half precision a term could overflow where the sum does not."""
    return tf.cast(tensor, tf.float32) if tensor.dtype == tf.float16 else tensor


def _copy(node: Node, inputs: Sequence[Any], *, widens: bool = False) -> Sequence[Any]:
    if node.type == random_ops.DRAW:
        return noise.draw(node, inputs)
    if own := {moments.RAW: moments.raw, moments.CENTRAL: moments.central}.get(node.type):
        return own(inputs)
    attrs, dtypes = dict(node.attrs), [each.dtype for each in node.outputs]
    if widens:
        inputs = list(map(_widened, inputs))
        wide = tf.compat.v1.AttrValue(type=tf.float32.as_datatype_enum)
        attrs |= {k: wide for k, v in attrs.items() if v.type == tf.float16.as_datatype_enum}
        dtypes = [tf.float32 if each == tf.float16 else each for each in dtypes]

    def make(*given: Any) -> Sequence[Any]:
        for function in node.calls:
            tf_functions.add_to_graph(function)
        with tf.device(node.op.device):
            return list(operations.create(node.type, given, dtypes, attrs).outputs)

    # XLA draws other numbers than the kernels do, and has convolutions that they lack.
    is_noise = node.type.startswith("Stateless") and not node.bodies
    is_own = is_noise or node.type.startswith("Xla")
    if (node.in_compiled_step and is_own) or (
        node.in_compiled_call and (is_own or "Conv" in node.type)
    ):
        return list(tf.function(make, jit_compile=True, autograph=False)(*inputs))
    return make(*inputs)


def _shape(value: Value, layout: Layout) -> Any:
    if not isinstance(layout, Split) or value.dtype == tf.variant or value.shape.rank is None:
        return value.shape
    return tf.TensorShape([None if n == layout.axis else x for n, x in enumerate(value.shape)])


def _described(value: Value, layout: Layout, made: Any) -> Any:
    """With what the traced graph knew of its shape."""
    is_handle = value.dtype in (tf.resource, tf.variant) and value.node and not value.node.bodies
    if layout is None and is_handle:
        tf_functions.copy_handle_data(value.tensor, made)
    for each in made if layout else [made]:
        each.set_shape(_shape(value, layout))
    return made
