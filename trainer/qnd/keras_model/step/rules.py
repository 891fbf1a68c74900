"""For each operation, the ways in which it can run on a share of its inputs.

Most are told by labels, as for `einsum`: axes with one label are split together, and an axis with
none is never split. A label that no output has is summed over.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import tensorflow as tf

from qnd.keras_model.step import moments, noise, random_ops, shapes, sizes
from qnd.keras_model.step.layouts import PARTIAL, NotKnownError, Sharding, Site
from qnd.keras_model.step.shards import Share

Labels = Sequence[Hashable | None]
Rule = Callable[[Site], Iterator[Sharding]]

ELEMENTWISE = frozenset(
    """
    Abs Acos Acosh Add AddN AddV2 ApproximateEqual Asin Asinh Atan Atan2 Atanh BesselI0e BesselI1e
    BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast Ceil CheckNumerics ClipByValue Cos Cosh Digamma
    Div DivNoNan Elu EluGrad Equal Erf Erfc Erfinv Exp Expm1 Floor FloorDiv FloorMod Greater
    GreaterEqual Inv Invert IsFinite IsInf IsNan LeakyRelu LeakyReluGrad LeftShift Less LessEqual
    Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mod Mul MulNoNan Ndtri Neg
    NotEqual OnesLike Polygamma Pow RealDiv Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad
    RightShift Rint Round Rsqrt RsqrtGrad SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh
    Softplus SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Square SquaredDifference Sub Tan Tanh
    TanhGrad TruncateDiv TruncateMod Xdivy Xlog1py Xlogy ZerosLike AsString StaticRegexReplace
    StringLower StringToHashBucketFast StringToHashBucketStrong StringToNumber
    """.split()  # noqa: SIM905
)
# The inputs whose first axis is the batch, as it is in all outputs.
_BY_EXAMPLE = {
    **dict.fromkeys(
        """
        AdjustContrastv2 AdjustHue AdjustSaturation AvgPool AvgPool3D Conv2D Conv3D DepthToSpace
        DepthwiseConv2dNative Dilation2D ExtractImagePatches ExtractVolumePatches LRN MaxPool
        MaxPool3D MaxPoolV2 ResizeArea ResizeBicubic ResizeBilinear ResizeNearestNeighbor
        ResizeNearestNeighborGrad ScaleAndTranslate SpaceToDepth
        """.split(),  # noqa: SIM905
        (0,),
    ),
    **dict.fromkeys(
        """
        ImageProjectiveTransformV3 InTopKV2 ResizeBicubicGrad ResizeBilinearGrad
        ScaleAndTranslateGrad SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits
        """.split(),  # noqa: SIM905
        (0, 1),
    ),
    **dict.fromkeys(("LRNGrad", "MaxPool3DGrad", "MaxPoolGrad", "MaxPoolGradGrad"), (0, 1, 2)),
    **dict.fromkeys(("AvgPoolGrad", "AvgPool3DGrad"), (1,)),
    **dict.fromkeys(
        ("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput"), (2,)
    ),
}
# The number of last axes that they work on.
_ON_LAST_AXES = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "TopKV2", "RGBToHSV", "HSVToRGB"), 1),
    **dict.fromkeys(("MatrixBandPart", "MatrixInverse", "MatrixDeterminant", "Cholesky"), 2),
}
_MAX_SUMMED_ELEMENTS = 1 << 16
_rules: dict[str, Rule] = {}


def shardings_of(site: Site) -> list[Sharding]:
    try:
        return list(_rules[site.node.type](site)) if site.node.type in _rules else []
    except NotKnownError:
        return []


def has_rule(kind: str) -> bool:
    return kind in _rules


def _rule(*kinds: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _rules.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def _labelled(
    site: Site, inputs: Mapping[int, Labels], output: Labels, **more: Any
) -> Iterator[Sharding]:
    """All outputs have the same labels. An input that is a shape has the output's too."""
    shape = more.pop("shape", shapes.SHAPE_INPUT.get(site.node.type))
    every = dict.fromkeys(each for labels in (output, *inputs.values()) for each in labels)
    for label in (each for each in every if each is not None):
        if any(list(labels).count(label) > 1 for labels in (output, *inputs.values())):
            continue
        axes = {at: labels.index(label) for at, labels in inputs.items() if label in labels}
        axis = output.index(label) if label in output else PARTIAL
        yield Sharding(
            {at: n for at, n in axes.items() if site.dims(at)[n] != 1},
            [axis] * len(site.node.outputs),
            {} if shape is None or axis is PARTIAL else {shape: axis},
            **more,
        )


def _axes(rank: int, but: Sequence[int] = ()) -> list[Any]:
    return [None if axis in but else axis for axis in range(rank)]


def _from_the_right(rank: int) -> list[Any]:
    return list(range(-rank, 0))


@_rule(*ELEMENTWISE)
def _elementwise(site: Site) -> Iterator[Sharding]:
    if site.inputs[0].is_list:
        every = dict.fromkeys(range(len(site.inputs)))
        return (Sharding(dict.fromkeys(every, n), [n]) for n in range(len(site.output_dims())))
    inputs = {at: _from_the_right(site.rank(at)) for at in range(len(site.inputs))}
    return _labelled(site, inputs, _from_the_right(max(map(len, inputs.values()))))


@_rule("Select")
def _select(site: Site) -> Iterator[Sharding]:
    return _labelled(site, {at: _axes(site.rank(at)) for at in range(3)}, _axes(site.rank(1)))


@_rule("Bitcast")
def _bitcast(site: Site) -> Iterator[Sharding]:
    axes = _axes(min(site.rank(), len(site.output_dims())))
    return _labelled(site, {0: axes}, axes)


@_rule("EnsureShape")
def _ensure_shape(site: Site) -> Iterator[Sharding]:
    axes = _axes(site.rank())
    return _labelled(site, {0: axes}, axes, compute=lambda inputs, *_: inputs)


@_rule("LookupTableFindV2")
def _lookup(site: Site) -> Iterator[Sharding]:
    if site.rank(2) == 0:
        yield from _labelled(site, {1: _axes(site.rank(1))}, _axes(site.rank(1)))


@_rule(*_BY_EXAMPLE)
def _by_example(site: Site) -> Iterator[Sharding]:
    if all(site.rank(at) for at in _BY_EXAMPLE[site.node.type]) and (
        not site.node.type.startswith("Adjust") or site.rank() > 3
    ):
        yield from _labelled(site, dict.fromkeys(_BY_EXAMPLE[site.node.type], (0,)), (0,))


@_rule("Conv2DBackpropFilter", "Conv3DBackpropFilterV2", "DepthwiseConv2dNativeBackpropFilter")
def _filter_gradient(_: Site) -> Iterator[Sharding]:
    yield Sharding({0: 0, 2: 0}, [PARTIAL])


@_rule("SpaceToBatchND", "BatchToSpaceND")
def _space_and_batch(site: Site) -> Iterator[Sharding]:
    blocks = Fraction(math.prod(site.constants(1)))
    is_to_batch = site.node.type == "SpaceToBatchND"
    yield Sharding({0: 0}, [0], keeps_size=False, blocks=blocks if is_to_batch else 1 / blocks)


@_rule(*_ON_LAST_AXES)
def _on_last_axes(site: Site) -> Iterator[Sharding]:
    axes = _axes(site.rank() - _ON_LAST_AXES[site.node.type])
    return _labelled(site, {0: axes}, axes)


@_rule("BiasAdd", "BiasAddGrad")
def _bias(site: Site) -> Iterator[Sharding]:
    channels = 1 if site.node.attr("data_format") == b"NCHW" else site.rank() - 1
    axes = _axes(site.rank(), but=[channels])
    return _labelled(site, {0: axes}, axes if site.node.type == "BiasAdd" else [])


@_rule("MatMul", "BatchMatMulV2", "BatchMatMulV3")
def _matmul(site: Site) -> Iterator[Sharding]:
    flags = ("transpose_a", "transpose_b") if site.node.type == "MatMul" else ("adj_x", "adj_y")
    inputs = {
        at: [*_from_the_right(site.rank(at) - 2), *(own[::-1] if site.node.attr(flag) else own)]
        for at, (own, flag) in enumerate(zip(("ik", "kj"), flags, strict=True))
    }
    return _labelled(site, inputs, [*_from_the_right(max(map(len, inputs.values())) - 2), *"ij"])


@_rule("Einsum")
def _einsum(site: Site) -> Iterator[Sharding]:
    def labels(term: str, rank: int) -> list[Any]:
        before, _, after = term.partition("...")
        return [*before, *_from_the_right(rank - len(before + after)), *after]

    given, result = site.node.attr("equation").decode().split("->")
    inputs = {at: labels(term, site.rank(at)) for at, term in enumerate(given.split(","))}
    return _labelled(site, inputs, labels(result, len(site.output_dims())))


@_rule("Sum", "Mean", "Max", "Min", "Prod", "All", "Any", "EuclideanNorm", "ArgMax", "ArgMin")
@_rule(moments.RAW)
def _reduction(site: Site) -> Iterator[Sharding]:
    kind, rank = site.node.type, site.rank()
    keeps = not kind.startswith("Arg") and site.node.attrs["keep_dims"].b
    if (target := shapes.broadcast_target(site)) is None:
        reduced, doubtful = site.axes(1, rank), []
    elif keeps:
        reduced = [axis for axis, size in enumerate(target) if size == 1]
        doubtful = [axis for axis, size in enumerate(target) if not sizes.is_dimension(size)]
    else:
        return
    output = [each for each in _axes(rank, reduced + doubtful) if keeps or each is not None]
    averages = kind in ("Mean", moments.RAW) and site.node.outputs[0].dtype.is_floating
    adds = kind == "Sum" or averages
    for each in _labelled(site, {0: _axes(rank, doubtful + ([] if adds else reduced))}, output):
        is_mean = averages and each.outputs[0] is PARTIAL
        yield Sharding(each.inputs, each.outputs, compute=_share_of_mean if is_mean else None)


def _share_of_mean(inputs: Sequence[Any], share: Share, copy: Callable[..., Any]) -> list[Any]:
    means = copy(inputs)
    # `tf.cast` would round a number of Python's to single precision first.
    weight = tf.convert_to_tensor(share.count / share.rows, tf.float64)
    return [each * tf.cast(weight, each.dtype) for each in means]


@_rule("L2Loss")
def _l2_loss(site: Site) -> Iterator[Sharding]:
    return _labelled(site, {0: _axes(site.rank())}, [])


@_rule("Cumsum", "Cumprod", "CumulativeLogsumexp", "ReverseV2", "Roll")
def _along_axes(site: Site) -> Iterator[Sharding]:
    axes = _axes(site.rank(), but=site.axes(len(site.inputs) - 1, site.rank()))
    return _labelled(site, {0: axes}, axes)


@_rule("ReverseSequence")
def _reverse_sequence(site: Site) -> Iterator[Sharding]:
    axes = _axes(site.rank(), but=[site.node.attr("seq_dim")])
    return _labelled(site, {0: axes, 1: [site.node.attr("batch_dim")]}, axes)


@_rule("Transpose")
def _transpose(site: Site) -> Iterator[Sharding]:
    return _labelled(site, {0: _axes(site.rank())}, site.axes(1, site.rank()))


def _with_new_axis(rank: int, at: int) -> list[Any]:
    axes = _axes(rank)
    axes.insert(at % (rank + 1), None)
    return axes


@_rule("ExpandDims", "OneHot", "Pack")
def _new_axis(site: Site) -> Iterator[Sharding]:
    kind, rank = site.node.type, site.rank()
    at = site.constants(1)[0] if kind == "ExpandDims" else site.node.attr("axis")
    inputs = dict.fromkeys(range(len(site.inputs) if kind == "Pack" else 1), _axes(rank))
    return _labelled(site, inputs, _with_new_axis(rank, at))


@_rule("Unpack")
def _unpack(site: Site) -> Iterator[Sharding]:
    rank = site.rank() - 1
    return _labelled(site, {0: _with_new_axis(rank, site.node.attr("axis"))}, _axes(rank))


@_rule("Squeeze")
def _squeeze(site: Site) -> Iterator[Sharding]:
    dropped = [each % site.rank() for each in site.node.attr("squeeze_dims")]
    # With none named, it would also drop the axis of a share that has one row.
    if not dropped and len(site.output_dims()) != site.rank() - site.dims().count(1):
        raise NotKnownError
    dropped = dropped or [axis for axis, size in enumerate(site.dims()) if size == 1]
    axes = _axes(site.rank(), but=dropped)

    def squeeze(inputs: Sequence[Any], *_: Any) -> list[Any]:
        return [tf.squeeze(inputs[0], dropped) if dropped else inputs[0]]

    return _labelled(site, {0: axes}, [x for x in axes if x is not None], compute=squeeze)


@_rule("Reshape")
def _reshape(site: Site) -> Iterator[Sharding]:
    """A share is the same elements in both, if as many come before the split axis."""
    before, after = site.dims(), site.output_dims()
    for axis in (n for n, size in enumerate(before) if size != 1):
        for new in (n for n, size in enumerate(after) if size != 1):
            if sizes.product(before[:axis]) == sizes.product(after[:new]):
                yield Sharding({0: axis}, [new], {1: new}, keeps_size=False)


@_rule("ConcatV2")
def _concat(site: Site) -> Iterator[Sharding]:
    *parts, last = range(len(site.inputs))
    (axis,) = site.axes(last, site.rank())
    axes = _axes(site.rank(), but=[axis])
    yield from _labelled(site, dict.fromkeys(parts, axes), axes)
    # Batches of one size, such as a GAN's real and generated images, become blocks.
    if len({site.dims(at)[axis] for at in parts}) == 1:
        blocks = Fraction(len(parts))
        yield Sharding(dict.fromkeys(parts, axis), [axis], keeps_size=False, blocks=blocks)


@_rule("Split", "SplitV")
def _split(site: Site) -> Iterator[Sharding]:
    value, at = (1, 0) if site.node.type == "Split" else (0, 2)
    (axis,), count = site.axes(at, site.rank(value)), len(site.node.outputs)
    axes = _axes(site.rank(value), but=[axis])
    yield from _labelled(site, {value: axes}, axes)
    if site.node.type == "Split":
        yield Sharding({value: axis}, [axis] * count, keeps_size=False, blocks=Fraction(1, count))


@_rule("Pad", "PadV2", "MirrorPad", "MirrorPadGrad")
def _pad(site: Site) -> Iterator[Sharding]:
    padded = [axis for axis, pair in enumerate(site.elements(1)) if pair != [0, 0]]
    axes = _axes(site.rank(), but=padded)
    return _labelled(site, {0: axes}, axes)


@_rule("Slice")
def _slice(site: Site) -> Iterator[Sharding]:
    cuts = zip(site.elements(1), site.elements(2), site.dims(), strict=True)
    axes = [
        n if at == 0 and size in (-1, all_) else None for n, (at, size, all_) in enumerate(cuts)
    ]
    return _labelled(site, {0: axes}, axes, shape=2)


@_rule("StridedSlice", "StridedSliceGrad")
def _strided_slice(site: Site) -> Iterator[Sharding]:
    is_gradient = site.node.type == "StridedSliceGrad"
    rank = len(site.output_dims()) if is_gradient else site.rank()
    begin, strides = site.elements(1), site.elements(3)
    starts, ends, ellipsis, new, shrink = (
        [site.node.attr(f"{name}_mask") >> n & 1 for n in range(len(begin))]
        for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
    )
    whole: list[Any] = []
    part: list[Any] = []
    for n in range(len(begin)):
        if ellipsis[n]:
            later = sum(not each for each in new[n + 1 :])
            passed = list(range(len(whole), rank - later))
            whole, part = whole + passed, part + passed
        elif new[n]:
            part.append(None)
        else:
            is_all = (starts[n] or begin[n] == 0) and ends[n] and strides[n] == 1 and not shrink[n]
            whole.append(len(whole) if is_all else None)
            part += [] if shrink[n] else whole[-1:]
    rest = list(range(len(whole), rank))
    whole, part = whole + rest, part + rest
    return _labelled(site, {4: part}, whole) if is_gradient else _labelled(site, {0: whole}, part)


@_rule("Tile")
def _tile(site: Site) -> Iterator[Sharding]:
    for axis, (size, times) in enumerate(zip(site.dims(), site.elements(1), strict=True)):
        if times == 1:
            yield Sharding({0: axis}, [axis])
        elif size == 1:
            yield Sharding({}, [axis], {1: axis})


@_rule("BroadcastTo")
def _broadcast(site: Site) -> Iterator[Sharding]:
    axes = _from_the_right(len(site.output_dims()))
    return _labelled(site, {0: _from_the_right(site.rank())}, axes, keeps_size=False)


@_rule("Fill")
def _fill(site: Site) -> Iterator[Sharding]:
    return _labelled(site, {}, _axes(len(site.output_dims())))


@_rule(*random_ops.BY_SHAPE)
def _noise(site: Site) -> Iterator[Sharding]:
    node = site.node
    algorithm = None if node.type == random_ops.DRAW else site.constants(3)[0]
    if site.output_dims() and noise.can_skip(node, algorithm):
        yield Sharding({}, [0], compute=lambda *given: noise.draw_share(node, *given))


@_rule("GatherV2", "ResourceGather")
def _gather(site: Site) -> Iterator[Sharding]:
    ids = [("id", axis) for axis in range(site.rank(1))]
    batch = site.node.attr("batch_dims")
    if site.node.type == "ResourceGather":
        return _labelled(site, {1: ids} if batch == 0 else {}, ids if batch == 0 else [])
    (axis,), batch = site.axes(2, site.rank()), batch + len(ids) * (batch < 0)
    table = [*ids[:batch], *_axes(site.rank(), but=[axis])[batch:]]
    return _labelled(site, {0: table, 1: ids}, [*table[:axis], *ids[batch:], *table[axis + 1 :]])


@_rule("GatherNd")
def _gather_nd(site: Site) -> Iterator[Sharding]:
    ids = _axes(site.rank(1) - 1)
    return _labelled(site, {1: ids}, ids)


@_rule("UnsortedSegmentSum")
def _segment_sum(site: Site) -> Iterator[Sharding]:
    data, ids = _axes(site.rank()), site.rank(1)
    given, made = sizes.product(site.dims()), sizes.product(site.output_dims())
    # For a large table it is cheaper to gather the batch's rows than to add up all.
    most = max(given if isinstance(given, int) else 0, _MAX_SUMMED_ELEMENTS)
    if not (isinstance(made, int) and made <= most):
        data[:ids] = [None] * ids
    return _labelled(site, {0: data, 1: data[:ids]}, [None, *data[ids:]])


def _any_shape(at: int) -> Callable[..., Any]:
    """A list of shares takes elements of any shape."""
    return lambda inputs, _, copy: copy(
        [tf.constant(-1, x.dtype) if n == at else x for n, x in enumerate(inputs)]
    )


def new_list(axis: int) -> Sharding:
    return Sharding({}, [axis], compute=_any_shape(0))


@_rule("TensorListFromTensor")
def _list_from_tensor(site: Site) -> Iterator[Sharding]:
    return (Sharding({0: n + 1}, [n], compute=_any_shape(1)) for n in range(site.rank() - 1))


@_rule("TensorListStack")
def _stack(site: Site) -> Iterator[Sharding]:
    return (Sharding({0: n}, [n + 1], {1: n}) for n in range(site.rank()))


@_rule(*shapes.LIST_WRITES)
def _list_write(site: Site) -> Iterator[Sharding]:
    item = shapes.LIST_WRITES[site.node.type]
    return (Sharding({0: n, item: n}, [n]) for n in range(site.rank(item)))


@_rule(*shapes.LIST_READS)
def _list_read(site: Site) -> Iterator[Sharding]:
    shape, count = len(site.inputs) - 1, len(site.node.outputs)
    return (Sharding({0: n}, [n] * count, {shape: n}) for n in range(site.rank()))
