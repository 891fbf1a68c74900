"""Follows sizes through a graph, further than TensorFlow does: it tells which ones are equal."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from qnd.keras_model.step import noise, random_ops, sizes
from qnd.keras_model.step.graph import Node, Value
from qnd.keras_model.step.layouts import Facts, NotKnownError, Sharding, Site
from qnd.keras_model.step.sizes import Dims, Size, Symbol

_MAX_ELEMENTS = 32
# The input that is the output's shape.
SHAPE_INPUT = {
    "Fill": 0, "BroadcastTo": 1, "StridedSliceGrad": 0, "AvgPoolGrad": 0, "AvgPool3DGrad": 0,
    "Conv2DBackpropInput": 0, "Conv3DBackpropInputV2": 0, "DepthwiseConv2dNativeBackpropInput": 0,
    **dict.fromkeys(random_ops.BY_SHAPE, 0),
}  # fmt: skip
NEW_LISTS = ("EmptyTensorList", "TensorListReserve")
# The input that becomes an element.
LIST_WRITES = {"TensorListPushBack": 1, "TensorListSetItem": 2}
LIST_READS = ("TensorListGetItem", "TensorListPopBack")


def dims_of(value: Value, found: Sequence[Size | None] | None = None) -> Dims | None:
    """With what TensorFlow knows, then what was found, and else with symbols of its own."""
    static = None if value.dtype == tf.variant or value.shape.rank is None else list(value.shape)
    if static is None and found is None:
        return None
    static = [None] * len(found or ()) if static is None else static
    found = found if found is not None and len(found) == len(static) else [None] * len(static)

    def dimension(axis: int, known: int | None, size: Size | None) -> Size:
        if known is None and size is not None and sizes.is_dimension(size):
            return size
        return sizes.unknown(Symbol(value.number, axis)) if known is None else known

    return tuple(dimension(at, *pair) for at, pair in enumerate(zip(static, found, strict=True)))


def own_elements(value: Value) -> Any:
    """A symbol for each, if it could be a shape."""
    count = value.shape.num_elements()
    if value.dtype not in (tf.int32, tf.int64) or count is None or count > _MAX_ELEMENTS:
        return None
    symbols = [sizes.unknown(Symbol(value.number, at, True)) for at in range(count)]
    return _array(symbols).reshape(value.shape.as_list()).tolist()


def stated_dims(node: Node, inputs: Sequence[Facts]) -> list[Sequence[Size | None] | None]:
    """For each output, what the operation's arguments say of its dimensions."""
    site, unknown = Site(node, inputs, []), [None] * len(node.outputs)
    with suppress(NotKnownError):
        if node.type in SHAPE_INPUT and not noise.is_shuffle(node):
            return [site.elements(SHAPE_INPUT[node.type])]
        if node.type in LIST_WRITES:
            item, before = inputs[LIST_WRITES[node.type]].dims, inputs[0]
            return [item if before.is_empty_list else in_common(before.dims, item)]
        if node.type in LIST_READS or (inputs and inputs[0].is_list and node.type == "ZerosLike"):
            return [inputs[0].dims] * len(node.outputs)
        if node.type == "AddN" and inputs[0].is_list:
            return [next((each.dims for each in inputs if not each.is_empty_list), None)]
        if node.type in _DIMS:
            return [_DIMS[node.type](site)] * len(node.outputs)
    return list(unknown)


def in_common(first: Dims | None, second: Dims | None) -> list[Size | None] | None:
    if first is None or second is None or len(first) != len(second):
        return None
    return [a if a == b else None for a, b in zip(first, second, strict=True)]


def shared_dims(
    site: Site, shardings: Sequence[Sharding], at: int, rows: Size
) -> list[Size | None]:
    """An axis that could be split is as long in the output as in the inputs."""
    found: list[Size | None] = [None] * len(site.output_dims(at))
    for sharding in shardings:
        if sharding.keeps_size and isinstance(axis := sharding.outputs[at], int):
            given = {d[a] for n, a in sharding.inputs.items() if (d := site.inputs[n].dims)}
            # Any other is the same, or is 1 and is broadcast.
            sure = {x for x in given if isinstance(x, int) or sizes.is_multiple(x, rows)} - {1}
            if sure or len(given) == 1:
                found[axis] = min(sure or given, key=sizes.order)
    return found


def broadcast_target(site: Site) -> list[Size] | None:
    """For a sum that undoes a broadcast: the shape that it sums to, at its input's rank."""
    axes = site.node.inputs[1]
    if not (axes.node and axes.node.type == "BroadcastGradientArgs"):
        return None
    target: list[Size] = site.elements(1).shape
    return [*target, *site.dims()[len(target) :]]


class _BroadcastAxes:
    """The elements of a `BroadcastGradientArgs` output, which only its shape stands for."""

    def __init__(self, shape: list[Size]) -> None:
        self.shape = shape

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BroadcastAxes) and other.shape == self.shape


def _reshaped(site: Site) -> list[Size | None]:
    asked = site.elements(1)
    if not isinstance(asked, list):
        raise NotKnownError
    rest = sizes.product(each for each in asked if each != -1)
    total = None if site.inputs[0].dims is None else sizes.product(site.dims())
    free = None if total is None else sizes.quotient(total, rest)
    return [free if each == -1 else each for each in asked]


def _concatenated(site: Site) -> list[Size | None]:
    *parts, last = range(len(site.inputs))
    (axis,) = site.axes(last, site.rank())
    found: list[Size | None] = [None] * site.rank()
    with suppress(ArithmeticError):
        found[axis] = sum(site.dims(at)[axis] for at in parts)
    return found


def _one_part(site: Site) -> list[Size | None]:
    (axis,), count = site.axes(0, site.rank(1)), len(site.node.outputs)
    return [sizes.quotient(x, count) if n == axis else x for n, x in enumerate(site.dims(1))]


def _summed(site: Site) -> list[Size] | None:
    return broadcast_target(site) if site.node.attrs["keep_dims"].b else None


def _in_blocks(site: Site) -> list[Size | None]:
    blocks, batch = sizes.product(site.constants(1)), site.dims()[0]
    first = batch * blocks if site.node.type == "SpaceToBatchND" else sizes.quotient(batch, blocks)
    return [first, *[None] * (site.rank() - 1)]


_DIMS: dict[str, Callable[[Site], Sequence[Size | None] | None]] = {
    "Reshape": _reshaped,
    "ConcatV2": _concatenated,
    "Split": _one_part,
    "Sum": _summed,
    "Tile": lambda s: [a * b for a, b in zip(s.dims(), s.elements(1), strict=True)],
    "Slice": lambda s: s.elements(2),
    "Range": lambda s: [s.elements(1)] if s.constants(0) + s.constants(2) == [0, 1] else None,
    "SpaceToBatchND": _in_blocks,
    "BatchToSpaceND": _in_blocks,
    "TensorListFromTensor": lambda s: s.dims()[1:],
    "TensorListStack": lambda s: [None, *s.dims()],
}


def elements_of(node: Node, inputs: Sequence[Facts], at: int) -> Any:
    output = node.outputs[at]
    if node.type in LIST_WRITES:
        item = inputs[LIST_WRITES[node.type]].elements
        return item if inputs[0].is_empty_list or inputs[0].elements == item else None
    if node.type in LIST_READS and inputs[0].elements is not None:
        return inputs[0].elements
    if output.dtype in (tf.int32, tf.int64):
        with suppress(NotKnownError, ArithmeticError, TypeError, ValueError, IndexError):
            return _computed(Site(node, inputs, []), at)
    return own_elements(output)


def _computed(site: Site, at: int) -> Any:
    node = site.node
    if node.type == "Const" and node.outputs[0].shape.num_elements() <= _MAX_ELEMENTS:
        return tf.make_ndarray(node.attrs["value"].tensor).tolist()
    if node.type in ("Shape", "ShapeN"):
        return list(site.dims(at))
    if node.type in ("Size", "Rank"):
        return sizes.product(site.dims()) if node.type == "Size" else site.rank()
    if node.type == "BroadcastGradientArgs":
        rank = max(len(site.elements(n)) for n in range(2))
        return _BroadcastAxes([1] * (rank - len(site.elements(at))) + site.elements(at))
    if node.type == "ConcatOffset":
        (axis,), own = site.axes(0, len(site.elements(1))), own_elements(node.outputs[at])
        return [own[n] if n == axis else 0 for n in range(len(site.elements(1)))]
    if node.type not in _ELEMENTS or any(
        isinstance(x.elements, _BroadcastAxes) for x in site.inputs
    ):
        raise NotKnownError
    given = [_array(site.elements(n)) for n in range(len(site.inputs))]
    result = _array(_ELEMENTS[node.type](node, *given))
    return (result[at, ...] if node.type == "Unpack" else result).tolist()


def _array(elements: Any) -> Any:
    return np.array(elements, object)


def _ints(array: Any) -> Any:
    return array.astype(np.int64)


def _sliced(node: Node, x: Any, begin: Any, end: Any, strides: Any) -> Any:
    if len(begin) != 1 or node.attr("ellipsis_mask") or node.attr("new_axis_mask"):
        raise NotKnownError
    if node.attr("shrink_axis_mask"):
        return x[begin[0]]
    first = None if node.attr("begin_mask") else begin[0]
    return x[first : None if node.attr("end_mask") else end[0] : strides[0]]


def _stitched(_: Node, *given: Any) -> Any:
    places, values = given[: len(given) // 2], given[len(given) // 2 :]
    pairs = zip(places, values, strict=True)
    found = {at: x for p, v in pairs for at, x in zip(p.ravel(), v.ravel(), strict=True)}
    return [found[at] for at in sorted(found)]


def _divided(size: Size, divisor: Size) -> Size:
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor
    if (exact := sizes.quotient(size, divisor)) is None:
        raise ArithmeticError
    return exact


def _filled(_: Node, shape: Any, value: Any) -> Any:
    if np.prod(_ints(shape)) > _MAX_ELEMENTS:
        raise NotKnownError
    return np.full(_ints(shape), value, object)


def _range(_: Node, *limits: Any) -> Any:
    if len(numbers := range(*(each.item() for each in limits))) > _MAX_ELEMENTS:
        raise NotKnownError
    return list(numbers)


def _gathered(node: Node, x: Any, places: Any, axis: Any) -> Any:
    if node.attr("batch_dims"):
        raise NotKnownError
    return np.take(x, _ints(places), axis.item())


def _multiplied(node: Node, x: Any, axes: Any) -> Any:
    return np.prod(x, tuple(axes.ravel()), keepdims=node.attr("keep_dims"))


_ELEMENTS: dict[str, Callable[..., Any]] = {
    "Cast": lambda _, x: x,
    "Mul": lambda _, a, b: a * b,
    "AddV2": lambda _, a, b: a + b,
    "Sub": lambda _, a, b: a + b * -1,
    "FloorDiv": lambda _, a, b: np.frompyfunc(_divided, 2, 1)(a, b),
    "FloorMod": lambda _, a, b: a % b,
    "Maximum": lambda _, a, b: np.maximum(a, b),
    "Prod": _multiplied,
    "Pack": lambda node, *parts: np.stack(parts, node.attr("axis")),
    "Unpack": lambda node, x: np.moveaxis(x, node.attr("axis"), 0),
    "ConcatV2": lambda _, *parts: np.concatenate(parts[:-1], parts[-1].item()),
    "Reshape": lambda _, x, shape: x.reshape(_ints(shape)),
    "Transpose": lambda _, x, order: x.transpose(_ints(order)),
    "ExpandDims": lambda _, x, axis: np.expand_dims(x, axis.item()),
    "GatherV2": _gathered,
    "StridedSlice": _sliced,
    "Slice": lambda _, x, begin, size: x[
        tuple(slice(a, None if n < 0 else a + n) for a, n in zip(begin, size, strict=True))
    ],
    "DynamicStitch": _stitched,
    "Fill": _filled,
    "Range": _range,
    "InvertPermutation": lambda _, x: np.argsort(_ints(x)).tolist(),
}
