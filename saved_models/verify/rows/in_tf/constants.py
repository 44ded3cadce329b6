"""What is known of a small integer tensor, such as a shape or a list of axes, before it runs."""

import numpy as np
import tensorflow as tf

from jax2tf._compat.tensorflow.graphs import constant_value

_ARRANGE = ("Pack", "ConcatV2", "Reshape", "GatherV2", "Prod")


def known_entries(tensor: tf.Tensor) -> np.ndarray | None:
    """The tensor as an array of Python objects, with None for each entry that is not known."""
    if not tensor.shape.is_fully_defined():
        return None
    value = tf.get_static_value(tensor)
    if value is None:
        value = _in_part(tensor.op)
    if value is None:
        value = constant_value(tensor)
    if value is None:
        return np.full(tensor.shape, None)
    return np.asarray(value).astype(object)


def _in_part(op: tf.Operation) -> np.ndarray | None:
    if op.type == "Shape":
        return np.array(op.inputs[0].shape.as_list(), object)
    if op.type not in _ARRANGE:
        return None
    parts = [part for part in map(known_entries, op.inputs) if part is not None]
    if len(parts) < len(op.inputs):
        return None
    if op.type == "Pack":
        return np.stack(parts, op.get_attr("axis"))
    if op.type == "Reshape":
        return parts[0].reshape(op.outputs[0].shape)
    if op.type == "ConcatV2":
        return None if None in parts[-1] else np.concatenate(parts[:-1], parts[-1].item())
    if parts[0].ndim != 1 or None in parts[1]:
        return None
    if op.type == "GatherV2":
        return parts[0][parts[1].astype(int)]
    return None if None in parts[0] or op.outputs[0].shape.rank else np.prod(parts[0])
