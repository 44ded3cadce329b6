"""Comparisons, and the choices made with them: select, max, min and clamp."""

import functools

import numpy as np
import tensorflow as tf

from jax2tf._base.dtypes import is_key

from ..emit import BOOL, Context, pointwise, pointwise_table, rule
from ..emit.tensors import Binary, as_signed, broadcast, is_all_zeros, like, nan_where


@pointwise("eq")
def _equal(ctx: Context, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    if is_key(ctx.in_avals[0].dtype):
        return tf.reduce_all(tf.equal(as_signed(x), as_signed(y)), axis=-1)
    return tf.equal(x, y)


@pointwise("ne")
def _not_equal(ctx: Context, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return ~_equal(ctx, x, y) if is_key(ctx.in_avals[0].dtype) else tf.not_equal(x, y)


def _ordered(compare: Binary, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Compares numbers; complex ones by their real parts first."""
    if x.dtype == tf.bool:  # TFLite's converter fails on a cast that is compared with 0
        return compare(tf.where(x, 1, 0), tf.where(y, 1, 0))
    if not x.dtype.is_complex:
        return compare(x, y)
    real, imaginary = (tf.math.real(x), tf.math.real(y)), (tf.math.imag(x), tf.math.imag(y))
    return tf.where(tf.equal(*real), compare(*imaginary), compare(*real))


def _totally_ordered(compare: Binary, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return compare(_total_order(x), _total_order(y))


def _total_order(x: tf.Tensor) -> tf.Tensor:
    """Integers that are ordered as -NaN < -inf < -0 < +0 < +inf < +NaN."""
    if not x.dtype.is_floating:
        return tf.cast(x, tf.int32) if x.dtype == tf.bool else x
    bits = as_signed(x)
    return tf.where(bits < 0, like(bits, bits.dtype.max) - bits, bits)


pointwise_table(
    {
        "lt": functools.partial(_ordered, tf.less),
        "le": functools.partial(_ordered, tf.less_equal),
        "gt": functools.partial(_ordered, tf.greater),
        "ge": functools.partial(_ordered, tf.greater_equal),
        "lt_to": functools.partial(_totally_ordered, tf.less),
        "le_to": functools.partial(_totally_ordered, tf.less_equal),
        "eq_to": functools.partial(_totally_ordered, tf.equal),
        "is_finite": lambda x: tf.abs(x) < np.inf,  # TFLite and ONNX have no IsFinite
    }
)


@pointwise("select_n")
def _select(ctx: Context, which: tf.Tensor, *cases: tf.Tensor) -> tf.Tensor:
    if len(cases) == 1:
        return broadcast(ctx, cases[0], ctx.in_avals[1].shape, ctx.out_aval.shape)
    if which.dtype == tf.bool:
        return tf.where(which, cases[1], cases[0])
    chosen = cases[0]
    for index, case in enumerate(cases[1:], start=1):
        chosen = tf.where(which >= index, case, chosen)
    return chosen


@pointwise("max", widen=BOOL)
def _max(ctx: Context, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return _extreme(ctx, x, y, ctx.constant(0), ctx.constant(1), largest=True)


@pointwise("min", widen=BOOL)
def _min(ctx: Context, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return _extreme(ctx, x, y, ctx.constant(0), ctx.constant(1), largest=False)


@pointwise("clamp", widen=BOOL)
def _clamp(ctx: Context, low: tf.Tensor, x: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
    raised = _extreme(ctx, x, low, None, ctx.constant(0), largest=True)
    return _extreme(ctx, raised, high, None, ctx.constant(2), largest=False)


def _extreme(
    ctx: Context,
    x: tf.Tensor,
    y: tf.Tensor,
    known_x: np.ndarray | None,
    known_y: np.ndarray | None,
    *,
    largest: bool,
) -> tf.Tensor:
    """The larger or the smaller number. NaN wins, and +0 is larger than -0."""
    pick, beats = (tf.maximum, tf.greater) if largest else (tf.minimum, tf.less)
    if x.dtype.is_complex:
        return tf.where(_ordered(beats, x, y), x, y)
    if x.dtype.is_integer:
        return pick(x, y)
    if ctx.target.maximum_drops_nan:
        return tf.where(beats(x, y) | tf.not_equal(x, x), x, y)
    if known_x is not None:
        x, y, known_y = y, x, known_x
    if known_y is not None and np.all(np.abs(known_y) > 0):
        return pick(x, y)
    # Between two zeros, TensorFlow's op picks either. Under XLA, it drops a NaN in `y`.
    if not is_all_zeros(known_y):
        wins_tie = tf.equal(x, y) & beats(tf.math.reciprocal(x), 0)
        return tf.where(beats(x, y) | wins_tie | tf.math.is_nan(x), x, y)
    return tf.abs(pick(x, y)) if largest else tf.where(x > y, y, x)


@rule("nextafter", elementwise=True)
def _next_after(ctx: Context, x: tf.Tensor, towards: tf.Tensor) -> tf.Tensor:
    # Neighbouring floats have neighbouring bits. Comparing those keeps subnormals apart.
    bits, start, goal = as_signed(x), _total_order(x), _total_order(towards)
    sign_bit = like(bits, bits.dtype.min)
    is_zero, wants_zero = (tf.equal(as_signed(v) * 2, 0) for v in (x, towards))
    step = tf.where(tf.equal(start < goal, bits < 0), bits - 1, bits + 1)
    step = tf.where(is_zero, tf.where(goal < 0, sign_bit + 1, like(bits, 1)), step)
    arrived = tf.equal(start, goal) | (is_zero & wants_zero)
    result = tf.bitcast(tf.where(arrived, as_signed(towards), step), x.dtype)
    return nan_where(tf.math.is_nan(x) | tf.math.is_nan(towards), result)
