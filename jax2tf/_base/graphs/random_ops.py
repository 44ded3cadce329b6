"""Random ops as functions of a seed, in forms that XLA and TensorFlow's kernels agree on.

The two share Philox's bits and little else: XLA prefers ThreeFry, and turns bits into floats in
its own way. So the common draws are spelled out from the bits, and the rest stay with TensorFlow.
"""

import math
from collections.abc import Callable

import tensorflow as tf

_PHILOX = tf.random.Algorithm.PHILOX.value
_BITS = "StatelessRandomUniformFullIntV2"


def _bits(
    shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, dtype: tf.DType = tf.uint32
) -> tf.Tensor:
    return tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=shape, key=key, counter=counter, alg=_PHILOX, dtype=dtype
    )


def _key_and_counter(seed: tf.Tensor) -> list[tf.Tensor]:
    """The scrambling of a seed that TensorFlow's kernels do, and XLA skips."""
    key = tf.constant([0x02461E293EC8F720], tf.uint64)
    words = tf.cast(_bits([2, 2], key, tf.cast(seed, tf.uint64)), tf.uint64)
    mixed = tf.bitwise.bitwise_or(words[:, 0], tf.bitwise.left_shift(words[:, 1], 32))
    return [mixed[:1], tf.pad(mixed[1:], [[1, 0]])]


def _uniform(shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor) -> tf.Tensor:
    """The low 23 bits become the mantissa of a number from 1 to 2."""
    mantissa = tf.bitwise.bitwise_and(_bits(shape, key, counter), 0x7FFFFF)
    return tf.bitcast(tf.bitwise.bitwise_or(mantissa, 0x3F800000), tf.float32) - 1


def _normal(shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor) -> tf.Tensor:
    """The Box-Muller transform of consecutive pairs."""
    size = tf.reduce_prod(shape)
    pairs = _uniform(tf.stack([(size + 1) // 2, 2]), key, counter)
    radius = tf.sqrt(-2 * tf.math.log(tf.maximum(pairs[:, :1], 1e-7)))
    angle = 2 * math.pi * pairs[:, 1:]
    normal = radius * tf.concat([tf.sin(angle), tf.cos(angle)], 1)
    return tf.reshape(tf.reshape(normal, [-1])[:size], shape)


_FLOAT32_DRAWS = {"StatelessRandomUniformV2": _uniform, "StatelessRandomNormalV2": _normal}


def portable_draw(op: tf.Operation, inputs: list[tf.Tensor]) -> list[tf.Tensor] | None:
    """The results of a stateless random op, if it has a form that XLA computes alike."""
    if op.type == "StatelessRandomGetKeyCounter":
        return _key_and_counter(*inputs)
    if op.type != _BITS and op.type not in _FLOAT32_DRAWS:
        return None
    shape, key, counter, algorithm = inputs
    dtype = op.outputs[0].dtype
    if tf.get_static_value(algorithm) == tf.random.Algorithm.THREEFRY.value:
        return None
    if op.type == _BITS:
        return [_bits(shape, key, counter, dtype)]
    return [_FLOAT32_DRAWS[op.type](shape, key, counter)] if dtype == tf.float32 else None


def differs_in_xla(op_type: str) -> bool:
    draws = ("Random", "Multinomial", "Normal", "Shuffle", "Sample")
    is_draw = op_type.startswith("Stateless") and any(word in op_type for word in draws)
    return is_draw and op_type != _BITS


def _floats(portable: Callable[..., tf.Tensor], general: Callable[..., tf.Tensor]) -> Callable:
    def draw(op: tf.Operation, seed: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
        if op.outputs[0].dtype != tf.float32:
            return general(shape, seed, dtype=op.outputs[0].dtype)
        return portable(shape, *_key_and_counter(seed))

    return draw


def _sample_shape(shape: tf.Tensor, parameter: tf.Tensor) -> tf.Tensor:
    return tf.concat([shape, tf.shape(parameter, shape.dtype)], 0)


# The stateful ops. Each form takes the op, a seed, and the op's inputs.
RANDOM_OPS: dict[str, Callable[..., tf.Tensor]] = {
    "RandomUniform": _floats(_uniform, tf.random.stateless_uniform),
    "RandomStandardNormal": _floats(_normal, tf.random.stateless_normal),
    "RandomUniformInt": lambda op, seed, shape, low, high: tf.random.stateless_uniform(
        shape, seed, low, high, low.dtype
    ),
    "TruncatedNormal": lambda op, seed, shape: tf.random.stateless_truncated_normal(
        shape, seed, dtype=op.outputs[0].dtype
    ),
    "Multinomial": lambda op, seed, logits, count: tf.random.stateless_categorical(
        logits, count, seed, op.outputs[0].dtype
    ),
    "RandomShuffle": lambda op, seed, value: tf.random.experimental.stateless_shuffle(value, seed),
    "RandomGamma": lambda op, seed, shape, alpha: tf.random.stateless_gamma(
        _sample_shape(shape, alpha), seed, alpha, dtype=alpha.dtype
    ),
    "RandomPoissonV2": lambda op, seed, shape, rate: tf.random.stateless_poisson(
        _sample_shape(shape, rate), seed, rate, op.outputs[0].dtype
    ),
}


def fold_seed(seed: tf.Tensor, number: int | tf.Tensor) -> tf.Tensor:
    """Another seed. It only has to differ: the stateless ops scramble what they are given."""
    return seed * 1_000_003 + number
