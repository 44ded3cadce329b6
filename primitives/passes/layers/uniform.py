"""(bitcast(bits) - 1) * span + low -> one fused multiply-add.

This is how `jax.random.uniform` reaches its bounds. XLA rounds the product and the sum once, and
rounding twice would change the last bit of half the samples.
"""

import math

from ...ir import Editor, Node, Value, matches, producer, scalar_of


@matches("add")
def scale_to_bounds(edit: Editor, node: Node) -> Value | None:
    if not (product := producer(node.inputs[0], "mul")):
        return None
    (unit, span), low = product.inputs, node.inputs[1]
    shifted = producer(unit, "sub")
    if not shifted or not producer(shifted.inputs[0], "bitcast_convert_type"):
        return None
    if unit.dtype != "float32" or scalar_of(low) == 0 or _is_power_of_two(scalar_of(span)):
        return None  # one of the two steps is exact already
    return edit.fused("fmuladd", [unit, span, low], node.output.shape)


def _is_power_of_two(number: float | None) -> bool:
    return number is not None and math.frexp(number)[0] == 0.5
