"""Marks on ops that steer Grappler, TensorFlow's graph optimizer, and its XLA bridge."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

PINNED = "_grappler_do_not_remove"


def pin(tensor: tf.Tensor) -> tf.Tensor:
    """Stops Grappler from merging the op that makes `tensor` into the ops that read it."""
    if tf.is_symbolic_tensor(tensor):
        tensor.op._set_attr(PINNED, tf.compat.v1.AttrValue(b=True))
    return tensor


def pass_constants_into_branches(case: tf.Operation) -> None:
    """Without this, XLA cannot use a size from outside a Case as a shape within it."""
    case._set_attr("_xla_propagate_compile_time_consts", tf.compat.v1.AttrValue(b=True))


def not_inlined[**P, R](fn: Callable[P, R], specs: Sequence[Any]) -> Callable[P, R]:
    """A tf.function that stays one op in its caller's graph, and is optimized on its first call."""
    return tf.function(fn, specs, autograph=False, experimental_attributes={"_noinline": True})


def keep_loops_whole() -> None:
    """Keeps the current graph's loops as single ops.

    Grappler breaks a function that it inlines after it has opened a loop with a call in it.
    """
    for op in tf.compat.v1.get_default_graph().get_operations():
        if op.type in ("While", "StatelessWhile"):
            op._set_attr("_lower_using_switch_merge", tf.compat.v1.AttrValue(b=False))
