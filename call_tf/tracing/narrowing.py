"""Results of 64 bits in JAX's 32: floats are rounded, and integers have to fit."""

import numpy as np
import tensorflow as tf

from jax2tf._base.dtypes import assertion, to_jax

# Their results are sizes, or positions along one axis.
_INDICES = frozenset({"ArgMax", "ArgMin", "Shape", "ShapeN", "Size", "Where"})
# Each element of their results is one of the first input's.
_SELECTIONS = frozenset(
    {"Identity", "StopGradient", "EnsureShape", "Reshape", "Squeeze", "ExpandDims", "Transpose"}
    | {"Slice", "StridedSlice", "GatherV2", "GatherNd", "Tile", "BroadcastTo", "Unpack"}
)


def overflow_message(wide: str, narrow: str) -> str:
    return (
        f"call_tf: the function returned {wide} values that do not fit in {narrow}. "
        "Turn on 64-bit mode with jax.config.update('jax_enable_x64', True), or cast them."
    )


def may_overflow(tensor: tf.Tensor) -> bool:
    """False only where the graph itself shows that JAX's type holds every value."""
    return tensor.dtype.is_integer and not _fits(tensor, to_jax(tensor.dtype))


def narrowed(tensor: tf.Tensor) -> tf.Tensor:
    """The tensor in JAX's type, or an error at run time."""
    result = tf.cast(tensor, to_jax(tensor.dtype))
    if not may_overflow(tensor):
        return result
    fits = tf.reduce_all(tf.equal(tf.cast(result, tensor.dtype), tensor))
    message = overflow_message(tensor.dtype.name, result.dtype.name)
    with tf.control_dependencies([assertion(fits, message)]):
        return tf.identity(result)


def _fits(tensor: tf.Tensor, dtype: np.dtype) -> bool:
    op = tensor.op
    if np.can_cast(tensor.dtype.as_numpy_dtype, dtype) or op.type in _INDICES:
        return True
    if op.type == "Const":
        value = tf.get_static_value(tensor)
        return np.array_equal(value.astype(dtype), value)
    if op.type == "Cast":
        is_exact = op.inputs[0].dtype.is_integer or op.inputs[0].dtype.is_bool
        is_wide = np.can_cast(dtype, tensor.dtype.as_numpy_dtype)
        return is_exact and is_wide and _fits(op.inputs[0], dtype)
    if op.type in _SELECTIONS:
        return _fits(op.inputs[0], dtype)
    if op.type == "IdentityN":
        return _fits(op.inputs[tensor.value_index], dtype)
    if op.type in ("Pack", "ConcatV2"):
        return all(_fits(part, dtype) for part in op.inputs if part.dtype == tensor.dtype)
    return False
