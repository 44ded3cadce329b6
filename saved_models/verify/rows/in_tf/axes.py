"""Where each TensorFlow op puts an axis along which it treats all slices alike and apart.

A rule takes a step, the position of an operand and the axis that holds its rows. It returns that
axis's place in the results, or None. Sizes are not symbolic here, so each rule has to show that
the axis keeps its size, and that no shared operand is laid along it.
"""

from collections.abc import Callable

import tensorflow as tf

from ..facts import SHARED, Rows, Rules
from .step import Step

RULES = Rules[Callable[[Step, int, int], int | None]]()

ELEMENTWISE = """
Abs Acos Acosh Add AddN AddV2 Angle ApproximateEqual AsString Asin Asinh Atan Atan2 Atanh BitwiseAnd
BitwiseOr BitwiseXor Bucketize Cast Ceil CheckNumerics CheckNumericsV2 ClipByValue Complex
ComplexAbs Conj Cos Cosh DecodeBase64 Digamma Div DivNoNan Elu EncodeBase64 EnsureShape Equal Erf
Erfc Erfinv Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual Imag Inv Invert IsFinite IsInf
IsNan LeakyRelu LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum
Minimum Mod Mul MulNoNan Ndtri Neg NotEqual OnesLike Pow PreventGradient Real RealDiv Reciprocal
RegexFullMatch RegexReplace Relu Relu6 RightShift Rint Round Rsqrt SelectV2 Selu Sigmoid Sign Sin
Sinh Snapshot Softplus Softsign Sqrt Square SquaredDifference StaticRegexFullMatch
StaticRegexReplace StopGradient StringJoin StringLength StringLower StringStrip StringToHashBucket
StringToHashBucketFast StringToHashBucketStrong StringToNumber StringUpper Sub Substr Tan Tanh
TruncateDiv TruncateMod UnicodeScript UnicodeTranscode Xdivy Xlog1py Xlogy ZerosLike
"""
# The operand that may hold rows, and the number of its last axes that the op works on.
_WORK_ON_LAST_AXES = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "TopKV2", "NthElement", "BiasAdd"), (0, 1)),
    **dict.fromkeys(("RGBToHSV", "HSVToRGB", "RFFT", "IRFFT", "FFT", "IFFT"), (0, 1)),
    **dict.fromkeys(("AdjustContrastv2", "AdjustHue", "AdjustSaturation", "Conv2D"), (0, 3)),
    "GatherNd": (1, 1),
}


def _is_spread(step: Step, operand: int, from_end: int) -> bool:
    """Whether a shared operand is broadcast along the axis that is this far from its end."""
    shape = step.op.inputs[operand].shape
    return shape.rank is not None and (shape.rank < from_end or shape[-from_end] == 1)


@RULES.add(ELEMENTWISE)
def _elementwise(step: Step, operand: int, axis: int) -> int | None:
    ranks = [tensor.shape.rank for tensor in step.op.inputs]
    if all(rank == 0 for i, rank in enumerate(ranks) if i != operand):
        return axis
    if None in ranks:
        return None
    from_end = ranks[operand] - axis
    shared = [i for i, fact in enumerate(step.facts) if fact == SHARED]
    return max(ranks) - from_end if all(_is_spread(step, i, from_end) for i in shared) else None


@RULES.add("Select")
def _select(step: Step, operand: int, axis: int) -> int | None:
    is_lined_up = step.rank() == 0 or step.facts[0] != SHARED
    return axis if is_lined_up and SHARED not in step.facts[1:] else None


@RULES.add("DecodePaddedRaw DecodeCSV Bitcast")
def _each_element(step: Step, operand: int, axis: int) -> int | None:
    return axis if operand == 0 and axis < (step.op.outputs[0].shape.rank or 0) else None


@RULES.add("DecodeRaw")
def _decode_raw(step: Step, operand: int, axis: int) -> int | None:
    return axis if has_fixed_rows(step.op.outputs[0]) else None


def has_fixed_rows(tensor: tf.Tensor) -> bool:
    """Whether rows that take their shape from the data must all have one shape, even alone."""
    if tensor.shape.rank and tensor.shape[1:].is_fully_defined():
        return True
    readers = tensor.consumers()
    return bool(readers) and all(
        op.type in ("EnsureShape", "Reshape", "Identity") and has_fixed_rows(op.outputs[0])
        for op in readers
    )


@RULES.add("LookupTableFindV2")
def _lookup(step: Step, operand: int, axis: int) -> int | None:
    return axis if operand == 1 and step.rank(2) == 0 else None


@RULES.add(*_WORK_ON_LAST_AXES)
def _leading_axes(step: Step, operand: int, axis: int) -> int | None:
    if step.op.type == "BiasAdd" and step.op.get_attr("data_format") != b"NHWC":
        return _images(step, operand, axis)
    data, count = _WORK_ON_LAST_AXES[step.op.type]
    return axis if operand == data and axis < (step.rank(data) or 0) - count else None


@RULES.add("ResizeBilinear ResizeBicubic ResizeArea ResizeNearestNeighbor ScaleAndTranslate")
@RULES.add("DepthwiseConv2dNative DepthToSpace SpaceToDepth LRN ExtractImagePatches")
def _images(step: Step, operand: int, axis: int) -> int | None:
    return 0 if operand == axis == 0 else None


@RULES.add("MaxPool AvgPool MaxPool3D AvgPool3D")
def _pool(step: Step, operand: int, axis: int) -> int | None:
    is_single = step.op.get_attr("ksize")[0] == step.op.get_attr("strides")[0] == 1
    return _images(step, operand, axis) if is_single else None


@RULES.add("Sum Mean Prod Max Min All Any EuclideanNorm ReduceJoin ArgMax ArgMin")
def _reduce(step: Step, operand: int, axis: int) -> int | None:
    reduced = step.axes(1, step.rank())
    if operand != 0 or reduced is None or axis in reduced:
        return None
    if not step.op.type.startswith("Arg") and step.op.get_attr("keep_dims"):
        return axis
    return axis - len({other for other in reduced if other < axis})


@RULES.add("Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll SplitV")
def _along(step: Step, operand: int, axis: int) -> int | None:
    axes = step.axes(len(step.facts) - 1, step.rank())
    return axis if operand == 0 and axes is not None and axis not in axes else None


@RULES.add("Split")
def _split(step: Step, operand: int, axis: int) -> int | None:
    axes = step.axes(0, step.rank(1))
    return axis if axes is not None and axis not in axes else None


@RULES.add("ConcatV2")
def _concatenate(step: Step, operand: int, axis: int) -> int | None:
    axes = step.axes(len(step.facts) - 1, step.op.outputs[0].shape.rank)
    return axis if axes and axis not in axes and SHARED not in step.facts[:-1] else None


def _beside_new_axis(step: Step, axis: int, new: int | None) -> int | None:
    rank = step.op.outputs[0].shape.rank
    if new is None or not rank:
        return None
    return axis + 1 if new % rank <= axis else axis


@RULES.add("Pack")
def _stack(step: Step, operand: int, axis: int) -> int | None:
    return None if SHARED in step.facts else _beside_new_axis(step, axis, step.op.get_attr("axis"))


@RULES.add("ExpandDims")
def _expand(step: Step, operand: int, axis: int) -> int | None:
    axes = step.axes(1, step.op.outputs[0].shape.rank)
    return _beside_new_axis(step, axis, axes[0]) if axes and operand == 0 else None


@RULES.add("OneHot")
def _one_hot(step: Step, operand: int, axis: int) -> int | None:
    return _beside_new_axis(step, axis, step.op.get_attr("axis")) if operand == 0 else None


@RULES.add("Squeeze Unpack")
def _remove(step: Step, operand: int, axis: int) -> int | None:
    op, rank = step.op, step.rank()
    named = op.get_attr("squeeze_dims") if op.type == "Squeeze" else [op.get_attr("axis")]
    if not named or not rank:  # a bare squeeze also removes a batch of one row
        return None
    removed = {other % rank for other in named}
    return None if axis in removed else axis - len({other for other in removed if other < axis})


@RULES.add("Transpose")
def _transpose(step: Step, operand: int, axis: int) -> int | None:
    order = step.axes(1, step.rank())
    return order.index(axis) if order and operand == 0 else None


def _entry(step: Step, operand: int, axis: int) -> object:
    entries = step.constant(operand)
    return entries[axis] if isinstance(entries, list) else None


@RULES.add("Pad PadV2 MirrorPad")
def _pad(step: Step, operand: int, axis: int) -> int | None:
    return axis if operand == 0 and _entry(step, 1, axis) == [0, 0] else None


@RULES.add("Tile")
def _tile(step: Step, operand: int, axis: int) -> int | None:
    return axis if operand == 0 and _entry(step, 1, axis) == 1 else None


@RULES.add("Slice")
def _slice(step: Step, operand: int, axis: int) -> int | None:
    is_whole = operand == 0 and _entry(step, 1, axis) == 0 and _entry(step, 2, axis) == -1
    return axis if is_whole else None


@RULES.add("StridedSlice")
def _strided_slice(step: Step, operand: int, axis: int) -> int | None:
    rank, strides = step.rank(), step.constant(3)
    if operand != 0 or rank is None or strides is None:
        return None
    has = lambda mask, index: bool(step.op.get_attr(f"{mask}_mask") >> index & 1)
    named = [i for i in range(len(strides)) if not (has("ellipsis", i) or has("new_axis", i))]
    source = result = 0
    for index, stride in enumerate(strides):
        if has("ellipsis", index):
            skipped = rank - len(named)
            if axis < source + skipped:
                break
            source, result = source + skipped, result + skipped
        elif has("new_axis", index):
            result += 1
        elif source == axis:
            is_whole = has("begin", index) and has("end", index) and stride == 1
            return result if is_whole and not has("shrink_axis", index) else None
        else:
            source += 1
            if not has("shrink_axis", index):
                result += 1
    return result + axis - source


@RULES.add("GatherV2 ResourceGather")
def _gather(step: Step, operand: int, axis: int) -> int | None:
    paired, rank = step.op.get_attr("batch_dims"), step.rank(1)
    along = step.axes(2, step.rank()) if step.op.type == "GatherV2" else [paired]
    if not along or rank is None or operand == 2:
        return None
    if paired < 0:
        paired += rank
    if axis < paired:
        return axis if all(isinstance(fact, Rows) for fact in step.facts[:2]) else None
    if operand == 1:
        return along[0] + axis - paired
    if axis == along[0]:
        return None
    return axis if axis < along[0] else axis + rank - paired - 1


@RULES.add("MatMul BatchMatMulV2 BatchMatMulV3")
def _product(step: Step, operand: int, axis: int) -> int | None:
    rank, result = step.rank(operand), step.op.outputs[0].shape.rank
    if rank is None or result is None:
        return None
    if axis < rank - 2:
        return _elementwise(step, operand, axis)
    flags = ("transpose_a", "transpose_b") if step.op.type == "MatMul" else ("adj_x", "adj_y")
    free = 1 - operand if step.op.get_attr(flags[operand]) else operand
    return result - 2 + operand if axis == rank - 2 + free else None


@RULES.add("Einsum")
def _einsum(step: Step, operand: int, axis: int) -> int | None:
    left, _, result = step.op.get_attr("equation").decode().partition("->")
    terms = left.split(",")
    letter = terms[operand][axis] if "." not in terms[operand][:axis] else None
    holders = [fact for fact, term in zip(step.facts, terms) if letter and letter in term]
    if letter is None or SHARED in holders or result.count(letter) not in (1, 3):
        return None
    place = result.index(letter)
    if "." in result[:place] or (letter == "." and len(holders) > 1):
        return None
    if letter == ".":  # the first of the axes that the dots stand for, if they stand for any
        return place if (step.rank(operand) or 0) > len(terms[operand]) - 3 else None
    return place if terms[operand].count(letter) == 1 else None
