"""A 3x3 convolution -> Winograd's F(2x2, 3x3), which multiplies 16 times where it took 36.

Along one axis, two outputs come from four inputs d and three taps g by four products:

    m = (d0 - d2) g0,  (d1 + d2) (g0 + g1 + g2) / 2,  (d2 - d1) (g0 - g1 + g2) / 2,  (d1 - d3) g2
    y = m0 + m1 + m2,  m1 - m2 - m3

Each output reads only the inputs under its own window, so rounding stays local. Larger tiles lose
that. The terms that cancel would turn an infinity into NaN, so an image with one, or with
huge values, takes the ordinary convolution. The kernel is transformed on each call, since the
plain ops read the same weights.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from ...ir import Editor, Node, Value, is_static, matches
from ...ir.evaluate import bind
from ..layout.channels_last import is_channels_last

_MIN_CHANNELS = 64  # with fewer, the transforms take longer than the products that they save
_MIN_TILES = 64  # with fewer, the kernel's transform does
_MIN_WORK = 2**23  # multiplications in each of the 16 products


def fewest_tiles(kernel: Value) -> int:
    return max(_MIN_TILES, _MIN_WORK // math.prod(kernel.shape[2:]))


@matches("conv_general_dilated", dtype="float32")
def convolution(edit: Editor, node: Node) -> Value | None:
    (x, kernel), params, shape = node.inputs, node.params, node.output.shape
    steps = {*params["window_strides"], *params["lhs_dilation"], *params["rhs_dilation"]}
    if not (
        is_channels_last(node)
        and x.dtype == "float32"
        and kernel.shape[:-2] == (3, 3)
        and steps == {params["feature_group_count"]} == {1}
        and is_static(*x.shape[1:], *kernel.shape)
        and min(kernel.shape[2:]) >= _MIN_CHANNELS
        and min(shape[1:3]) >= 4
        and "HIGHEST" not in str(params["precision"])
    ):
        return None
    tiles = shape[0] * math.prod((size + 1) // 2 for size in shape[1:3])
    enough = fewest_tiles(kernel)
    if is_static(tiles) and tiles < enough:
        return None

    def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
        def tiled() -> jax.Array:
            return _tiled(x, kernel, params["padding"], shape[1:3])

        def direct() -> jax.Array:
            return bind(node, x, kernel)[0]

        def guarded() -> jax.Array:
            # If this is finite, no partial result comes near the limit.
            bound = jnp.sum(x * x) * jnp.sum(kernel * kernel)
            return lax.cond(jnp.isfinite(bound), tiled, direct)

        # XLA knows the size when it compiles, and keeps one side.
        return lax.cond(jnp.asarray(tiles) >= enough, guarded, direct)

    return edit.fused("xla.winograd", node.inputs, shape, fn=convolve)


def _tiled(
    x: jax.Array, kernel: jax.Array, padding: Sequence[tuple[int, int]], sizes: Sequence[int]
) -> jax.Array:
    counts = [(size + 1) // 2 for size in sizes]
    spatial = [(low, high + size % 2, 0) for (low, high), size in zip(padding, sizes)]
    x = lax.optimization_barrier(lax.pad(x, jnp.float32(0), [(0, 0, 0), *spatial, (0, 0, 0)]))

    def mixed_along(axis: int, x: jax.Array) -> list[jax.Array]:
        span = 2 * counts[axis - 1] - 1
        d = [lax.slice_in_dim(x, start, start + span, 2, axis) for start in range(4)]
        return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]

    inputs = [v for row in mixed_along(1, x) for v in mixed_along(2, row)]
    inputs = lax.optimization_barrier([v.reshape(-1, x.shape[-1]) for v in inputs])
    taps = [u for row in _mixed_taps(kernel) for u in _mixed_taps(row)]
    products = lax.optimization_barrier(list(map(lax.dot, inputs, taps)))

    tiles = [m.reshape(x.shape[0], *counts, -1) for m in products]
    rows = [_outputs(tiles[start : start + 4]) for start in range(0, 16, 4)]
    left, right = map(_outputs, zip(*rows))
    pairs = map(functools.partial(jnp.concatenate, axis=-1), zip(left, right))
    y = jnp.stack(list(pairs), axis=2).reshape(x.shape[0], 2 * counts[0], 2 * counts[1], -1)
    return lax.slice(y, (0, 0, 0, 0), (y.shape[0], *sizes, y.shape[3]))


def _mixed_taps(g: jax.Array) -> list[jax.Array]:
    return [g[0], (g[0] + g[1] + g[2]) / 2, (g[0] - g[1] + g[2]) / 2, g[2]]


def _outputs(m: Sequence[jax.Array]) -> list[jax.Array]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]
