"""min(max(x, low), high) -> one pass over x.

This is never Relu or Relu6 outside TFLite: Grappler fuses those into the preceding convolution or
matrix product, and oneDNN's fused form turns NaN into 0. A clip works in place and keeps NaN.
"""

import math

from ...ir import Editor, Node, Value, matches, producer, scalar_of


@matches("max", "min", dtype="float32")
def clip(edit: Editor, node: Node) -> Value | None:
    x, limit = node.inputs if scalar_of(node.inputs[0]) is None else node.inputs[::-1]
    bound = scalar_of(limit)
    if bound is None or math.isnan(bound) or x.shape != node.output.shape:
        return None
    if bound == 0 and (math.copysign(1, bound) > 0) == (node.op == "min"):
        return None  # a tie between zeros must go to x here, and TensorFlow gives it to the bound
    low, high = -math.inf, math.inf
    if inner := producer(x, "fused.clip"):
        x, low, high = inner.inputs[0], inner.params["low"], inner.params["high"]
    tighten = max if node.op == "max" else min
    return edit.fused("fused.clip", [x], low=tighten(low, bound), high=tighten(high, bound))
