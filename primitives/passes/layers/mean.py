"""sum(x, axes) / count -> mean(x, axes), keeping the reduced axes as ones."""

import math

import tensorflow as tf

from ...emit.context import Context
from ...emit.registry import rule
from ...emit.sums import accurate_sum, would_drift
from ...emit.tensors import reshaped
from ...ir.editor import Editor, producer, scalar_of
from ...ir.graph import Node, Value


def mean(edit: Editor, node: Node) -> Value | None:
    if node.op != "div" or node.output.dtype != "float32":
        return None
    total, count = node.inputs[0], scalar_of(node.inputs[1])
    if view := producer(total, "reshape"):
        total = view.inputs[0]
    if not count or not (reduction := producer(total, "reduce_sum")):
        return None
    (x,), axes = reduction.inputs, tuple(sorted(reduction.params["axes"]))
    if not isinstance(size := math.prod(x.shape[i] for i in axes), int) or size != count:
        return None
    return edit.reshape(take_mean(edit, x, axes), node.output.shape)


def in_two_stages(edit: Editor, node: Node) -> Value | None:
    """Group norm's axes lie on both sides of a kept one, for which TensorFlow would transpose x."""
    if node.op != "fused.mean":
        return None
    (x,), axes = node.inputs, node.params["axes"]
    last_kept = max((i for i in range(x.ndim) if i not in axes and x.shape[i] != 1), default=-1)
    outer, inner = tuple(i for i in axes if i < last_kept), tuple(i for i in axes if i > last_kept)
    if all(x.shape[i] == 1 for i in outer) or all(x.shape[i] == 1 for i in inner):
        return None
    return take_mean(edit, take_mean(edit, x, outer), inner)


def take_mean(edit: Editor, x: Value, axes: tuple[int, ...]) -> Value:
    shape = [1 if i in axes else size for i, size in enumerate(x.shape)]
    return edit.fused("fused.mean", [x], shape, axes=axes)


@rule("fused.mean")
def _mean(ctx: Context, x: tf.Tensor, *, axes: tuple[int, ...]) -> tf.Tensor:
    shape = ctx.in_avals[0].shape
    if not would_drift(ctx, shape, axes):
        return tf.reduce_mean(x, axes, keepdims=True)
    total = reshaped(ctx, accurate_sum(ctx, x, shape, axes), ctx.out_aval.shape)
    return total / float(math.prod(shape[axis] for axis in axes))


PATTERNS = (mean,)
