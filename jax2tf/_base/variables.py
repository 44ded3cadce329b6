"""How TensorFlow's state, which is variables and random seeds, travels as JAX operands."""

import jax
import numpy as np
import tensorflow as tf

from .dtypes import to_jax

SEED = jax.ShapeDtypeStruct((2,), np.int32)


def draw_seed() -> tf.Tensor:
    return tf.random.uniform(SEED.shape, tf.int32.min, tf.int32.max, tf.int32)


def operand_type(variable: tf.Variable) -> jax.ShapeDtypeStruct:
    shape = variable.shape
    if not shape.is_fully_defined():
        with tf.init_scope():
            shape = variable.read_value().shape
    if _travels_as_words(variable.dtype):
        return jax.ShapeDtypeStruct((*shape, 2), np.uint32)
    return jax.ShapeDtypeStruct(tuple(shape), to_jax(variable.dtype))


def to_operand(value: tf.Tensor) -> tf.Tensor:
    if _travels_as_words(value.dtype):
        return tf.bitcast(value, tf.uint32)
    return tf.cast(value, to_jax(value.dtype))


def from_operand(operand: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    if operand.dtype == tf.uint32 and dtype in (tf.int64, tf.uint64):
        return tf.bitcast(operand, dtype)
    return tf.cast(operand, dtype)


def _travels_as_words(dtype: tf.DType) -> bool:
    # Narrowing would destroy a counter or the state of a tf.random.Generator.
    return dtype.is_integer and to_jax(dtype).itemsize < dtype.size
