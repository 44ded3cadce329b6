"""A transposed convolution -> one ordinary convolution for each position within a stride.

XLA spreads the image out with zeros and multiplies those too, which at a stride of 2 is four times
the work. Of the mirrored kernel k, only every s-th tap meets a pixel:

    y[s * q + p] = sum over u of x[q - u] * k[s * u + p]
"""

import jax
import jax.numpy as jnp
from jax import lax

from ...ir import Editor, Node, Value, is_static, matches
from ..layout.channels_last import is_channels_last

_MAX_PHASES = 16


@matches("conv_general_dilated", dtype="float32")
def by_phases(edit: Editor, node: Node) -> Value | None:
    (x, kernel), params, shape = node.inputs, node.params, node.output.shape
    if x.ndim != 4 or not is_channels_last(node) or not is_static(*x.shape[1:], *kernel.shape):
        return None
    strides, window = params["lhs_dilation"], kernel.shape[:2]
    others = {*params["window_strides"], *params["rhs_dilation"]}
    if not (
        others == {params["feature_group_count"], params["batch_group_count"]} == {1}
        and 1 < strides[0] * strides[1] <= _MAX_PHASES
        and all(size >= stride for size, stride in zip(window, strides))
        and 0 not in (*x.shape, *shape)
        and x.dtype == "float32"
    ):
        return None
    most_taps = [-(-size // stride) for size, stride in zip(window, strides)]

    def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
        mirrored = kernel[::-1, ::-1]

        def phase(row: int, column: int) -> jax.Array:
            taps = mirrored[row :: strides[0], column :: strides[1]][::-1, ::-1]
            padding = [(own - 1, most - 1) for own, most in zip(taps.shape, most_taps)]
            numbers, precision = params["dimension_numbers"], params["precision"]
            return lax.conv_general_dilated(
                x, taps, (1, 1), padding, dimension_numbers=numbers, precision=precision
            )

        rows = [
            jnp.concatenate([phase(row, column) for column in range(strides[1])], axis=-1)
            for row in range(strides[0])
        ]
        y = jnp.stack(rows, axis=2)
        y = y.reshape(shape[0], y.shape[1] * strides[0], y.shape[3] * strides[1], shape[-1])
        # That is the result with every position that a pixel reaches.
        lows = [low - (size - 1) for (low, _), size in zip(params["padding"], window)]
        edges = [(low, shape[axis] - y.shape[axis] - low, 0) for axis, low in enumerate(lows, 1)]
        return lax.pad(y, jnp.float32(0), [(0, 0, 0), *edges, (0, 0, 0)])

    return edit.fused("xla.phases", node.inputs, shape, fn=convolve)
