"""x / 2**n -> x >> n for uint32, which TFLite cannot divide and `jnp.searchsorted` halves.

An unsigned quotient rounds down, and so does a logical shift.
"""

from jax import lax

from ...ir import Editor, Node, Value, matches, scalar_of


@matches("div", dtype="uint32")
def divide_by_shifting(edit: Editor, node: Node) -> Value | None:
    x, divisor = node.inputs[0], scalar_of(node.inputs[1])
    if not divisor or divisor.bit_count() != 1 or x.shape != node.output.shape:
        return None
    amount = edit.scalar(divisor.bit_length() - 1, x.dtype)
    return edit.arithmetic(lax.shift_right_logical_p, x, amount)
