"""The ops that passes make. The file of each pass draws what its op stands for."""

import functools
import math

import jax
import tensorflow as tf
from jax import lax

from jax2tf._base.dtypes import to_tf

from ..emit import Context, one_to_one, rule, tf_kernel
from ..emit.indexing import clamp_starts
from ..emit.sums import accurate_sum, would_drift
from ..emit.tensors import apart, like, reshaped, unless_compiled
from ..ir import is_static

one_to_one(
    {
        "fused.elu": tf.nn.elu,
        "fused.tanh_gelu": lambda x: tf.nn.gelu(x, approximate=True),
        # Relu6 is safe here: the product with x restores a NaN that it drops.
        "fused.hard_swish": lambda x: x * tf.nn.relu6(x + 3.0) * (1 / 6),
    },
    elementwise=True,
)
one_to_one(
    {
        "fused.apart": apart,
        "fused.bias_add": lambda y, bias: tf.nn.bias_add(y, bias),
        "fused.log_softmax": lambda x: tf.raw_ops.LogSoftmax(logits=x),
    }
)


@rule("fused.gelu", elementwise=True)
def _gelu(ctx: Context, x: tf.Tensor, *, summed: bool = False) -> tf.Tensor:
    erf = tf.math.erf(x / math.sqrt(2) if ctx.target.fuses_textbook_forms else x * math.sqrt(0.5))
    if ctx.target.has_onednn and not summed:  # its fused form turns an infinity into NaN
        erf = apart(erf)
    return 0.5 * x * (1.0 + erf)


@rule("fused.clip", elementwise=True)
def _clip(ctx: Context, x: tf.Tensor, *, low: float, high: float) -> tf.Tensor:
    # oneDNN would fuse a Relu into the product before it, and turn NaN into 0.
    if low == 0 and high in (6, math.inf) and not ctx.target.has_onednn:
        return tf.nn.relu6(x) if high == 6 else tf.nn.relu(x)
    if high == math.inf:
        return tf.maximum(x, low)
    if low == -math.inf:
        return tf.minimum(x, high)
    if not ctx.target.has_rare_ops:
        return tf.minimum(tf.maximum(x, low), high)
    return tf.raw_ops.ClipByValue(t=x, clip_value_min=like(x, low), clip_value_max=like(x, high))


@rule("fused.leaky_relu", elementwise=True)
def _leaky_relu(ctx: Context, x: tf.Tensor, *, slope: float) -> tf.Tensor:
    if ctx.target.has_onednn:  # whose LeakyRelu turns NaN into a number
        return tf.maximum(x, apart(x * slope))
    return tf.nn.leaky_relu(x, slope)


@rule("fused.softmax")
def _softmax(ctx: Context, x: tf.Tensor, *, summed: bool = False) -> tf.Tensor:
    y = tf.raw_ops.Softmax(logits=x)
    length = ctx.out_aval.shape[-1]
    drifts = is_static(length) and length > ctx.target.longest_row
    if not ctx.target.has_onednn or (summed and not drifts):
        return y
    # Where JAX gives a row of NaN, oneDNN gives zeros and a few NaN. The sum spreads them.
    # It also undoes the drift in a long row.
    return y / tf.reduce_sum(y, -1, keepdims=True)


@rule("fused.mean")
def _mean(ctx: Context, x: tf.Tensor, *, axes: tuple[int, ...]) -> tf.Tensor:
    shape = ctx.in_avals[0].shape
    if not would_drift(ctx, shape, axes):
        return tf.reduce_mean(x, axes, keepdims=True)
    total = reshaped(ctx, accurate_sum(ctx, x, shape, axes), ctx.out_aval.shape)
    return total / float(math.prod(shape[axis] for axis in axes))


@rule("fused.complex")
def _join_parts(ctx: Context, real: tf.Tensor, imaginary: tf.Tensor) -> tf.Tensor:
    """TFLite has no op for this, but a complex number is stored as its two parts."""
    shape = ctx.out_aval.shape
    pairs = reshaped(ctx, tf.stack([real, imaginary], -1), [math.prod(shape), 2])
    # Its converter takes this cast only if it cannot work out the shape.
    zero = tf.minimum(tf.cast(tf.reduce_any(real > 0), tf.int32), 0)
    return tf.reshape(tf.bitcast(pairs[zero:], to_tf(ctx.out_aval.dtype)), ctx.shape(shape))


@rule("fused.masked")
def _masked(
    ctx: Context, x: tf.Tensor, fill: tf.Tensor, mask: tf.Tensor, idle: tf.Tensor, *, keeps: bool
) -> tf.Tensor:
    cases = (x, fill) if keeps else (fill, x)
    return tf.cond(idle, lambda: x, lambda: tf.where(mask, *cases))


@rule("fused.update_in_place")
def _update(ctx: Context, *operands: tf.Tensor) -> tf.Tensor:
    """A `dynamic_update_slice`. XLA takes the op that spares a copy only at a constant position."""
    return unless_compiled(
        lambda: ctx.lower(functools.partial(_in_place, ctx), *operands),
        lambda: ctx.lower(lax.dynamic_update_slice_p.bind, *operands),
    )


def _in_place(ctx: Context, x: jax.Array, update: jax.Array, *starts: jax.Array) -> jax.Array:
    moving = clamp_starts(ctx, starts, update.shape)

    def write(x: tf.Tensor, new: tf.Tensor, *moved: tf.Tensor) -> tf.Tensor:
        begin = tf.stack([dict(zip(moving, moved)).get(i, 0) for i in range(update.ndim)])
        return tf.raw_ops.TensorStridedSliceUpdate(
            input=x,
            begin=begin,
            end=begin + ctx.shape(update.shape),
            strides=[1] * update.ndim,
            value=new,
        )

    return tf_kernel(write, x, update, *moving.values(), shape=x.shape)
