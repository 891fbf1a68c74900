"""The graphs behind `tf.function`s, and their calls."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from qnd.adapter.capability import needed_to
from qnd.adapter.patching import Patch, intercepted, replaced

_needed = needed_to("split a tf.function among tasks")
_CALLS = ("StatefulPartitionedCall", "If", "Case", "While")


@_needed
def functions_in(function: Any) -> dict[str, Any]:
    """By name, all that a concrete function calls, at any depth."""
    found, pending = {}, list(function._inference_function.children)
    while pending:
        if (name := tf.compat.as_str((each := pending.pop()).name)) not in found:
            found[name] = each
            pending += getattr(each, "children", ())
    return found


@_needed
def is_traced(called: Any) -> bool:
    """Whether one of those is a `tf.function`'s. TensorFlow's CTC loss still has an older kind."""
    return hasattr(called, "children")


@_needed
def add_to_graph(called: Any) -> None:
    tf.compat.v1.get_default_graph()._add_function_recursive(called)


@_needed
def graph_of(called: Any, inputs: Sequence[Any]) -> Any:
    """Of one of those. `inputs` are the shapes that it is given."""
    from tensorflow.python.framework.function_def_to_graph import function_def_to_graph

    # The traced graph knows more shapes, but is dismantled along with its `tf.function`.
    if called.graph is not None and called.graph.get_operations():
        return called.graph
    with tf.init_scope():
        return function_def_to_graph(called.cached_definition, input_shapes=list(inputs))


@_needed
def is_compiled(function: Any) -> bool:
    """Whether a concrete function runs under XLA."""
    flag = function._attrs.get("_XlaMustCompile")
    return bool(getattr(flag, "b", flag))


@_needed
def copy_handle_data(source: Any, target: Any) -> None:
    """What is known of the contents of a resource or a variant."""
    from tensorflow.python.ops import handle_data_util

    handle_data_util.copy_handle_data(source, target)


@_needed
def variable_dtype(handle: Any) -> Any:
    """None for a handle of anything but a variable."""
    from tensorflow.python.ops import handle_data_util

    contents = handle_data_util.get_resource_handle_data(handle).shape_and_type
    dtype = tf.as_dtype(contents[0].dtype) if len(contents) == 1 else None
    return None if dtype == tf.variant else dtype


@_needed
def call_flat(
    function: Any, arguments: Sequence[Any], captured: Sequence[Any] | None = None
) -> Any:
    """Call a concrete function with no look at the arguments, and perhaps on other captures.

    Its outputs have their structure.
    """
    captured = function.captured_inputs if captured is None else captured
    return function._inference_function.call_preflattened([*arguments, *captured])


@_needed
def call_in_graph(function: Any, inputs: Sequence[Any]) -> list[Any]:
    """On its arguments and other captures, as a tape can follow. The outputs are flat."""
    count = len(inputs) - len(function.captured_inputs)
    outputs = function._call_flat(list(inputs[:count]), list(inputs[count:]))
    return [x for x in tf.nest.flatten(outputs, expand_composites=True) if x is not None]


@_needed
def call_unshared(function: Any, arguments: Sequence[Any]) -> Any:
    """As a tape can follow, and past `calling_functions`."""
    call = getattr(function._call_flat, "__wrapped__", type(function)._call_flat)
    return call(function, list(arguments), function.captured_inputs)


@_needed
def flat_inputs(function: Any, positional: Sequence[Any], named: Any) -> list[Any]:
    """What its graph is given for these arguments."""
    bound = function.function_type.bind_with_defaults(tuple(positional), named, {})
    return [*function.function_type.unpack_inputs(bound), *function.captured_inputs]


@_needed
def operations_in(function: Any) -> list[Any]:
    """The definitions of all operations that a call may run."""
    functions = [function._inference_function, *functions_in(function).values()]
    return [node for each in functions for node in each.cached_definition.node_def]


@_needed
def stateful_in(function: Any) -> list[Any]:
    """Those of them that have state, or call Python. A call or a loop has none of its own."""
    from tensorflow.python.framework import op_def_registry

    def has_state(node: Any) -> bool:
        definition = op_def_registry.get(node.op)
        is_stateful = definition is not None and definition.is_stateful
        return "PyFunc" in node.op or (is_stateful and node.op not in _CALLS)

    return list(filter(has_state, operations_in(function)))


@_needed
def operations_of_step(graph: Any) -> list[Any]:
    """Those of the largest graph that this one calls, or its own. The rest is only plumbing."""
    called = (each.graph for each in graph._functions.values() if is_traced(each))
    return max((list(each.get_operations()) for each in (graph, *called) if each), key=len)


@_needed
def encode_spec(spec: Any) -> bytes:
    return bytes(tf.__internal__.saved_model.encode_structure(spec).SerializeToString())


@_needed
def decode_spec(content: bytes) -> Any:
    from tensorflow.core.protobuf.struct_pb2 import StructuredValue
    from tensorflow.python.saved_model.nested_structure_coder import decode_proto

    return decode_proto(StructuredValue.FromString(content))


@_needed
def unoptimised() -> Any:
    """For a block whose functions run once, which takes less time than optimising them."""
    from tensorflow.python.eager import context

    options = context.context().function_call_options
    config = tf.compat.v1.ConfigProto.FromString(options.config_proto_serialized)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return replaced(options, "_config_proto_serialized", config.SerializeToString())


@_needed
def choosing_traces(instead: Callable[..., Any]) -> Patch:
    """A call of a `tf.function` becomes `instead(call, function, ...)`."""
    return intercepted(type(tf.function(lambda: None)), "__call__", instead)


@_needed
def tracing(instead: Callable[..., Any]) -> Patch:
    """A `tf.function` that lacks a trace calls `instead(trace, ...)` for a concrete function."""
    from tensorflow.python.eager.polymorphic_function import tracing_compilation

    return intercepted(tracing_compilation, "_create_concrete_function", instead)


@_needed
def with_one_traceback() -> Patch:
    """For a block that makes many operations. Taking each one's own is a fifth of its cost."""
    from tensorflow.python.util import tf_stack

    here = tf_stack.extract_stack()
    return replaced(tf_stack, "extract_stack", lambda stacklevel=1: here)


@_needed
def pack_outputs(function: Any, flat: Sequence[Any]) -> Any:
    """What a concrete function returns for these outputs of its graph."""
    return function.function_type.pack_output(list(flat))


@_needed
def calling_functions(instead: Callable[..., Any]) -> Patch:
    """A traced function, once chosen, calls `instead(call, function, arguments, captured)`."""
    from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction

    def call(original: Any, function: Any, tensor_inputs: Any, captured_inputs: Any) -> Any:
        return instead(original, function, tensor_inputs, captured_inputs)

    return intercepted(ConcreteFunction, "_call_flat", call)


@_needed
def setting_the_seed(then: Callable[[], None]) -> Patch:
    """`tf.random.set_seed`, which starts the stream of each random operation again, calls this."""
    from tensorflow.python.eager import context

    def set_seed(original: Callable[..., None], *arguments: Any) -> None:
        original(*arguments)
        then()

    return intercepted(context.Context, "_set_global_seed", set_seed)
