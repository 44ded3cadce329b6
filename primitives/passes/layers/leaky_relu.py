"""where(x >= 0, x, a * x) -> max(x, a * x), for a slope between 0 and 1.

A select is several times slower than a maximum, and LeakyRelu would turn NaN into a number.

For such a slope, a * x is the smaller of the two exactly where x is positive. NaN stays NaN.
"""

from ...ir import Editor, Node, Value, both_orders, matches, producer, scalar_of


@matches("select_n", dtype="float32")
def leaky_relu(edit: Editor, node: Node) -> Value | None:
    condition, *cases = node.inputs
    test = producer(condition, "ge", "gt", "le", "lt")
    if not test or len(cases) != 2:
        return None
    scaled, x = cases if test.op in ("ge", "gt") else reversed(cases)
    product = producer(scaled, "mul")
    if not product or test.inputs[0] is not x or scalar_of(test.inputs[1]) != 0:
        return None
    for factor, other in both_orders(product):
        if other is x and x.shape == node.output.shape and 0 < (scalar_of(factor) or 0) < 1:
            return edit.fused("fused.leaky_relu", [x], slope=scalar_of(factor))
    return None
