"""`jax.random`, bit for bit. A typed key is a tensor of its uint32 words."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax import lax

from jax2tf._base.dtypes import is_key, physical_shape
from jax2tf._base.types import Shape
from jax2tf._compat.jax import random as jax_random

from ..emit import Context, Declined, rule
from ..emit.tensors import as_signed, as_unsigned, broadcast, like, reinterpret
from ..ir import Dim, DType, is_static

# Threefry-2x32, from "Parallel random numbers: as easy as 1, 2, 3" (Salmon et al., 2011).
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA
_ROUNDS = 20


def _as_jax_defines(name: str, ctx: Context, *operands: tf.Tensor, **params: Any) -> Any:
    avals = [
        jax.core.ShapedArray(physical_shape(a), np.dtype("uint32")) if is_key(a.dtype) else a
        for a in ctx.in_avals
    ]
    function = jax_random.definition(name, ctx.in_avals, params)
    return ctx.lower(function, *operands, avals=avals)


for _name in jax_random.DEFINED:
    rule(_name)(functools.partial(_as_jax_defines, _name))


@rule("threefry2x32", elementwise=True)
def _threefry(ctx: Context, *words: tf.Tensor) -> list[tf.Tensor]:
    xor = tf.bitwise.bitwise_xor
    key0, key1, x, y = words if ctx.target.has_all_dtypes else map(as_signed, words)

    def rotate(word: tf.Tensor, distance: int) -> tf.Tensor:
        low = tf.bitwise.right_shift(as_unsigned(word), 32 - distance)
        # A product is as quick as a left shift, which TFLite lacks.
        return xor(word * like(word, 1 << distance), reinterpret(low, word.dtype))

    schedule = (key0, key1, xor(xor(key0, key1), _KEY_PARITY))
    x, y = x + key0, y + key1
    for index in range(_ROUNDS):
        x += y
        y = xor(rotate(y, _ROTATIONS[index % 8]), x)
        if index % 4 == 3:
            turn = index // 4 + 1
            x, y = x + schedule[turn % 3], y + (schedule[(turn + 1) % 3] + turn)
    return [as_unsigned(x), as_unsigned(y)]


@rule("iota_2x32_shape")
def _count_elements(ctx: Context, *, shape: Sequence[Dim]) -> list[tf.Tensor]:
    """The high and low words of each element's position."""
    size = ctx.size(math.prod(shape))
    if isinstance(size, int) and size >= 2**31:
        raise Declined("it draws 2**31 numbers or more at once")
    low = as_unsigned(tf.reshape(tf.range(size), ctx.shape(shape)))
    return [as_unsigned(broadcast(ctx, tf.constant(0), (), shape)), low]


@rule("rng_uniform")
def _unseeded_uniform(
    ctx: Context, low: tf.Tensor, high: tf.Tensor, *, shape: Sequence[Dim]
) -> tf.Tensor:
    return tf.random.uniform(ctx.shape(shape), low, high, low.dtype)


@rule("rng_bit_generator")
def _generate_bits(
    ctx: Context,
    key: tf.Tensor,
    *,
    shape: Sequence[Dim],
    dtype: DType,
    algorithm: lax.RandomAlgorithm,
) -> list[tf.Tensor]:
    """XLA's generators, as on a CPU. The state is a 64-bit key and a 64-bit counter."""
    draw = _threefry_bits if algorithm == lax.RandomAlgorithm.RNG_THREE_FRY else _philox_bits
    wide = jnp.issubdtype(dtype, jnp.uint64)

    def generate(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = list(lax.bitcast_convert_type(key, np.uint32).reshape(4))
        bits, used = draw(state, tuple(shape), wide)
        state[2:] = _add_with_carry(state[2:], jnp.asarray(used, np.uint32))
        words = jnp.stack(state)
        if key.dtype == np.uint64:
            words = lax.bitcast_convert_type(words.reshape(2, 2), np.uint64)
        return words, lax.bitcast_convert_type(bits, dtype) if wide else bits.astype(dtype)

    return ctx.lower(generate, key)


def _add_with_carry(words: Sequence[jax.Array], amount: jax.Array) -> list[jax.Array]:
    """Adds to a number whose least significant word comes first."""
    total = []
    for word in words:
        total.append(word + amount)
        amount = (total[-1] < word).astype(np.uint32)
    return total


def _philox_bits(state: Sequence[jax.Array], shape: Shape, wide: bool) -> tuple[jax.Array, Dim]:
    """Random words (pairs of them if `wide`), and how far the counter moved."""
    shape = (*shape, 2) if wide else shape
    size = math.prod(shape)
    blocks = (size + 3) // 4
    counters = _add_with_carry([*state[2:], *state[:2]], lax.iota(np.uint32, blocks))
    words = jnp.stack(jax_random.block_cipher("philox4x32")(*state[:2], *counters), axis=1)
    return lax.dynamic_slice(words.ravel(), [0], [size]).reshape(shape), blocks


def _threefry_bits(state: Sequence[jax.Array], shape: Shape, wide: bool) -> tuple[jax.Array, Dim]:
    def pairs(counts: Sequence[Dim], axis: int) -> jax.Array:
        positions = lax.iota(np.uint32, math.prod(counts)).reshape(counts)
        counters = _add_with_carry(state[2:], positions)
        return jnp.stack(jax_random.block_cipher("threefry2x32")(*state[:2], *counters), axis)

    if wide:
        return pairs(shape, -1), math.prod(shape)
    if not is_static(*shape):
        raise Declined("the order of RNG_THREE_FRY's numbers depends on which sizes are even")
    # A block's two words are neighbours along the first even axis, or else the longest.
    sizes = shape or (1,)
    axis = next((i for i, size in enumerate(sizes) if size % 2 == 0), sizes.index(max(sizes)))
    halved = (*sizes[:axis], (sizes[axis] + 1) // 2, *sizes[axis + 1 :])
    words = pairs(halved, axis + 1).reshape(*sizes[:axis], 2 * halved[axis], *sizes[axis + 1 :])
    return lax.slice_in_dim(words, 0, sizes[axis], axis=axis).reshape(shape), math.prod(halved)
