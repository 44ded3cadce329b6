"""How JAX's dtypes and abstract values look in TensorFlow."""

import functools
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf

from .errors import Error
from .types import Shape


class RangeError(tf.errors.InvalidArgumentError, Error, ValueError, OverflowError):
    """An integer does not fit JAX's type. A graph raises the TensorFlow base class instead."""


def is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def is_differentiable(dtype: Any) -> bool:
    if isinstance(dtype, tf.DType):
        return dtype.is_floating or dtype.is_complex
    return jax.dtypes.issubdtype(dtype, jnp.inexact)


def is_narrower_than_a_byte(dtype: Any) -> bool:
    return not is_key(dtype) and dtype != jax.dtypes.float0 and jax.dtypes.itemsize_bits(dtype) < 8


def to_tf(dtype: Any) -> tf.DType:
    """Typed PRNG keys travel as their uint32 words, and float0 as bool."""
    if is_key(dtype):
        return tf.uint32
    return tf.bool if dtype == jax.dtypes.float0 else tf.as_dtype(dtype)


def to_jax(dtype: Any) -> Any:
    """The dtype that JAX computes in: 32 bits in place of 64, unless `jax_enable_x64` is set."""
    if isinstance(dtype, tf.DType):
        dtype = _to_numpy(dtype)
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


@functools.cache  # every eager call asks
def _to_numpy(dtype: tf.DType) -> Any:
    if dtype in (tf.string, tf.resource, tf.variant) or dtype.is_quantized:
        raise TypeError(f"{dtype.name} is not a valid JAX type")
    return dtype.as_numpy_dtype


def physical_shape(aval: Any) -> Shape:
    """The shape of the tensor that holds `aval`: a key's words add trailing dimensions."""
    if not is_key(aval.dtype):
        return tuple(aval.shape)
    words = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), aval.dtype))
    return (*aval.shape, *words.shape)


def tensor_spec(aval: Any) -> tf.TensorSpec:
    shape = [None if jax.export.is_symbolic_dim(d) else d for d in physical_shape(aval)]
    return tf.TensorSpec(shape, to_tf(aval.dtype))


def assertion(condition: Any, *message: str | tf.Tensor) -> tf.Operation:
    """An op that fails at run time. TensorFlow would put a backslash before each quote."""
    parts = [re.sub("['\"]", "`", part) if isinstance(part, str) else part for part in message]
    return tf.raw_ops.Assert(condition=condition, data=parts, summarize=32)


def narrow(tensor: tf.Tensor, dtype: Any, name: str) -> tf.Tensor:
    """Casts the input `name` to JAX's `dtype`. Floats are rounded; integers must fit."""
    target = to_tf(dtype)
    if tensor.dtype == target:
        return tensor
    narrowed = tf.cast(tensor, target)
    if not target.is_integer:
        return narrowed
    message = (
        f"input '{name}' holds an integer that does not fit {target.name}, the type that JAX uses "
        f"for {tensor.dtype.name}. To keep 64 bits, set jax_enable_x64 before converting."
    )
    if (known := tf.get_static_value(tensor)) is not None:
        if np.any(known.astype(target.as_numpy_dtype) != known):
            raise RangeError(None, None, message)
        return narrowed
    fits = tf.reduce_all(tf.equal(tf.cast(narrowed, tensor.dtype), tensor))
    with tf.control_dependencies([assertion(fits, message)]):
        return tf.identity(narrowed)
