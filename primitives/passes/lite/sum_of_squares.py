"""sum(x * x) -> sum(|x| * |x|), so that TFLite's converter sees no L2 normalization.

It would replace x / max(sqrt(sum(x * x)), epsilon) by a builtin with an epsilon of its own, which
gives other values for a short vector.
"""

from jax import lax

from ...ir import Editor, Node, Value, matches, producer


@matches("reduce_sum", dtype="float32")
def hide_normalization(edit: Editor, node: Node) -> Value | None:
    square = producer(node.inputs[0], "square", "mul", "integer_pow")
    if not square or len(set(square.inputs)) > 1 or square.params.get("y", 2) != 2:
        return None
    x = square.inputs[0]
    if edit.is_settled(x) or x.shape != square.output.shape:
        return None
    hidden = edit.apply(lax.neg if x.op == "abs" else lax.abs, x)
    with edit.settled([hidden]):
        return edit.copy(node, [edit.apply(lax.square, hidden)], node.output.shape)
