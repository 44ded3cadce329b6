"""A scatter that accumulates uint32 -> the same on int32, for which TFLite has kernels.

Sums and products wrap around to the same bits. Flipping the top bit keeps the order.
"""

import functools

import jax
import numpy as np
from jax import lax

from ...ir import Editor, Node, Value, matches

_ORDERED = ("scatter-min", "scatter-max")


@matches("scatter-add", "scatter-sub", "scatter-mul", *_ORDERED, dtype="uint32")
def as_signed(edit: Editor, node: Node) -> Value:
    def flip(x: jax.Array) -> jax.Array:
        return x + np.int32(-(2**31)) if node.op in _ORDERED else x

    operand, indices, updates = node.inputs
    signed = functools.partial(edit.apply, lambda x: flip(lax.bitcast_convert_type(x, np.int32)))
    inputs = [signed(operand), indices, signed(updates)]
    result = edit.copy(node, inputs, operand.shape, np.dtype(np.int32))
    return edit.apply(lambda x: lax.bitcast_convert_type(flip(x), np.uint32), result)
