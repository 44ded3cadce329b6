"""Elu and log-softmax -> the one TFLite builtin for each.

select(x > 0, x, expm1(select(x > 0, 0, x)))          -> Elu
s - log(sum(exp(s))), where s = x - max(x), over rows -> LogSoftmax
"""

import tensorflow as tf

from ...emit.context import Context
from ...emit.registry import rule
from ...ir.editor import Editor, producer, scalar_of
from ...ir.graph import Node, Value
from ..layers.softmax import drifts_in_lite, reduces_rows


def elu(edit: Editor, node: Node) -> Value | None:
    if node.op != "select_n" or len(node.inputs) != 3 or node.output.dtype != "float32":
        return None
    positive, curve, x = node.inputs
    test, power = producer(positive, "gt"), producer(curve, "expm1")
    if not (test and power and test.inputs[0] is x and scalar_of(test.inputs[1]) == 0):
        return None
    safe = producer(power.inputs[0], "select_n")
    is_elu = power.inputs[0] is x or (safe and safe.inputs[0] is positive and safe.inputs[1] is x)
    return edit.fused("fused.elu", [x]) if is_elu and x.shape == node.output.shape else None


def log_softmax(edit: Editor, node: Node) -> Value | None:
    if node.op != "sub" or node.output.dtype != "float32" or drifts_in_lite(node.output):
        return None
    shift, logarithm = producer(node.inputs[0], "sub"), producer(node.inputs[1], "log")
    view = logarithm and producer(logarithm.inputs[0], "reshape")
    total = view and producer(view.inputs[0], "reduce_sum")
    power = total and producer(total.inputs[0], "exp")
    if not (shift and view and power and power.inputs[0] is shift.output):
        return None
    x, largest = shift.inputs
    if reduces_rows(view.output, "reduce_sum", power.output) and reduces_rows(
        largest, "reduce_max", x
    ):
        return edit.fused("fused.log_softmax", [x])
    return None


@rule("fused.elu", elementwise=True)
def _elu(ctx: Context, x: tf.Tensor) -> tf.Tensor:
    return tf.nn.elu(x)


@rule("fused.log_softmax")
def _log_softmax(ctx: Context, x: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.LogSoftmax(logits=x)


PATTERNS = (elu, log_softmax)
