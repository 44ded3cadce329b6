"""e / sum(e), where e = exp(x - max(x)), over the last axis -> Softmax."""

import tensorflow as tf

from ...emit.context import Context
from ...emit.kernel import is_static
from ...emit.registry import rule
from ...emit.sums import MAX_IN_LANES, MAX_IN_LITE_ROW
from ...ir.cost import is_small
from ...ir.editor import Editor, producer
from ...ir.graph import Node, Value


def large_softmax(edit: Editor, node: Node) -> Value | None:
    return None if node.op == "div" and is_small(node.output.shape) else _fuse(edit, node)


def lite_softmax(edit: Editor, node: Node) -> Value | None:
    return None if node.op == "div" and drifts_in_lite(node.output) else _fuse(edit, node)


def drifts_in_lite(x: Value) -> bool:
    return x.ndim > 0 and is_static(x.shape[-1]) and x.shape[-1] > MAX_IN_LITE_ROW


def _fuse(edit: Editor, node: Node) -> Value | None:
    if node.op != "div" or node.output.dtype != "float32":
        return None
    powers, total = node.inputs
    exponential = producer(powers, "exp")
    shift = exponential and producer(exponential.inputs[0], "sub")
    if not shift or not reduces_rows(total, "reduce_sum", powers):
        return None
    x, largest = shift.inputs
    return edit.fused("fused.softmax", [x]) if reduces_rows(largest, "reduce_max", x) else None


def reduces_rows(value: Value, op: str, x: Value) -> bool:
    view = producer(value, "reshape")
    reduction = producer(view.inputs[0] if view else value, op)
    return (
        reduction is not None
        and reduction.inputs[0] is x
        and tuple(reduction.params["axes"]) == (x.ndim - 1,)
        and value.shape in ((*x.shape[:-1], 1), ())
    )


@rule("fused.softmax")
def _softmax(ctx: Context, x: tf.Tensor, *, summed: bool = False) -> tf.Tensor:
    y = tf.raw_ops.Softmax(logits=x)
    length = ctx.out_aval.shape[-1]
    drifts = is_static(length) and length > MAX_IN_LANES
    if ctx.lite or (summed and not drifts):
        return y
    # Where JAX gives a row of NaN, oneDNN gives zeros and a few NaN. The sum spreads them.
    # It also undoes the drift in a long row.
    return y / tf.reduce_sum(y, -1, keepdims=True)
