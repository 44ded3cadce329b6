"""min(max(x, low), high) -> one pass over x.

This is never Relu or Relu6 outside TFLite: Grappler fuses those into the preceding convolution or
matrix product, and oneDNN's fused form turns NaN into 0. A clip works in place and keeps NaN.
"""

import math

import tensorflow as tf

from ...emit.context import Context
from ...emit.registry import rule
from ...ir.editor import Editor, producer, scalar_of
from ...ir.graph import Node, Value


def clip(edit: Editor, node: Node) -> Value | None:
    if node.op not in ("max", "min") or node.output.dtype != "float32":
        return None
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


@rule("fused.clip", elementwise=True)
def _clip(ctx: Context, x: tf.Tensor, *, low: float, high: float) -> tf.Tensor:
    if ctx.lite and low == 0 and high in (6, math.inf):
        return tf.nn.relu6(x) if high == 6 else tf.nn.relu(x)
    if high == math.inf:
        return tf.maximum(x, low)
    if low == -math.inf:
        return tf.minimum(x, high)
    if ctx.lite:
        return tf.minimum(tf.maximum(x, low), high)
    bounds = tf.constant(low, x.dtype), tf.constant(high, x.dtype)
    return tf.raw_ops.ClipByValue(t=x, clip_value_min=bounds[0], clip_value_max=bounds[1])


PATTERNS = (clip,)
