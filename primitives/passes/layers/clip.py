"""min(max(x, low), high) -> fused.clip(x), one pass over x.

The bounds are constants and not NaN, so a further one only tightens them. A NaN in x stays.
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
