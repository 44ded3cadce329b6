"""Products with int8 weights, as `ir/int8.py` defines them.

TensorFlow's own integer kernels are slower than float32, or exist in some builds only. So the same
integers are multiplied as floats, and each weight is widened only for as long as it is needed.
"""

import math

import tensorflow as tf

from ..emit import Context, rule
from ..ir.int8 import LEVELS, SMALLEST_RANGE

# A block of this many widened weights stays in the cache, and its memory is used again.
_BLOCK = 2**22


@rule("fused.int8_dot")
def _int8_dot(
    ctx: Context, x: tf.Tensor, weights: tf.Tensor, scales: tf.Tensor, *, summed: int
) -> tf.Tensor:
    # A NaN or an infinity makes an integer NaN, and that reaches every sum of its row.
    ranges = tf.maximum(tf.reduce_max(tf.abs(x), 1, keepdims=True), SMALLEST_RANGE)
    integers = tf.math.rint(x * (LEVELS / ranges))
    sums = _sums(integers, weights, ctx.in_avals[1].shape, summed)
    return sums * tf.reshape(scales, [1, -1]) * (ranges * (1 / LEVELS))


def _sums(x: tf.Tensor, weights: tf.Tensor, shape: tuple[int, ...], summed: int) -> tf.Tensor:
    """Multiplies by a block of whole rows at a time, since a slice of those is not a copy."""
    blocks = math.ceil(math.prod(shape) / _BLOCK)
    if blocks == 1:
        return tf.matmul(x, _widened(weights, after=x), transpose_b=summed == 1)
    height = math.ceil(shape[0] / blocks)
    results: list[tf.Tensor] = []
    for start in range(0, shape[0], height):
        rows = slice(start, start + height)
        block = _widened(weights[rows], after=results[-1] if results else x)
        if summed == 1:
            results.append(tf.matmul(x, block, transpose_b=True))
        elif results:
            results = [results[0] + tf.matmul(x[:, rows], block)]
        else:
            results = [tf.matmul(x[:, rows], block)]
    return tf.concat(results, 1)


def _widened(weights: tf.Tensor, after: tf.Tensor) -> tf.Tensor:
    """Without `after`, the executor would widen all of a model's weights at the start."""
    with tf.control_dependencies([after]):
        return tf.cast(weights, tf.float32)
