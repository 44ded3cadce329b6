"""where(x >= 0, x, a * x) -> max(x, a * x), for a slope between 0 and 1.

A select is several times slower than a maximum, and LeakyRelu would turn NaN into a number.
"""

from ...ir import Editor, Node, Value, both_orders, matches, producer, scalar_of


@matches("select_n", dtype="float32")
def leaky_relu(edit: Editor, node: Node) -> Value | None:
    if len(node.inputs) != 3:
        return None
    if not (test := producer(node.inputs[0], "ge", "gt", "le", "lt")):
        return None
    scaled, x = node.inputs[1:] if test.op in ("ge", "gt") else node.inputs[:0:-1]
    product = producer(scaled, "mul")
    if not product or test.inputs[0] is not x or scalar_of(test.inputs[1]) != 0:
        return None
    for factor, other in both_orders(product):
        if other is x and x.shape == node.output.shape and 0 < (scalar_of(factor) or 0) < 1:
            return edit.fused("fused.leaky_relu", [x], slope=scalar_of(factor))
    return None
