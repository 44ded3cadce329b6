"""Changes of type, and the parts of complex numbers."""

import jax.numpy as jnp
import numpy as np
import tensorflow as tf

from jax2tf._base.dtypes import to_tf

from ..emit import Context, Declined, pointwise, pointwise_table, rule
from ..emit.emulation import is_storage_only, wider
from ..emit.tensors import as_signed, as_unsigned, like, nan_where, reinterpret, shield
from ..ir import DType

pointwise_table({"real": tf.math.real, "imag": tf.math.imag, "complex": tf.complex})


@rule("convert_element_type", elementwise=True)
def _convert(ctx: Context, x: tf.Tensor, *, new_dtype: DType, weak_type: bool = False) -> tf.Tensor:
    target = to_tf(new_dtype)
    if x.dtype == target:
        return x
    if x.dtype == tf.bool and ctx.target.misfolds_casts_of_bools:
        return tf.cast(tf.cast(x, tf.float32 if target == tf.int32 else tf.int32), target)
    if is_storage_only(x.dtype):
        x = tf.cast(x, wider(x.dtype))
    if x.dtype.is_complex and not target.is_complex:
        x = tf.math.real(x)
    if target == tf.bool:
        return tf.not_equal(tf.cast(x, wider(x.dtype)) if x.dtype.size < 4 else x, 0)
    if target.is_complex and not x.dtype.is_complex:
        real = tf.cast(x, target.real_dtype)
        return tf.complex(real, like(real, 0))
    if x.dtype.is_floating and jnp.issubdtype(new_dtype, jnp.integer):
        x = _saturate(x, jnp.iinfo(new_dtype), wider(target) if target.size < 4 else target)
    if is_storage_only(target) and not (x.dtype.is_floating and target.is_floating):
        x = tf.cast(x, wider(target))
    return tf.cast(shield(x, "Cast"), target)


def _saturate(x: tf.Tensor, limits: jnp.iinfo, integer: tf.DType) -> tf.Tensor:
    """Floats as integers, clipped to the limits and with NaN as 0, where Cast is undefined."""
    x = tf.cast(x, tf.float32) if x.dtype.size < 4 else x
    real = x.dtype.as_numpy_dtype
    beyond = real(limits.max + 1)
    inside = tf.minimum(tf.maximum(x, real(limits.min)), np.nextafter(beyond, real(0)))
    result = tf.cast(tf.where(tf.math.is_nan(x), like(x, 0), inside), integer)
    if limits.bits <= np.finfo(real).nmant:
        return result
    return tf.where(x >= beyond, like(result, limits.max), result)  # no float equals the maximum


@rule("bitcast_convert_type")
def _bitcast(ctx: Context, x: tf.Tensor, *, new_dtype: DType) -> tf.Tensor:
    if any(
        jnp.issubdtype(t, jnp.integer) and jnp.iinfo(t).bits < 8
        for t in (ctx.in_avals[0].dtype, new_dtype)
    ):
        raise Declined("TensorFlow does not pack integers of under 8 bits")
    if not ctx.target.has_bitcast and x.dtype.size == to_tf(new_dtype).size == 4:
        if x.dtype.is_integer and new_dtype == np.float32:
            return _float_of_bits(as_signed(x))
        if x.dtype.is_floating and new_dtype != np.float32:
            return reinterpret(_bits_of_float(x), to_tf(new_dtype))
    return reinterpret(x, to_tf(new_dtype))


# The value of a float32's leading bit, for each exponent field.
_POWERS = np.array([2.0 ** (max(field, 1) - 127) for field in range(255)] + [np.inf], np.float32)
_ONE = 2**23  # the leading bit, as the fraction counts


def _float_of_bits(bits: tf.Tensor) -> tf.Tensor:
    fraction = bits & (_ONE - 1)
    field = tf.raw_ops.Div(x=bits & (2**31 - 1), y=_ONE)
    digits = tf.cast(fraction + tf.minimum(field, 1) * _ONE, tf.float32) / _ONE
    size = nan_where(tf.equal(field, 255) & (fraction > 0), digits * tf.gather(_POWERS, field))
    return size * tf.where(bits < 0, -1.0, 1.0)


def _bits_of_float(x: tf.Tensor) -> tf.Tensor:
    """Arithmetic cannot read a NaN's sign or payload, so every NaN has the usual bits."""
    size = tf.abs(x)
    finite = tf.where(size < np.inf, size, 1.0)
    rough = tf.math.log(tf.maximum(finite, _POWERS[0])) / np.log(2)
    field = tf.minimum(tf.cast(rough + 127.5, tf.int32), 254)  # right, or one too high
    field = tf.maximum(field - tf.cast(finite < tf.gather(_POWERS, field), tf.int32), 1)
    bits = (field - 1) * _ONE + tf.cast(finite / tf.gather(_POWERS, field) * _ONE, tf.int32)
    bits = tf.where(size < np.inf, bits, tf.where(tf.math.is_nan(x), 0x7FC00000, 0x7F800000))
    return bits + tf.where(x + 1 / x < 0, -(2**31), 0)


@rule("reduce_precision", elementwise=True)
def _reduce_precision(
    ctx: Context, x: tf.Tensor, *, exponent_bits: int, mantissa_bits: int
) -> tf.Tensor:
    info = jnp.finfo(ctx.out_aval.dtype)
    if mantissa_bits >= info.nmant and exponent_bits >= info.nexp:
        return x
    if is_storage_only(x.dtype):
        raise Declined(f"TensorFlow can't read the bits of {x.dtype.name}")
    bits = as_unsigned(x)
    sign = bits & like(bits, 1 << (info.bits - 1))
    size = bits - sign
    if mantissa_bits < info.nmant:  # round to nearest, with ties to even
        unit = 1 << (info.nmant - mantissa_bits)
        size = (size + (unit // 2 - 1) + size // unit % 2) // unit * unit
    if exponent_bits < info.nexp:
        bias, new_bias = (1 << (info.nexp - 1)) - 1, (1 << (exponent_bits - 1)) - 1
        exponent = size // (1 << info.nmant)
        size = tf.where(exponent > bias + new_bias, as_unsigned(like(x, np.inf)), size)
        size = tf.where(exponent <= bias - new_bias, like(size, 0), size)
    return tf.where(tf.math.is_nan(x), x, tf.bitcast(sign + size, x.dtype))


@pointwise("conj")
def _conjugate(ctx: Context, z: tf.Tensor, **operand_type: DType) -> tf.Tensor:
    return tf.math.conj(z) if z.dtype.is_complex else tf.complex(z, like(z, 0))
