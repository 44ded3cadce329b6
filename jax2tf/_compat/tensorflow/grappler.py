"""Marks on ops that steer Grappler, TensorFlow's graph optimizer, and its XLA bridge."""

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
