"""Sums, products, quotients, powers and rounding."""

from typing import Any

import numpy as np
import tensorflow as tf
from jax import lax

from jax2tf._base.dtypes import to_tf
from jax2tf._compat.tensorflow.grappler import pin

from ..emit import BOOL, HALF, Context, Declined, pointwise, pointwise_table
from ..emit.tensors import (
    apart,
    as_signed,
    copy_sign,
    horner,
    in_double,
    inverse_of_root,
    is_all_zeros,
    like,
    made_by,
    reinterpret,
    shield,
)
from ..ir import Dim, DType, is_static

_SUMS = ("AddV2", "Sub")
_PRODUCTS = ("Mul", "RealDiv")


pointwise_table(
    {
        "abs": lambda x: x if x.dtype.is_unsigned else tf.abs(x),
        "floor": tf.floor,
        "ceil": tf.math.ceil,
        "one_minus_square": lambda x: (1 - x) * (1 + x),  # 1 - x*x would cancel near 1
    }
)
pointwise_table({"cbrt": lambda x: copy_sign(tf.pow(tf.abs(x), 1 / 3), x)}, widen=HALF)


def _operands(op_types: tuple[str, ...], *operands: tf.Tensor) -> list[tf.Tensor]:
    """Operands that Grappler won't regroup with the op that reads them."""
    return [x if x.dtype.is_integer else shield(x, *op_types) for x in operands]


def _is_all(value: np.ndarray | None, magnitude: float) -> bool:
    return value is not None and value.size > 0 and bool(np.all(np.abs(value) == magnitude))


@pointwise("neg")
def _negate(ctx: Context, x: tf.Tensor) -> tf.Tensor:
    if x.dtype.is_floating and ctx.target.assumes_finite:  # XNNPACK subtracts from 0, and loses -0
        return x * -1
    return reinterpret(-as_signed(x), x.dtype) if x.dtype.is_unsigned else -x


@pointwise("add", "add_any", widen=BOOL)
def _add(ctx: Context, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    products = made_by(x, *_PRODUCTS) and made_by(y, *_PRODUCTS)
    if products and {t.name for t in x.op.inputs} & {t.name for t in y.op.inputs}:
        y = apart(y)  # or Grappler would factor a*b + a*c
    return tf.add(*_operands(_SUMS, x, y))


@pointwise("sub")
def _subtract(ctx: Context, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    if y.dtype.is_floating and is_all_zeros(ctx.constant(0)):
        # Grappler would make this -y, which is -0 where 0 - 0 is +0.
        return tf.where(tf.equal(y, 0), x, -y)
    return tf.subtract(*_operands((*_SUMS, "Exp"), x, y))


@pointwise("mul", widen=BOOL)
def _multiply(ctx: Context, x: tf.Tensor, y: tf.Tensor, *, out_dtype: DType = None) -> tf.Tensor:
    x, y = (tf.cast(operand, to_tf(ctx.out_aval.dtype)) for operand in (x, y))
    for factor, other in ((ctx.constant(0), y), (ctx.constant(1), x)):
        if not x.dtype.is_integer and _is_all(factor, 0):
            return _times_zero(other, factor)
    return tf.multiply(*_operands(_PRODUCTS, x, y))


def _times_zero(x: tf.Tensor, signs: Any) -> tf.Tensor:
    """`x` times zeros with these signs. Grappler would fold that to 0, and lose NaN."""
    return pin(pin(x - x) * x) * like(x, np.copysign(1, np.real(signs).astype(float)))


@pointwise("div")
def _divide(ctx: Context, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    if x.dtype.is_integer:
        return _integer_quotient(ctx, x, y)
    if x.dtype.is_floating and _is_all(ctx.constant(1), np.inf):
        return _times_zero(x, ctx.constant(1))
    if ctx.target.assumes_finite and made_by(y, "Sqrt"):
        return x * inverse_of_root(y)
    return tf.realdiv(*_operands((*_PRODUCTS, "Sqrt"), x, y))


def _integer_quotient(ctx: Context, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Rounds towards zero. In JAX, x / 0 is all ones and MIN / -1 wraps; TensorFlow would fail."""
    if x.dtype.size > 4 and not ctx.target.has_wide_division:
        raise Declined(f"{ctx.target.runtime} can't divide uint32 or 64-bit integers")
    divisor = ctx.constant(1)
    if divisor is not None and np.all(divisor > 0):
        return tf.raw_ops.Div(x=x, y=y)
    by_zero = special = tf.equal(y, 0)
    if not x.dtype.is_unsigned:
        special |= tf.equal(x, x.dtype.min) & tf.equal(y, -1)
    return tf.where(by_zero, like(x, -1), tf.raw_ops.Div(x=x, y=tf.where(special, like(y, 1), y)))


@pointwise("rem", widen=HALF)
def _remainder(ctx: Context, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    if x.dtype.is_integer and (ctx.target.has_wide_division or x.dtype != tf.int64):
        return x - _integer_quotient(ctx, x, y) * y
    # FloorMod is the one remainder that every runtime has. On magnitudes it truncates.
    if x.dtype.is_floating:
        return tf.math.floormod(tf.abs(x), tf.abs(y)) * _sign(ctx, x)
    by_zero = tf.equal(y, 0)
    size = tf.math.floormod(tf.maximum(x, -x), tf.where(by_zero, like(y, 1), tf.maximum(y, -y)))
    return tf.where(by_zero, x, tf.where(x < 0, -size, size))


@pointwise("sign")
def _sign(ctx: Context, x: tf.Tensor) -> tf.Tensor:
    if x.dtype.is_unsigned:
        return tf.minimum(x, 1)
    if x.dtype.is_floating:  # -0 and NaN are their own signs
        return tf.where(tf.abs(x) > 0, tf.sign(x), x)
    return tf.sign(x)


@pointwise("square", widen=BOOL)
def _square(ctx: Context, x: tf.Tensor) -> tf.Tensor:
    return x * x if x.dtype.is_integer and not ctx.target.has_all_dtypes else tf.square(x)


@pointwise("integer_pow", widen=HALF)
def _integer_power(ctx: Context, x: tf.Tensor, *, y: Dim) -> tf.Tensor:
    if not is_static(y):
        return tf.pow(x, tf.cast(ctx.size(y), x.dtype))
    if y == 0:
        return tf.ones_like(x)
    if y < 0:
        return like(x, 1) / pin(_integer_power(ctx, x, y=-y))
    if y == 1:
        return x
    even = _integer_power(ctx, _square(ctx, x), y=y // 2)
    return tf.multiply(*_operands(_PRODUCTS, x, even)) if y % 2 else even


@pointwise("pow", widen=HALF)
def _power(ctx: Context, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    y = tf.cast(y, x.dtype)
    if x.dtype.is_complex:
        at_zero = tf.cast(tf.equal(y, 0), x.dtype)
        defined = tf.equal(y, 0) | (tf.equal(x, 0) & (tf.math.real(y) > 0))
        return tf.where(defined, at_zero, tf.pow(x, y))
    exponent = ctx.constant(1)
    if x.dtype.is_floating and exponent is not None and _is_all(exponent, 0.5):
        # Optimizers take a square root, which differs from a power at -0 and -inf.
        x = tf.where(tf.equal(x, -np.inf), like(x, np.inf), x)
        if ctx.target.assumes_finite and np.all(exponent < 0):
            return 1 / tf.abs(tf.pow(x, -y))
        return tf.abs(tf.pow(x, y))
    return tf.pow(x, y)


@pointwise("fma", "fmuladd", widen=HALF)
def _fused_multiply_add(ctx: Context, x: tf.Tensor, y: tf.Tensor, z: tf.Tensor) -> tf.Tensor:
    if x.dtype == tf.float32 and ctx.target.has_all_dtypes:  # the product is exact in float64
        return in_double(lambda x, y, z: x * y + z, x, y, z)
    return x * y + z


@pointwise("polynomial", widen=HALF)
def _polynomial(
    ctx: Context, x: tf.Tensor, *coefficients: tf.Tensor, unroll: int | None = None
) -> tf.Tensor:
    total = horner(x, coefficients[::-1])
    return total if len(coefficients) > 1 else total + tf.zeros_like(x)


@pointwise("round", widen=HALF)
def _round(ctx: Context, x: tf.Tensor, *, rounding_method: lax.RoundingMethod) -> tf.Tensor:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return tf.math.rint(x) if ctx.target.has_rare_ops else tf.round(x)
    size = tf.abs(x)
    whole = tf.floor(size)
    return (whole + tf.cast(size - whole >= 0.5, x.dtype)) * _sign(ctx, x)
