"""Sorting and top-k, all through TopKV2 on integer keys.

TopKV2 breaks ties by position, in TFLite too, which makes it a stable sort. It has no order for
NaN, so floats are ranked by their bits.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax import lax

from ..emit import Context, computing_dtype, jax_rule, tf_kernel
from ..emit.tensors import like
from ..ir import Dim


@jax_rule("sort")
def _sort(
    ctx: Context, *operands: jax.Array, dimension: int, is_stable: bool, num_keys: int
) -> list[jax.Array]:
    rows = [jnp.moveaxis(operand, dimension, -1) for operand in operands]
    keys = [part for x in rows[:num_keys] for part in _parts(x)]
    length = rows[0].shape[-1]
    # Stable passes, from the least significant key to the most.
    order = _largest(_opposite(_rank(ctx, keys.pop(), total=False)), length)
    for key in reversed(keys):
        rank = _rank(ctx, _pick(key, order), total=False)
        order = _pick(order, _largest(_opposite(rank), length))
    return [jnp.moveaxis(_pick(x, order), -1, dimension) for x in rows]


@jax_rule("top_k")
def _top_k(
    ctx: Context, operand: jax.Array, *, k: Dim, axis: int, is_stable: bool = True
) -> list[jax.Array]:
    rows = jnp.moveaxis(operand, axis, -1)
    return _selection(rows, _largest(_rank(ctx, rows, total=True), k), axis)


@jax_rule("approx_top_k")
def _approx_top_k(
    ctx: Context,
    operand: jax.Array,
    *,
    k: Dim,
    reduction_dimension: int,
    is_max_k: bool,
    recall_target: float,
    reduction_input_size_override: int,
    aggregate_to_topk: bool,
) -> list[jax.Array]:
    """The exact answer, which meets any recall target and is what JAX gives on a CPU."""
    rows = jnp.moveaxis(operand, reduction_dimension, -1)
    rank = _rank(ctx, rows, total=False)
    order = _largest(rank if is_max_k else _opposite(rank), ctx.out_aval.shape[reduction_dimension])
    return _selection(rows, order, reduction_dimension)


def _parts(x: jax.Array) -> list[jax.Array]:
    return [x.real, x.imag] if jnp.iscomplexobj(x) else [x]


def _selection(rows: jax.Array, order: jax.Array, axis: int) -> list[jax.Array]:
    return [jnp.moveaxis(x, -1, axis) for x in (_pick(rows, order), order)]


def _opposite(rank: jax.Array) -> jax.Array:
    return -1 - rank if jnp.issubdtype(rank.dtype, jnp.integer) else lax.neg(rank)


def _rank(ctx: Context, x: jax.Array, total: bool) -> jax.Array:
    """Numbers without NaN in the order of `x`: signed integers, where a target can read bits.

    A total order puts -0 below 0 and a NaN at the end that its sign gives. Otherwise the zeros and
    the subnormal numbers are equal, and every NaN is last.
    """
    signed: Any = np.dtype(np.int64 if x.dtype.itemsize == 8 else np.int32)
    lowest, highest = (signed.type(bound) for bound in (np.iinfo(signed).min, np.iinfo(signed).max))
    if x.dtype in (np.uint32, np.uint64):
        return x.astype(signed) + lowest
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x.astype(signed)
    x = x.astype(computing_dtype(x.dtype))
    if x.dtype == np.float32 and not ctx.target.has_bitcast:
        with jax.enable_x64(True):
            return tf_kernel(_widely_ranked(total), x, shape=x.shape, dtype=np.float64)
    bits = lax.bitcast_convert_type(x, signed)
    if total:
        return lax.select(bits < 0, lowest - bits - 1, bits)
    rank = jnp.where(abs(x) < jnp.finfo(x.dtype).tiny, 0, lax.select(bits < 0, lowest - bits, bits))
    return jnp.where(jnp.isnan(x), highest, rank)


def _widely_ranked(total: bool) -> Callable[[tf.Tensor], tf.Tensor]:
    """In float64 there is room for NaN above infinity, and for -0 below 0."""

    def rank(narrow: tf.Tensor) -> tf.Tensor:
        x = tf.clip_by_value(tf.cast(narrow, tf.float64), -1e100, 1e100)
        if total:
            x -= tf.cast(1 / narrow < 0, tf.float64) * 1e-100
        else:
            x *= tf.cast(tf.abs(narrow) >= np.finfo(np.float32).tiny, tf.float64)
        return tf.where(tf.math.is_nan(narrow), like(x, 1e200), x)

    return rank


def _largest(rank: jax.Array, count: Dim) -> jax.Array:
    return tf_kernel(
        lambda rank, count: tf.math.top_k(rank, count).indices,
        rank,
        jnp.asarray(count, np.int32),
        shape=(*rank.shape[:-1], count),
        dtype=np.int32,
    )


def _pick(rows: jax.Array, order: jax.Array) -> jax.Array:
    def pick(x: tf.Tensor, order: tf.Tensor) -> tf.Tensor:
        last = rows.ndim - 1
        return tf.raw_ops.GatherV2(params=x, indices=order, axis=last, batch_dims=last)

    return tf_kernel(pick, rows, order, shape=order.shape)
