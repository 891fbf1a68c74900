"""A traced function as plain nodes, with its calls inlined and its effects in a stated order."""

import functools
import hashlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from qnd.adapter import tf_functions
from qnd.keras_model.step import moments, random_ops
from qnd.runtime import operations

LOOPS, BRANCHES = ("While", "StatelessWhile"), ("If", "StatelessIf")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# The graph holds its gradients already, so these do nothing.
_ALIASES = ("Identity", "IdentityN", "StopGradient", "PreventGradient", "Snapshot")
# Stateful, but they change nothing.
_READS = frozenset({
    "ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp",
    "LookupTableFindV2", "LookupTableSizeV2", "LookupTableExportV2",
})  # fmt: skip
# Attributes that may differ between processes which compute the same.
_INCIDENTAL = frozenset({
    "token", "shared_name", "debug_name", "output_stream", "template", "message",
    "body", "cond", "then_branch", "else_branch", "branches", "f",
})  # fmt: skip

_numbers = itertools.count()


@dataclass(eq=False, repr=False)
class Value:
    dtype: Any
    shape: Any
    # None for a graph's input.
    node: "Node | None" = None
    index: int = 0
    # In the traced graph.
    tensor: Any = None
    # The same in each process that has traced the same.
    digest: bytes = b""
    number: int = field(default_factory=_numbers.__next__)


@dataclass(eq=False, repr=False, kw_only=True)
class Node:
    type: str
    name: str
    op: Any
    attrs: dict[str, Any]
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    # A loop's condition and body, or a conditional's two branches.
    bodies: list["Graph"] = field(default_factory=list)
    # The functions that it calls if it is copied as it is.
    calls: list[Any] = field(default_factory=list)
    # Effects that it must follow, and reads that its own effect must.
    after: list["Node"] = field(default_factory=list)
    has_effect: bool = False
    # Whether it ran under XLA as a part of the step, and as a part of a function within it.
    in_compiled_step: bool = False
    in_compiled_call: bool = False
    # Its longest way from an input.
    depth: int = 0
    digest: bytes = b""

    @property
    def is_loop(self) -> bool:
        return self.type in LOOPS and bool(self.bodies)

    def attr(self, name: str) -> Any:
        return self.op.get_attr(name)

    def nested(self) -> Iterator["Node"]:
        """Itself, and all in its bodies."""
        yield self
        for body in self.bodies:
            yield from body.all_nodes()


@dataclass(eq=False, repr=False)
class Graph:
    inputs: list[Value]
    # In an order that does not depend on the order in which they were traced.
    nodes: list[Node]
    outputs: list[Value]

    def all_nodes(self) -> Iterator[Node]:
        return (each for node in self.nodes for each in node.nested())

    @functools.cached_property
    def readers(self) -> Counter[Value]:
        return Counter([*self.outputs, *(each for node in self.nodes for each in node.inputs)])

    @property
    def digest(self) -> bytes:
        effects = sorted(node.digest for node in self.nodes if node.has_effect)
        return _hash(*effects, *(each.digest for each in self.outputs))


def load(function: Any) -> Graph:
    """Of a concrete function. Its inputs are the arguments, and then the captures."""
    step = _Step(tf_functions.functions_in(function), tf_functions.is_compiled(function))
    return _Loader(step).load(function.graph)


def _hash(*parts: bytes) -> bytes:
    return hashlib.blake2b(b"/".join(parts), digest_size=16).digest()


@dataclass(frozen=True)
class _Step:
    functions: dict[str, Any]
    is_compiled: bool
    streams: Iterator[int] = field(default_factory=itertools.count)

    def called(self, op: Any, attribute: str, given: Sequence[Any]) -> Any:
        function = self.functions[op.get_attr(attribute).name]
        return tf_functions.graph_of(function, [each.shape for each in given])


class _Loader:
    def __init__(self, step: _Step) -> None:
        self._step = step
        self._nodes: list[Node] = []
        # By resource, or by None for effects on the world outside.
        self._writer: dict[Value | None, Node] = {}
        self._readers: dict[Value | None, list[Node]] = defaultdict(list)

    def load(self, graph: Any, in_call: bool = False) -> Graph:
        inputs = [
            Value(x.dtype, x.shape, index=at, tensor=x, digest=b"%d" % at)
            for at, x in enumerate(graph.inputs)
        ]
        outputs = self._inline(graph, inputs, "", in_call)
        return Graph(inputs, sorted(self._nodes, key=lambda n: (n.depth, n.digest)), outputs)

    def _inline(self, graph: Any, given: Sequence[Value], scope: str, in_call: bool) -> list[Value]:
        values = {x.name: value for x, value in zip(graph.inputs, given, strict=True)}
        replaced = {x.op for x in graph.inputs}
        for op in operations.topologically(graph.get_operations()):
            if op in replaced or op.type == "NoOp":
                continue
            inputs = [values[x.name] for x in op.inputs]
            if op.type in _ALIASES:
                outputs = inputs
            elif op.type in _CALLS:
                called = self._step.called(op, "f", inputs)
                is_compiled = in_call or op.node_def.attr["_XlaMustCompile"].b
                outer = scope + "".join(op.name.rpartition("/")[:2])
                outputs = self._inline(called, inputs, outer, is_compiled)[: len(op.outputs)]
            elif orders := moments.taken_about(op):
                found = self._add_moments(op, inputs, scope, in_call)
                values |= {each.outputs[0].name: found[n] for each, n in orders.items()}
                outputs, replaced = found[:1], replaced | orders.keys()
            else:
                outputs = self._add_op(op, inputs, scope, in_call)
            for tensor, value in zip(op.outputs, outputs, strict=True):
                if op.type != "Sum" and value.shape.is_compatible_with(tensor.shape):
                    value.shape = value.shape.merge_with(tensor.shape)
                values[tensor.name] = value
        return [values[x.name] for x in graph.outputs]

    def _node(self, op: Any, scope: str, in_call: bool, **own: Any) -> Node:
        return Node(
            name=scope + op.name,
            op=op,
            in_compiled_step=self._step.is_compiled,
            in_compiled_call=in_call,
            **own,
        )

    def _add_moments(self, mean: Any, given: list[Value], scope: str, in_call: bool) -> list[Value]:
        attrs = {"keep_dims": mean.node_def.attr["keep_dims"]}
        for kind, dtype, count in (moments.RAW, tf.float64, 2), (moments.CENTRAL, tf.float32, 3):
            node = self._node(mean, scope, in_call, type=kind, inputs=given, attrs=attrs)
            given = self._add(node, [Value(dtype, mean.outputs[0].shape) for _ in range(count)])
        return given

    def _add_op(self, op: Any, inputs: list[Value], scope: str, in_call: bool) -> list[Value]:
        def new(kind: str, inputs: list[Value], attrs: dict[str, Any], effect: bool) -> Node:
            return self._node(
                op, scope, in_call, type=kind, inputs=inputs, attrs=attrs, has_effect=effect
            )

        attrs = {k: v for k, v in op.node_def.attr.items() if k not in ("_class", "_output_shapes")}
        outputs = [Value(x.dtype, x.shape, tensor=x) for x in op.outputs]
        if op.type == "Sum" and _undoes_a_broadcast(op):  # Only so is its rank known.
            attrs["keep_dims"] = tf.compat.v1.AttrValue(b=True)
            outputs[0].shape = tf.TensorShape(None)
        if op.type in random_ops.STATELESS:
            seeds = {name: attrs[name] for name in ("seed", "seed2")}
            seeds[random_ops.STREAM] = tf.compat.v1.AttrValue(i=next(self._step.streams))
            state = [Value(tf.uint64, tf.TensorShape([size])) for size in (1, 2)]
            self._add(new(random_ops.RESERVE, inputs[:1], seeds, True), state)
            return self._add(
                new(random_ops.DRAW, [inputs[0], *state, *inputs[1:]], attrs, False), outputs
            )
        node = new(op.type, inputs, attrs, op.op_def.is_stateful and op.type not in _READS)
        names = [op.type, *(f.name for x in attrs.values() for f in (x.func, *x.list.func))]
        node.calls = [self._step.functions[x] for x in names if x in self._step.functions]
        if op.type in LOOPS + BRANCHES and all(map(tf_functions.is_traced, node.calls)):
            self._load_bodies(node, in_call)
        outputs = self._add(node, outputs)
        if not node.is_loop:
            return outputs
        body = node.bodies[1]
        kept = (a is b for a, b in zip(body.inputs, body.outputs, strict=True))
        return [x if is_kept else y for x, y, is_kept in zip(inputs, outputs, kept, strict=True)]

    def _load_bodies(self, node: Node, in_call: bool) -> None:
        is_loop = node.type in LOOPS
        given = node.op.outputs if is_loop else node.inputs[1:]
        for name in ("cond", "body") if is_loop else ("then_branch", "else_branch"):
            graph = self._step.called(node.op, name, given)
            node.bodies.append(_Loader(self._step).load(graph, in_call))
        node.has_effect = any(each.has_effect for body in node.bodies for each in body.nodes)

    def _add(self, node: Node, outputs: list[Value]) -> list[Value]:
        self._order(node)
        earlier = [*node.after, *(x.node for x in node.inputs if x.node)]
        node.depth = 1 + max((each.depth for each in earlier), default=0)
        given = [x.digest for x in node.inputs]
        is_text = node.type == "Const" and outputs[0].dtype == tf.string
        node.digest = _hash(
            b"call" if node.calls and not node.bodies else node.type.encode(),
            *(sorted(given) if node.type == "AddN" else given),
            *sorted(each.digest for each in node.after if each.has_effect),
            *(body.digest for body in node.bodies),
            *(
                value.SerializeToString(deterministic=True)
                for name, value in sorted(node.attrs.items())
                if not (is_text or name.startswith("_") or name in _INCIDENTAL)
            ),
        )
        for at, value in enumerate(outputs):
            value.node, value.index, value.digest = node, at, node.digest + b"%d" % at
        node.outputs = outputs
        self._nodes.append(node)
        return outputs

    def _order(self, node: Node) -> None:
        """As `tf.function` does: in the program's order, among those that share a resource."""
        shared: list[Value | None] = [x for x in node.inputs if x.dtype == tf.resource]
        if any(map(_acts_outside, node.nested())):
            shared.append(None)
        for resource in dict.fromkeys(shared):
            node.after += [self._writer[resource]] if resource in self._writer else []
            if node.has_effect:
                node.after += self._readers.pop(resource, [])
                self._writer[resource] = node
            else:
                self._readers[resource].append(node)


def _undoes_a_broadcast(total: Any) -> bool:
    is_reshaped = all(each.type == "Reshape" for each in total.outputs[0].consumers())
    return is_reshaped and total.inputs[1].op.type == "BroadcastGradientArgs"


def _acts_outside(node: Node) -> bool:
    if node.bodies or node.type in ("Assert", "VarHandleOp", random_ops.RESERVE):
        return False
    return node.has_effect and all(x.dtype != tf.resource for x in node.inputs)
