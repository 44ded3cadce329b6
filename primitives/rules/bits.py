"""Logic, bit operations and shifts.

TFLite has only xor and a right shift, on up to 32 bits. The rest is made from those and from
int32 arithmetic, which wraps around.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import tensorflow as tf

from ..emit import Context, Declined, pointwise, rule
from ..emit.emulation import is_storage_only
from ..emit.tensors import Binary, as_signed, as_unsigned, like, made_by, reinterpret, shield

_ORDERS = ("Less", "LessEqual", "Greater", "GreaterEqual")


def _in_int32(ctx: Context, op: Binary, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    if x.dtype.size > 4:
        raise Declined(f"{ctx.target.runtime} has no bit operations on 64-bit integers")
    if x.dtype.size == 4:
        return reinterpret(op(as_signed(x), as_signed(y)), x.dtype)
    return tf.cast(op(tf.cast(x, tf.int32), tf.cast(y, tf.int32)), x.dtype)


def _bitwise(ctx: Context, op: Binary, from_xor: Binary, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    if ctx.target.has_bit_ops and not is_storage_only(x.dtype):
        return op(x, y)
    return _in_int32(ctx, from_xor, x, y)


def _and_from_xor(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    # a + b - (a ^ b) is 2 * (a & b). Halving first keeps the top bit.
    a, b = tf.bitwise.right_shift(x, 1), tf.bitwise.right_shift(y, 1)
    return a + b - tf.bitwise.bitwise_xor(a, b) + (x - a - a) * (y - b - b)


@rule("and", elementwise=True)
def _and(ctx: Context, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    if x.dtype == tf.bool:
        return tf.logical_and(x, y)
    if (mask := ctx.constant(1)) is not None and mask.ndim == 0 and ~mask == 0:
        return x  # as in making a PRNG key, which should convert to TFLite from any graph
    return _bitwise(ctx, tf.bitwise.bitwise_and, _and_from_xor, x, y)


def _fills_shifted_bits(x: tf.Tensor, mask: np.ndarray | None) -> bool:
    """Whether `mask` has only bits that a shift cleared in `x`, as in `jax.random.uniform`."""
    if mask is None or x.dtype != tf.uint32 or not made_by(x, "RightShift"):
        return False
    amount = tf.get_static_value(x.op.inputs[1])
    return amount is not None and not np.any(mask & (np.uint32(0xFFFFFFFF) >> amount))


@rule("or", elementwise=True)
def _or(ctx: Context, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    if x.dtype == tf.bool:
        return tf.logical_or(x, y)
    if _fills_shifted_bits(x, ctx.constant(1)):
        return tf.bitwise.bitwise_xor(x, y)
    return _bitwise(ctx, tf.bitwise.bitwise_or, lambda a, b: a + b - _and_from_xor(a, b), x, y)


@rule("xor", elementwise=True)
def _xor(ctx: Context, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    if x.dtype == tf.bool:
        return tf.not_equal(x, y)
    return _bitwise(ctx, tf.bitwise.bitwise_xor, tf.bitwise.bitwise_xor, x, y)


@pointwise("not")
def _not(ctx: Context, x: tf.Tensor) -> tf.Tensor:
    if x.dtype == tf.bool:
        # Optimizers turn `not (a < b)` into `a >= b`, which differs at NaN.
        if ctx.target.assumes_finite and made_by(x, *_ORDERS) and x.op.inputs[0].dtype.is_floating:
            return tf.equal(x, False)
        return tf.logical_not(shield(x, *_ORDERS))
    return like(x, -1) - x


def _width(x: tf.Tensor) -> int:
    if is_storage_only(x.dtype):
        raise Declined(f"TensorFlow can't read the bits of {x.dtype.name}")
    return 8 * x.dtype.size


def _shift(
    ctx: Context, shift: Binary, x: tf.Tensor, amount: tf.Tensor, *, saturate: bool = False
) -> tf.Tensor:
    """JAX shifts every bit out when the amount is negative or too wide; TensorFlow clips it."""
    width, known = _width(x), ctx.constant(1)
    if known is not None and np.all((known >= 0) & (known < width)):
        return shift(x, amount)
    count = tf.cast(amount, tf.int32) if width < 32 else as_signed(amount)
    fits = (count >= 0) & (count < width)
    shifted = shift(x, tf.cast(tf.where(fits, count, width - 1), x.dtype))
    if saturate:
        return shifted
    if ctx.target.has_all_dtypes:
        return tf.where(fits, shifted, like(x, 0))
    return _in_int32(ctx, functools.partial(tf.where, fits), shifted, like(x, 0))


def _times_power_of_two(x: tf.Tensor, amount: tf.Tensor) -> tf.Tensor:
    return x * tf.gather((1 << np.arange(32)).astype(np.int32), amount)


@rule("shift_left", elementwise=True)
def _shift_left(ctx: Context, x: tf.Tensor, amount: tf.Tensor) -> tf.Tensor:
    if not ctx.target.has_bit_ops:
        return _shift(ctx, lambda x, n: _in_int32(ctx, _times_power_of_two, x, n), x, amount)
    if not ctx.target.has_bitcast:
        return _shift(ctx, _viewed(as_unsigned, tf.bitwise.left_shift), x, amount)
    return _shift(ctx, tf.bitwise.left_shift, x, amount)


def _viewed(view: Callable[[tf.Tensor], tf.Tensor], shift: Binary) -> Binary:
    return lambda x, amount: reinterpret(shift(view(x), view(amount)), x.dtype)


# TensorFlow's right shift copies the sign bit of signed types only.
_with_zeros = _viewed(as_unsigned, tf.bitwise.right_shift)
_with_sign = _viewed(as_signed, tf.bitwise.right_shift)


def _with_sign_from_zeros(x: tf.Tensor, amount: tf.Tensor) -> tf.Tensor:
    """Inverts a negative number before and after the shift."""
    mask = reinterpret(0 - as_signed(_with_zeros(x, like(x, _width(x) - 1))), x.dtype)
    return tf.bitwise.bitwise_xor(_with_zeros(tf.bitwise.bitwise_xor(x, mask), amount), mask)


@rule("shift_right_logical", elementwise=True)
def _shift_right_logical(ctx: Context, x: tf.Tensor, amount: tf.Tensor) -> tf.Tensor:
    return _shift(ctx, _with_zeros, x, amount)


@rule("shift_right_arithmetic", elementwise=True)
def _shift_right_arithmetic(ctx: Context, x: tf.Tensor, amount: tf.Tensor) -> tf.Tensor:
    shift = _with_sign if ctx.target.has_bitcast else _with_sign_from_zeros
    return _shift(ctx, shift, x, amount, saturate=True)


@rule("population_count", elementwise=True)
def _population_count(ctx: Context, x: tf.Tensor) -> tf.Tensor:
    _width(x)
    return tf.cast(tf.raw_ops.PopulationCount(x=x), x.dtype)


@rule("clz", elementwise=True)
def _count_leading_zeros(ctx: Context, x: tf.Tensor) -> tf.Tensor:
    width, smeared = _width(x), as_unsigned(x)
    for step in range(width.bit_length() - 1):  # sets every bit below the highest
        smeared |= tf.bitwise.right_shift(smeared, 1 << step)
    return width - tf.cast(tf.raw_ops.PopulationCount(x=smeared), x.dtype)


@rule("mulhi", elementwise=True)
def _multiply_high(ctx: Context, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    width = _width(x)
    if width == 64:
        return ctx.lower(_multiply_high_64, x, y)
    product = tf.cast(x, tf.int64) * tf.cast(y, tf.int64)
    if width == 32:
        return tf.bitcast(product, x.dtype)[..., 1]
    return tf.cast(tf.cast(product, tf.int32) // (1 << width), x.dtype)


def _multiply_high_64(x: jnp.ndarray, y: jnp.ndarray) -> jnp.ndarray:
    """Long multiplication with 32-bit digits. The top digits carry the signs."""
    mask = 0xFFFFFFFF
    carry = ((x & mask).astype(np.uint64) * (y & mask).astype(np.uint64) >> 32).astype(x.dtype)
    first = (x >> 32) * (y & mask) + carry
    second = (x & mask) * (y >> 32) + (first & mask)
    return (x >> 32) * (y >> 32) + (first >> 32) + (second >> 32)
