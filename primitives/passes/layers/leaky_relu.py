"""where(x >= 0, x, a * x) -> max(x, a * x), for a slope between 0 and 1.

A select is several times slower than a maximum, and LeakyRelu would turn NaN into a number.
"""

import tensorflow as tf

from jax2tf._compat.tensorflow.grappler import pin

from ...emit.context import Context
from ...emit.registry import rule
from ...ir.editor import Editor, producer, scalar_of
from ...ir.graph import Node, Value


def leaky_relu(edit: Editor, node: Node) -> Value | None:
    if node.op != "select_n" or len(node.inputs) != 3 or node.output.dtype != "float32":
        return None
    if not (test := producer(node.inputs[0], "ge", "gt", "le", "lt")):
        return None
    scaled, x = node.inputs[1:] if test.op in ("ge", "gt") else node.inputs[:0:-1]
    product = producer(scaled, "mul")
    if not product or test.inputs[0] is not x or scalar_of(test.inputs[1]) != 0:
        return None
    for factor, other in (product.inputs, product.inputs[::-1]):
        if other is x and x.shape == node.output.shape and 0 < (scalar_of(factor) or 0) < 1:
            return edit.fused("fused.leaky_relu", [x], slope=scalar_of(factor))
    return None


@rule("fused.leaky_relu", elementwise=True)
def _leaky_relu(ctx: Context, x: tf.Tensor, *, slope: float) -> tf.Tensor:
    if ctx.lite:
        return tf.nn.leaky_relu(x, slope)
    return tf.maximum(x, pin(tf.identity(x * slope)))
