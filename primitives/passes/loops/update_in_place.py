"""Writes into a loop's large state without copying it on every step.

The general rule's TensorScatterUpdate always copies its operand on a CPU. This op doesn't, but the
converters to other runtimes don't know it, and XLA takes it only at a constant position.
"""

import functools
from typing import Any

import jax
import tensorflow as tf
from jax import lax

from ...emit.context import Context
from ...emit.executor import unless_compiled
from ...emit.indexing import clamp_starts
from ...emit.kernel import tf_kernel
from ...emit.registry import rule
from ...ir.cost import is_small
from ...ir.graph import Graph


def update_in_place(graph: Graph) -> None:
    for loop in graph.walk():
        if loop.op not in ("scan", "while"):
            continue
        state = set(loop.bodies[-1].inputs)
        for node in loop.bodies[-1].nodes:
            if node.op == "dynamic_update_slice" and node.inputs[0] in state:
                state.add(node.output)
                if _suits(node.output.aval):
                    node.op, node.primitive = "fused.update_in_place", None


def _suits(aval: Any) -> bool:
    return aval.dtype in ("float32", "bfloat16") and aval.ndim <= 7 and not is_small(aval.shape)


@rule("fused.update_in_place")
def _update(ctx: Context, *operands: tf.Tensor) -> tf.Tensor:
    return unless_compiled(
        lambda: ctx.lower(functools.partial(_in_place, ctx), *operands),
        lambda: ctx.lower(lax.dynamic_update_slice_p.bind, *operands),
    )


def _in_place(ctx: Context, x: jax.Array, update: jax.Array, *starts: jax.Array) -> jax.Array:
    moving = clamp_starts(ctx, starts, update.shape)

    def write(x: tf.Tensor, new: tf.Tensor, *moved: tf.Tensor) -> tf.Tensor:
        begin = tf.stack([dict(zip(moving, moved)).get(i, 0) for i in range(update.ndim)])
        return tf.raw_ops.TensorStridedSliceUpdate(
            input=x,
            begin=begin,
            end=begin + ctx.shape(update.shape),
            strides=[1] * update.ndim,
            value=new,
        )

    return tf_kernel(write, x, update, *moving.values(), shape=x.shape)
