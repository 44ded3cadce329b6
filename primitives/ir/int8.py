"""What `fused.int8_dot` computes. Every form of a model follows this arithmetic.

Each row of x is scaled so that its largest value is 127, and rounded. It is multiplied by the
integer weights, and the sums are scaled back. No row sees another, so batching stays sound.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .axes import is_static

LEVELS = 127
# No row has a smaller range, so that a row of zeros has a finite factor and a normal step.
SMALLEST_RANGE = 2.0**-118
_LONGEST_SUM = 2**17  # of terms up to 127 * 127 that an int32 holds
_SMALLEST_GROUP, _LARGEST_GROUP = 6, (16, 32)  # of terms; the largest is by the summed axis


def product(x: jax.Array, weights: jax.Array, scales: jax.Array, *, summed: int) -> jax.Array:
    """The product of two matrices, along the axis `summed` of the int8 one."""
    ranges = _ranges(x)
    integers = jnp.round(x * (LEVELS / ranges)).astype(np.int8)
    pieces = []
    for start in range(0, x.shape[1], _LONGEST_SUM):
        end = min(start + _LONGEST_SUM, x.shape[1])
        a = lax.slice_in_dim(integers, start, end, axis=1)
        b = lax.slice_in_dim(weights, start, end, axis=summed)
        pieces.append(_sums(a, b, summed).astype(np.float32))
    sums = sum(pieces[1:], pieces[0])
    return sums * scales.reshape(1, -1) * (ranges * (1 / LEVELS))


def _ranges(x: jax.Array) -> jax.Array:
    """The largest magnitude in each row, or NaN if that is not finite."""
    # XLA's maximum of floats may drop a NaN. Their bits have the same order, with NaN on top.
    bits = lax.bitcast_convert_type(abs(x), np.int32).max(1, keepdims=True)
    bits = jnp.maximum(bits, np.float32(SMALLEST_RANGE).view(np.int32))
    ranges = lax.bitcast_convert_type(bits, np.float32)
    return jnp.where(jnp.isfinite(ranges), ranges, np.float32(np.nan))


def _sums(x: jax.Array, weights: jax.Array, summed: int) -> jax.Array:
    """XLA's CPU compiler has no kernel for one row, and would take ten times as long as for two."""
    rows, terms = x.shape
    group = max(n for n in range(1, _LARGEST_GROUP[summed] + 1) if terms % n == 0)
    by_kernel = functools.partial(_by_kernel, x, weights, summed)
    in_groups = functools.partial(_in_groups, x, weights, summed, group)
    if group < _SMALLEST_GROUP:
        return by_kernel()
    if is_static(rows):
        return in_groups() if rows == 1 else by_kernel()
    # XLA knows the size when it compiles, and keeps one side.
    return lax.cond(jnp.asarray(rows) == 1, in_groups, by_kernel)


def _by_kernel(x: jax.Array, weights: jax.Array, summed: int) -> jax.Array:
    rows, numbers = x.shape[0], (((1,), (summed,)), ((), ()))
    x = lax.pad(x, np.int8(0), [(0, jax.core.max_dim(2 - rows, 0), 0), (0, 0, 0)])
    sums = lax.dot_general(x, weights, numbers, preferred_element_type=np.int32)
    # Without the barrier, XLA moves the slice before the product, which has one row again.
    return lax.slice_in_dim(lax.optimization_barrier(sums), 0, rows)


def _in_groups(x: jax.Array, weights: jax.Array, summed: int, group: int) -> jax.Array:
    """Short sums that XLA fuses with their products, so that it reads each weight once, as int8."""
    rows, terms = x.shape
    # Unless they are tied to x, XLA widens the weights ahead of a loop, and reads four times more.
    x, weights = lax.optimization_barrier((x.astype(np.int32), weights))
    if summed == 0:
        x = x.reshape(rows, terms // group, group, 1)
        weights = weights.reshape(1, terms // group, group, -1)
    else:
        x = x.reshape(rows, 1, group, terms // group)
        weights = weights.reshape(1, -1, group, terms // group)
    partial_sums = (x * weights.astype(np.int32)).sum(2, dtype=np.int32)
    return lax.optimization_barrier(partial_sums).sum(1 + summed, dtype=np.int32)
