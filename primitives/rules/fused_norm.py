"""Layer norm over the last axis of a matrix, which `passes/layers/layer_norm.py` recognizes.

Grappler fuses only Keras's spelling, a batch norm with one channel for each row.
"""

import functools
import math

import tensorflow as tf

from ..emit import Context, rule
from ..emit.tensors import apart, compiled_flag

_WORTH_A_KERNEL = 2**17  # elements; below this, a few small ops finish before oneDNN has started


@rule("fused.layer_norm")
def _layer_norm(
    ctx: Context, x: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, *, epsilon: float
) -> tf.Tensor:
    if ctx.target.fuses_textbook_forms:
        centred = x - tf.reduce_mean(x, [-1], keepdims=True)
        variance = tf.reduce_mean(tf.pow(centred, 2.0), [-1], keepdims=True)
        return tf.realdiv(centred, tf.sqrt(variance + epsilon)) * scale + offset
    # XLA's batch norm takes mean(x^2) - mean(x)^2, which cancels unless the mean is small.
    if not ctx.target.has_executor_ops:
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
    x, rows, scale, offset = map(apart, (x, shape[:1], scale, offset))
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
