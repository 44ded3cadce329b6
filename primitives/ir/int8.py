"""What `fused.int8_dot` computes. Every form of a model follows this arithmetic.

Each row of x is scaled so that its largest value is 127, and rounded. It is multiplied by the
integer weights, and the sums are scaled back. No row sees another, so batching stays sound.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

LEVELS = 127
# No row has a smaller range, so that a row of zeros has a finite factor and a normal step.
SMALLEST_RANGE = 2.0**-118
_LONGEST_SUM = 2**17  # of terms up to 127 * 127 that an int32 holds


def product(x: jax.Array, weights: jax.Array, scales: jax.Array, *, summed: int) -> jax.Array:
    """The product of two matrices, along the axis `summed` of the int8 one."""
    ranges = _ranges(x)
    integers = jnp.round(x * (LEVELS / ranges)).astype(np.int8)
    # XLA's CPU compiler has no fast kernel for one row, and takes ten times as long as for two.
    rows = x.shape[0]
    integers = lax.pad(integers, np.int8(0), [(0, jax.core.max_dim(2 - rows, 0), 0), (0, 0, 0)])
    sums = lax.slice_in_dim(_sums(integers, weights, summed), 0, rows)
    return sums * scales.reshape(1, -1) * (ranges * (1 / LEVELS))


def _ranges(x: jax.Array) -> jax.Array:
    """The largest magnitude in each row, or NaN if that is not finite."""
    # XLA's maximum of floats may drop a NaN. Their bits have the same order, with NaN on top.
    bits = lax.bitcast_convert_type(abs(x), np.int32).max(1, keepdims=True)
    bits = jnp.maximum(bits, np.float32(SMALLEST_RANGE).view(np.int32))
    ranges = lax.bitcast_convert_type(bits, np.float32)
    return jnp.where(jnp.isfinite(ranges), ranges, np.float32(np.nan))


def _sums(x: jax.Array, weights: jax.Array, summed: int) -> jax.Array:
    terms, numbers = x.shape[1], (((1,), (summed,)), ((), ()))
    pieces = []
    for start in range(0, terms, _LONGEST_SUM):
        end = min(start + _LONGEST_SUM, terms)
        a = lax.slice_in_dim(x, start, end, axis=1)
        b = lax.slice_in_dim(weights, start, end, axis=summed)
        piece = lax.dot_general(a, b, numbers, preferred_element_type=np.int32)
        # Otherwise XLA moves the slice before the product, which has one row again.
        pieces.append(lax.optimization_barrier(piece).astype(np.float32))
    return sum(pieces[1:], pieces[0])
