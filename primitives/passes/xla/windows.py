"""A depthwise convolution or a pool -> one shifted slice of the padded image for each tap.

    conv(x, k) = sum over (i, j) of pad(x)[:, i::stride, j::stride] * k[i, j]

XLA runs a depthwise convolution as one small convolution for each channel, and a pool one element
at a time. The slices fuse into one loop over whole rows of channels. The same terms are summed.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax2tf._base.types import Shape

from ...ir import Dim, Editor, Node, Value, is_static, matches
from ..layout.channels_last import is_channels_last

_MAX_TAPS = 64  # each is one more operand of the loop, and compiling slows down
_MIN_CHANNELS = 8  # one vector
_POOLS = {
    "reduce_window_max": (lax.max, -math.inf),
    "reduce_window_min": (lax.min, math.inf),
    "reduce_window_sum": (lax.add, 0.0),
}


@matches("conv_general_dilated", dtype="float32")
def depthwise(edit: Editor, node: Node) -> Value | None:
    (x, kernel), params, shape = node.inputs, node.params, node.output.shape
    if not (is_channels_last(node) and x.dtype == "float32" and is_static(*kernel.shape)):
        return None
    window = kernel.shape[:-2]
    if kernel.shape[-2] != 1 or params["feature_group_count"] == 1 or not _suits(window, shape):
        return None

    def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
        x = jnp.repeat(x, shape[-1] // x.shape[-1], axis=-1)
        x = _padded(x, 0.0, params["padding"], params["lhs_dilation"])
        shifts = _shifts(x, shape, window, params["window_strides"], params["rhs_dilation"])
        taps = kernel.reshape(-1, *[1] * (x.ndim - 1), shape[-1])
        terms = [shifted * tap for shifted, tap in zip(shifts, taps, strict=True)]
        return lax.optimization_barrier(functools.reduce(lax.add, terms))

    return edit.fused("xla.depthwise", node.inputs, shape, fn=convolve)


@matches(*_POOLS, dtype="float32")
def pool(edit: Editor, node: Node) -> Value | None:
    (x,), params, shape = node.inputs, node.params, node.output.shape
    window, strides = params["window_dimensions"], params["window_strides"]
    if x.ndim < 3 or not is_static(*window) or not _suits(window, shape):
        return None
    for axis in (0, -1):  # the batch and the channels
        if shape[axis] != x.shape[axis] or (window[axis], strides[axis]) != (1, 1):
            return None
        if tuple(params["padding"][axis]) != (0, 0):
            return None
    combine, neutral = _POOLS[node.op]

    def reduce(x: jax.Array) -> jax.Array:
        x = _padded(x, neutral, params["padding"][1:-1], params["base_dilation"][1:-1])
        shifts = _shifts(x, shape, window[1:-1], strides[1:-1], params["window_dilation"][1:-1])
        return lax.optimization_barrier(functools.reduce(combine, shifts))

    return edit.fused("xla.pool", node.inputs, shape, fn=reduce)


def _suits(window: Sequence[int], shape: Shape) -> bool:
    """An open length could be shorter than the window, and no slice could then be taken."""
    return (
        0 < math.prod(window) <= _MAX_TAPS
        and is_static(*shape[1:])
        and math.prod(shape[1:]) > 0
        and shape[-1] >= _MIN_CHANNELS
    )


def _padded(
    x: jax.Array, fill: float, padding: Sequence[tuple[Dim, Dim]], dilation: Sequence[int]
) -> jax.Array:
    spatial = [(low, high, gaps - 1) for (low, high), gaps in zip(padding, dilation, strict=True)]
    padded = lax.pad(x, jnp.asarray(fill, x.dtype), [(0, 0, 0), *spatial, (0, 0, 0)])
    # Without the barrier, each tap would compute the pad, and all that leads to it, again.
    return lax.optimization_barrier(padded)


def _shifts(
    x: jax.Array,
    shape: Shape,
    window: Sequence[int],
    strides: Sequence[int],
    dilation: Sequence[int],
) -> Iterator[jax.Array]:
    """What each tap of the window sees, as an array of the result's shape."""
    for tap in itertools.product(*map(range, window)):
        starts = [index * gaps for index, gaps in zip(tap, dilation)]
        limits = [
            start + (size - 1) * stride + 1
            for start, size, stride in zip(starts, shape[1:-1], strides)
        ]
        yield lax.slice(x, [0, *starts, 0], [shape[0], *limits, shape[-1]], [1, *strides, 1])
