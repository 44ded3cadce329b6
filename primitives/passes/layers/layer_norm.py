"""(x - mean(x)) / sqrt(var(x) + eps) * scale + offset, over the last axis -> one kernel.

The variance may be mean((x - m)^2) or mean(x^2) - m^2, and the rest may be multiplied out in any
order. Grappler fuses only Keras's spelling, a batch norm with one channel for each row.
"""

import functools
import math

import numpy as np
import tensorflow as tf

from jax2tf._compat.tensorflow.grappler import pin

from ...emit.context import Context
from ...emit.executor import compiled_flag
from ...emit.registry import rule
from ...emit.sums import MAX_IN_LANES
from ...ir.algebra import ancestors, equal, expand, term
from ...ir.cost import is_small
from ...ir.editor import Editor, producer, scalar_of
from ...ir.graph import Node, Value, constant

_WORTH_A_KERNEL = 2**17  # elements; below this, a few small ops finish before oneDNN has started


def layer_norm(edit: Editor, node: Node) -> Value | None:
    if node.op not in ("mul", "div", "add", "sub") or node.output.dtype != "float32":
        return None
    for root in ancestors(node.output):
        if root.node and root.op in ("rsqrt", "sqrt") and (found := _moments(root.node.inputs[0])):
            x, mean, epsilon = found
            affine = _scale_and_offset(node.output, x, mean, root)
            suits = not is_small(x.shape) and x.shape[-1] <= MAX_IN_LANES
            if affine is not None and x.shape == node.output.shape and suits:
                return _build(edit, x, *affine, epsilon)
    return None


def absorb_affine(edit: Editor, node: Node) -> Value | None:
    """Takes in a scale, and then an offset, that are applied to a finished norm."""
    if node.op not in ("mul", "add"):
        return None
    for y, other in (node.inputs, node.inputs[::-1]):
        norm = producer(y, "fused.layer_norm")
        if norm and _is_per_feature(other, y) and other.dtype == node.output.dtype:
            x, scale, offset = norm.inputs
            feature = edit.reshape(other, scale.shape)
            if _is_all(offset, 0) and node.op == "add":
                return edit.copy(norm, [x, scale, feature], x.shape)
            if _is_all(offset, 0) and _is_all(scale, 1):
                return edit.copy(norm, [x, feature, offset], x.shape)
    return None


def flatten_rows(edit: Editor, node: Node) -> Value | None:
    if node.op != "fused.layer_norm" or node.output.ndim == 2:
        return None
    x, *affine = node.inputs
    rows = edit.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    return edit.reshape(edit.copy(node, [rows, *affine], rows.shape), x.shape)


def _moments(shifted: Value) -> tuple[Value, Value, float] | None:
    """x, its mean and eps, if `shifted` is var(x) + eps."""
    if not (addition := producer(shifted, "add")):
        return None
    variance, epsilon = sorted(addition.inputs, key=lambda value: value.constant is not None)
    if scalar_of(epsilon) is None or not scalar_of(epsilon) > 0:
        return None
    if (floor := producer(variance, "fused.clip")) and floor.params == {"low": 0, "high": math.inf}:
        variance = floor.inputs[0]
    means = [value for value in ancestors(variance) if _row_mean_of(value)]
    for second in means:
        squares = _row_mean_of(second)
        assert squares is not None
        for m in (*means, *ancestors(squares)):
            if not (x := _row_mean_of(m)):
                continue
            found = expand(squares, {x, m})
            centred = {term(x, x): 1, term(x, m): -2, term(m, m): 1}
            if (variance is second and equal(found, centred)) or (
                equal(found, {term(x, x): 1})
                and equal(expand(variance, {second, m}), {term(second): 1, term(m, m): -1})
            ):
                return x, m, scalar_of(epsilon)
    return None


def _row_mean_of(value: Value) -> Value | None:
    node = producer(value, "fused.mean")
    return node.inputs[0] if node and node.params["axes"] == (value.ndim - 1,) else None


def _scale_and_offset(
    y: Value, x: Value, mean: Value, root: Value
) -> tuple[Value | None, Value | None] | None:
    """The g and b, each optional, for which y = (x - mean) / deviation * g + b."""
    found = expand(y, {x, mean, root})
    inverse = {(root, 1 if root.op == "rsqrt" else -1)}
    others = {value for t in found for value, _ in t} - {x, mean, root}
    if len(others) > 2 or not all(_is_per_feature(value, x) for value in others):
        return None
    for scale in (None, *others):
        offsets = others - {scale}
        factor = inverse | (term(scale) if scale else set())
        wanted = {term(x) | factor: 1, term(mean) | factor: -1} | {term(b): 1 for b in offsets}
        if len(offsets) < 2 and equal(found, wanted):
            return scale, next(iter(offsets), None)
    return None


def _is_per_feature(value: Value, x: Value) -> bool:
    return value.shape == (*[1] * (x.ndim - 1), x.shape[-1])


def _is_all(value: Value, number: float) -> bool:
    return value.constant is not None and bool((value.constant == number).all())


def _build(
    edit: Editor, x: Value, scale: Value | None, offset: Value | None, epsilon: float
) -> Value:
    features = x.shape[-1:]
    affine = [
        edit.reshape(given, features) if given else constant(np.full(features, default, x.dtype))
        for given, default in ((scale, 1), (offset, 0))
    ]
    return edit.fused("fused.layer_norm", [x, *affine], epsilon=epsilon)


@rule("fused.layer_norm")
def _layer_norm(
    ctx: Context, x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, *, epsilon: float
) -> tf.Tensor:
    # XLA's batch norm takes mean(x^2) - mean(x)^2, which cancels unless the mean is small.
    if ctx.portable:
        return _fused(x - tf.reduce_mean(x, -1, keepdims=True), scale, offset, epsilon)
    fused, stepwise = (functools.partial(f, x, scale, offset, epsilon) for f in (_fused, _stepwise))
    pays = ctx.size(math.prod(ctx.out_aval.shape[:-1])) > _WORTH_A_KERNEL // ctx.out_aval.shape[-1]
    if not tf.is_tensor(pays) and not pays:
        return stepwise()
    return tf.cond(tf.equal(compiled_flag(), 0) & pays, fused, stepwise)


def _stepwise(x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, epsilon: float) -> tf.Tensor:
    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
    # An outer product is several times faster than broadcasting a column.
    factors = tf.matmul(tf.math.rsqrt(variance + epsilon), tf.reshape(scale, [1, -1]))
    return centred * factors + offset


def _fused(x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, epsilon: float) -> tf.Tensor:
    # Grappler would fold reshapes, known sizes, ones and zeros away before it seeks the pattern.
    shape = tf.shape(x)
    x, rows, scale, offset = (pin(tf.identity(t)) for t in (x, shape[:1], scale, offset))
    normalized, *_ = tf.raw_ops.FusedBatchNormV3(
        x=tf.reshape(x, [1, -1, x.shape[-1], 1]),
        scale=tf.fill(rows, 1.0),
        offset=tf.fill(rows, 0.0),
        mean=tf.constant([]),
        variance=tf.constant([]),
        epsilon=epsilon,
        data_format="NCHW",
    )
    return tf.reshape(normalized, shape) * scale + offset


PATTERNS = (absorb_affine, layer_norm)
