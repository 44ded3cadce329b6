"""Exponentials, logarithms and trigonometry."""

import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from jax2tf._compat.tensorflow.grappler import pin

from ..emit import HALF, Context, Declined, pointwise, pointwise_table
from ..emit.tensors import copy_sign, inverse_of_root, like, shield

type Unary = Callable[[tf.Tensor], tf.Tensor]

_ONE_TO_ONE: dict[str, Unary] = {
    "exp": tf.exp,
    "expm1": tf.math.expm1,
    "log": lambda x: tf.math.log(shield(x, "AddV2", "Softmax")),
    "log1p": tf.math.log1p,
    "sqrt": tf.sqrt,
    "rsqrt": tf.math.rsqrt,
    "sin": tf.sin,
    "cos": tf.cos,
    "tan": tf.tan,
    "asin": tf.asin,
    "acos": tf.acos,
    "atan": tf.atan,
    "sinh": tf.sinh,
    "cosh": tf.cosh,
    "tanh": tf.tanh,
    "asinh": tf.asinh,
    "acosh": tf.acosh,
    "atanh": tf.atanh,
    "logistic": tf.sigmoid,
}


def _basic_log(x: tf.Tensor) -> tf.Tensor:
    """XNNPACK's logarithm reads infinity and NaN as the largest floats."""
    return tf.where(x < np.inf, tf.math.log(x), x)


def _is_far_from_zero(x: tf.Tensor, limit: float) -> tf.Tensor:
    """Whether four terms of a series would be less accurate than the plain formula."""
    return tf.abs(x) >= (1e-3 if x.dtype == tf.float64 else limit)


def _basic_log1p(x: tf.Tensor) -> tf.Tensor:
    series = x * (1 - x * (1 / 2 - x * (1 / 3 - x / 4)))
    return tf.where(_is_far_from_zero(x, 0.02), _basic_log(1 + x), series)


def _basic_expm1(x: tf.Tensor) -> tf.Tensor:
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x / 24)))
    return tf.where(_is_far_from_zero(x, 0.05), tf.exp(x) - 1, series)


def _log_of_double_if_large(x: tf.Tensor, otherwise: tf.Tensor) -> tf.Tensor:
    return tf.where(x > 1e4, _basic_log(x) + math.log(2), otherwise)


def _basic_asinh(x: tf.Tensor) -> tf.Tensor:
    size = tf.abs(x)
    moderate = _basic_log1p(size + x * x / (1 + tf.sqrt(1 + x * x)))
    return copy_sign(_log_of_double_if_large(size, moderate), x)


def _basic_acosh(x: tf.Tensor) -> tf.Tensor:
    return _log_of_double_if_large(x, _basic_log1p(x - 1 + tf.sqrt(x - 1) * tf.sqrt(x + 1)))


# For a target that has none of these, or only a form that loses all digits near zero.
_FROM_BASICS: dict[str, Unary] = {
    "expm1": _basic_expm1,
    "log1p": _basic_log1p,
    "tan": lambda x: tf.sin(x) / tf.cos(x),
    "sinh": lambda x: (_basic_expm1(x) - _basic_expm1(-x)) / 2,
    "cosh": lambda x: (tf.exp(x) + tf.exp(-x)) / 2,
    "asinh": _basic_asinh,
    "acosh": _basic_acosh,
    "atanh": lambda x: (_basic_log1p(x) - _basic_log1p(-x)) / 2,
}
_FROM_ATAN2: dict[str, Unary] = {
    "asin": lambda x: _angle(x, tf.sqrt((1 - x) * (1 + x))),
    "acos": lambda x: _angle(tf.sqrt((1 - x) * (1 + x)), x),
    "atan": lambda x: _angle(x, like(x, 1)),
}


def _above_the_cut(z: tf.Tensor) -> tf.Tensor:
    """JAX takes an imaginary part of -0 for +0 here, where TensorFlow crosses the branch cut."""
    imaginary = tf.math.imag(z)
    return tf.complex(
        tf.math.real(z), tf.where(tf.equal(imaginary, 0), like(imaginary, 0), imaginary)
    )


def _complex_log(z: tf.Tensor) -> tf.Tensor:
    """TensorFlow's op squares the parts, and gives NaN where that overflows or underflows."""
    size = tf.abs(z)
    plain = tf.complex(tf.math.log(size), tf.math.angle(z))
    return tf.where((size > 0.5) & (size < 2), tf.math.log(z), plain)


_FOR_COMPLEX: dict[str, Unary] = {
    "log": _complex_log,
    "log1p": lambda z: tf.where(tf.abs(z) < 0.5, tf.math.log1p(z), _complex_log(pin(1 + z))),
    "sqrt": lambda z: tf.sqrt(_above_the_cut(z)),
    "rsqrt": lambda z: tf.where(tf.equal(z, 0), tf.math.rsqrt(z), 1 / pin(tf.sqrt(z))),
    "acosh": lambda z: tf.acosh(_above_the_cut(z)),
}


def _unary(name: str, ctx: Context, x: tf.Tensor) -> tf.Tensor:
    if x.dtype.is_complex and not ctx.target.has_math_library:
        raise Declined(f"{ctx.target.runtime} has no {name} of complex numbers")
    if x.dtype.is_complex and name in _FOR_COMPLEX:
        return _FOR_COMPLEX[name](x)
    if name == "log" and ctx.target.assumes_finite:
        return _basic_log(x)
    if name == "rsqrt" and ctx.target.assumes_finite:
        return inverse_of_root(tf.sqrt(x))
    if name in _FROM_BASICS and not ctx.target.has_math_library:
        return _FROM_BASICS[name](x)
    if name in _FROM_ATAN2 and ctx.target.has_atan2 and not ctx.target.has_math_library:
        return _FROM_ATAN2[name](x)
    return _ONE_TO_ONE[name](x)


for _name in _ONE_TO_ONE:
    pointwise(_name)(functools.partial(_unary, _name))

log1p = functools.partial(_unary, "log1p")


def _angle(y: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """atan2 for TFLite, whose op doesn't broadcast."""
    shape = tf.broadcast_dynamic_shape(tf.shape(y), tf.shape(x))
    return tf.atan2(tf.broadcast_to(y, shape), tf.broadcast_to(x, shape))


def _angle_from_atan(y: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    height, width = tf.abs(y), tf.abs(x)
    # Two zeros or two infinities have no quotient.
    slope = tf.where(tf.equal(height, width), tf.sign(height), height / width)
    acute = tf.atan(slope)
    return copy_sign(tf.where(x + 1 / x < 0, np.pi - acute, acute), y)


@pointwise("atan2")
def _atan2(ctx: Context, y: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    if x.dtype.is_complex:
        return -1j * tf.math.log((x + 1j * y) / tf.sqrt(x * x + y * y))
    if not ctx.target.has_atan2:
        return _angle_from_atan(y, x)
    return tf.atan2(y, x) if ctx.target.has_math_library else _angle(y, x)


@pointwise("exp2", widen=HALF)
def _exp2(ctx: Context, x: tf.Tensor) -> tf.Tensor:
    return tf.exp(x * math.log(2)) if x.dtype.is_complex else tf.pow(like(x, 2), x)


@pointwise("exp2m1", widen=HALF)
def _exp2_minus_one(ctx: Context, x: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.abs(x) < 1, _unary("expm1", ctx, x * math.log(2)), _exp2(ctx, x) - 1)


@pointwise("log2", widen=HALF)
def _log2(ctx: Context, x: tf.Tensor) -> tf.Tensor:
    rough = _unary("log", ctx, x) * math.log2(math.e)
    if x.dtype.is_complex:
        return rough
    whole = tf.round(rough)  # powers of two must come out exact
    return tf.where(tf.equal(_exp2(ctx, whole), x), whole, rough)


@pointwise("log2p1", widen=HALF)
def _log2_of_one_plus(ctx: Context, x: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.abs(x) < 0.5, log1p(ctx, x) * math.log2(math.e), _log2(ctx, 1 + x))


# The functions of half turns reduce their argument exactly, so that zeros and poles stay put.


def _sin_of_half_turns(x: tf.Tensor) -> tf.Tensor:
    turn = tf.math.floormod(tf.abs(x), 2)
    nearest = tf.where(turn < 0.5, turn, tf.where(turn < 1.5, 1 - turn, turn - 2))
    return tf.sin(np.pi * nearest) * copy_sign(like(x, 1), x)


def _cos_of_half_turns(x: tf.Tensor) -> tf.Tensor:
    turn = tf.math.floormod(tf.abs(x), 2)
    return tf.sin(np.pi * tf.where(turn < 1, 0.5 - turn, turn - 1.5))


pointwise_table(
    {
        "sinpi": _sin_of_half_turns,
        "cospi": _cos_of_half_turns,
        "tanpi": lambda x: _sin_of_half_turns(x) / _cos_of_half_turns(x),
    },
    widen=HALF,
)


def _in_half_turns(
    angle: Callable[..., tf.Tensor], ctx: Context, *operands: tf.Tensor
) -> tf.Tensor:
    return angle(ctx, *operands) / np.pi


pointwise("atan2pi", widen=HALF)(functools.partial(_in_half_turns, _atan2))
for _name in ("asin", "acos", "atan"):
    _radians = functools.partial(_unary, _name)
    pointwise(f"{_name}pi", widen=HALF)(functools.partial(_in_half_turns, _radians))
