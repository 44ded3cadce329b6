"""A `call_tf` inside a converted function goes back to being TensorFlow ops."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ..emit import Context, Declined, rule
from ..ir import Dim, is_static


@rule("call_tf")
def _call(ctx: Context, *operands: tf.Tensor, function: Any, **_: Any) -> list[tf.Tensor]:
    if "XlaCallModule" in function.summary.op_types and not function.needs_graph:
        raise Declined("the TensorFlow function holds an XLA module")
    results = function.emit_checked(operands, ctx.out_avals, ctx.sizes)
    return [_checked(ctx, result, aval.shape) for result, aval in zip(results, ctx.out_avals)]


@rule("call_tf_tangent")
def _tangent(ctx: Context, *operands: tf.Tensor, forward: Any, **_: Any) -> list[tf.Tensor]:
    return _call(ctx, *operands, function=forward)


def _checked(ctx: Context, result: tf.Tensor, shape: Sequence[Dim]) -> tf.Tensor:
    """A shape that depends on the data was declared or tried out, and the graph relies on it."""
    if result.shape.is_fully_defined() or not (is_static(*shape) and ctx.target.has_rare_ops):
        return result
    return tf.ensure_shape(result, shape)
