"""Keeping Grappler, TensorFlow's graph optimizer, away from chosen ops."""

import tensorflow as tf

PINNED = "_grappler_do_not_remove"


def pin(tensor: tf.Tensor) -> tf.Tensor:
    """Stops Grappler from merging the op that makes `tensor` into the ops that read it."""
    if tf.is_symbolic_tensor(tensor):
        tensor.op._set_attr(PINNED, tf.compat.v1.AttrValue(b=True))
    return tensor
