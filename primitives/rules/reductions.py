"""Reductions, argmax and argmin, and their cumulative forms."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax import lax
from jax.extend import core
from jax.typing import ArrayLike

from jax2tf._base.dtypes import to_tf
from jax2tf._compat.tensorflow.grappler import pin

from ..emit import BOOL, HALF, Arrays, Context, rule
from ..emit.sums import MAX_IN_TURN, accurate_sum, would_drift
from ..emit.tensors import (
    MAX_BROADCAST_RANK,
    as_signed,
    in_double,
    nan_where,
    reinterpret,
    reshaped,
)
from ..ir import DType, free_axes, is_static

type Combine = Callable[[Arrays, Arrays], Arrays]

_SINGLE = (tf.float32, tf.complex64)
_NARROW_INTEGERS = (tf.int8, tf.int16, tf.uint8, tf.uint16)  # XLA can't accumulate these


def _unmerged(x: tf.Tensor) -> tf.Tensor:
    """Grappler would turn max(sqrt(x)) into sqrt(max(x)), and lose the NaN of a negative x."""
    return pin(x) if tf.is_symbolic_tensor(x) and len(x.op.inputs) == 1 else x


@rule("reduce_sum", widen=HALF)
def _sum(ctx: Context, x: tf.Tensor, *, axes: Sequence[int]) -> tf.Tensor:
    shape = ctx.in_avals[0].shape
    if x.dtype == tf.int32 and ctx.target.saturates_integers:
        return tf.cast(tf.reduce_sum(tf.cast(x, tf.int64), axes), tf.int32)
    too_many_axes = bool(axes) and len(shape) > MAX_BROADCAST_RANK and not ctx.target.has_all_dtypes
    if too_many_axes or (not x.dtype.is_integer and would_drift(ctx, shape, axes)):
        return reshaped(ctx, accurate_sum(ctx, x, shape, axes), ctx.out_aval.shape)
    return tf.reduce_sum(x, axes) if axes else x


@rule("reduce_prod", widen=HALF)
def _product(ctx: Context, x: tf.Tensor, *, axes: Sequence[int]) -> tf.Tensor:
    if x.dtype.is_integer and ctx.target.saturates_integers:
        return _fold(ctx, x, lax.mul, 1, axes)
    if x.dtype not in _SINGLE or not would_drift(ctx, ctx.in_avals[0].shape, axes):
        return tf.reduce_prod(x, axes) if axes else x
    if not ctx.target.has_all_dtypes:
        return _fold(ctx, x, lax.mul, 1, axes)
    return in_double(lambda x: tf.reduce_prod(x, axes), x)


def _extreme(
    on_numbers: Callable[..., tf.Tensor],
    on_booleans: Callable[..., tf.Tensor],
    on_pairs: Callable[..., jax.Array],
    identity: float,
    ctx: Context,
    x: tf.Tensor,
    *,
    axes: Sequence[int],
) -> tf.Tensor:
    if x.dtype.is_complex:
        return _fold(ctx, x, on_pairs, identity, axes)
    reduce = on_booleans if x.dtype == tf.bool else on_numbers
    result = reduce(_unmerged(x), axes)
    if ctx.target.assumes_finite and x.dtype.is_floating:
        # A sum of magnitudes is NaN only if a term is, and XNNPACK makes it quickly.
        total = tf.reduce_sum(tf.abs(x), axes)
        return tf.where(tf.math.is_nan(total), total, result)
    if not (ctx.target.checks_maxima and x.dtype.is_floating):
        return result
    # Under XLA, the reduction drops NaN.
    return nan_where(tf.reduce_any(tf.math.is_nan(x), axes), result)


rule("reduce_max", widen=())(
    functools.partial(_extreme, tf.reduce_max, tf.reduce_any, lax.max, -np.inf)
)
rule("reduce_min", widen=())(
    functools.partial(_extreme, tf.reduce_min, tf.reduce_all, lax.min, np.inf)
)


def _logical(
    on_booleans: Callable[..., tf.Tensor],
    on_bits: Callable[..., jax.Array],
    identity: int,
    ctx: Context,
    x: tf.Tensor,
    *,
    axes: Sequence[int],
) -> tf.Tensor:
    return on_booleans(x, axes) if x.dtype == tf.bool else _fold(ctx, x, on_bits, identity, axes)


def _parity(x: tf.Tensor, axes: Sequence[int]) -> tf.Tensor:
    return tf.equal(tf.reduce_sum(tf.cast(x, tf.int32), axes) % 2, 1)


rule("reduce_and")(functools.partial(_logical, tf.reduce_all, lax.bitwise_and, -1))
rule("reduce_or")(functools.partial(_logical, tf.reduce_any, lax.bitwise_or, 0))
rule("reduce_xor")(functools.partial(_logical, _parity, lax.bitwise_xor, 0))


def _arg_extreme(
    search: Callable[..., tf.Tensor],
    extreme: Callable[..., tf.Tensor],
    ctx: Context,
    x: tf.Tensor,
    *,
    axes: Sequence[int],
    index_dtype: DType,
) -> tf.Tensor:
    (axis,), shape = axes, ctx.in_avals[0].shape
    if len(shape) > MAX_BROADCAST_RANK:
        x = reshaped(ctx, x, [math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])])
        axis = 1
    x = _unmerged(x)
    if x.dtype.is_floating:  # the first NaN wins; TensorFlow's op skips them
        is_best = tf.cast(tf.equal(x, extreme(x, axis, keepdims=True)), tf.int32)
        x, search = tf.where(tf.math.is_nan(x), 2, is_best), tf.argmax
    elif x.dtype == tf.int64 and not ctx.target.has_all_dtypes:
        x, search = tf.cast(tf.equal(x, extreme(x, axis, keepdims=True)), tf.int32), tf.argmax
    found = tf.cast(search(x, axis, output_type=tf.int32), to_tf(ctx.out_aval.dtype))
    return found if x.shape.rank == len(shape) else reshaped(ctx, found, ctx.out_aval.shape)


rule("argmax", widen=BOOL)(functools.partial(_arg_extreme, tf.argmax, tf.reduce_max))
rule("argmin", widen=BOOL)(functools.partial(_arg_extreme, tf.argmin, tf.reduce_min))


@rule("reduce")
def _reduce(
    ctx: Context,
    *operands: tf.Tensor,
    computation: object,
    jaxpr: core.Jaxpr,
    dimensions: Sequence[int],
) -> list[tf.Tensor]:
    count = len(operands) // 2
    on_matrices = jax.vmap(jax.vmap(core.jaxpr_as_fun(jaxpr)))
    return ctx.lower(
        lambda *args: _reduce_in_pairs(
            lambda a, b: on_matrices(*a, *b), args[:count], args[count:], dimensions
        ),
        *operands,
    )


def _fold(
    ctx: Context, x: tf.Tensor, op: Callable[..., jax.Array], identity: float, axes: Sequence[int]
) -> tf.Tensor:
    start = np.asarray(identity).astype(ctx.out_aval.dtype)
    return ctx.lower(lambda x: _reduce_in_pairs(_on_one(op), [x], [start], axes)[0], x)


def _on_one(op: Callable[..., jax.Array]) -> Combine:
    return lambda a, b: [op(a[0], b[0])]


def _reduce_in_pairs(
    combine: Combine, arrays: Arrays, initial: Sequence[ArrayLike], axes: Sequence[int]
) -> list[jax.Array]:
    """Reduces with any associative function, in a number of steps logarithmic in the length."""
    shape = arrays[0].shape
    kept = free_axes(len(shape), axes)
    length, width = (math.prod(shape[axis] for axis in part) for part in (axes, kept))
    rows: Arrays = [
        lax.pad(
            lax.reshape(x, (length, width), (*sorted(axes), *kept)), start, [(1, 0, 0), (0, 0, 0)]
        )
        for x, start in zip(arrays, initial)
    ]
    if not is_static(length):
        rows = [x[-1:] for x in _running(combine, rows, axis=0, reverse=False)]
    while (count := rows[0].shape[0]) > 1:
        even = count - count % 2
        left, right = ([lax.slice_in_dim(x, i, even, 2) for x in rows] for i in (0, 1))
        rows = [jnp.concatenate([pair, x[even:]]) for pair, x in zip(combine(left, right), rows)]
    return [x.reshape([shape[axis] for axis in kept]) for x in rows]


def _running(combine: Combine, arrays: Arrays, axis: int, reverse: bool) -> Arrays:
    """Running totals. Each step combines elements twice as far apart as the one before."""
    shape = arrays[0].shape
    position = lax.iota(np.int32, shape[axis])

    def step(state: tuple[Any, Arrays]) -> tuple[Any, Arrays]:
        distance, totals = state
        source = position + distance if reverse else position - distance
        exists = lax.broadcast_in_dim((source >= 0) & (source < shape[axis]), shape, [axis])
        combined = combine([jnp.take(x, source, axis, mode="clip") for x in totals], totals)
        return distance * 2, [lax.select(exists, new, old) for new, old in zip(combined, totals)]

    state: tuple[Any, Arrays] = (np.int32(1), list(arrays))
    if not is_static(shape[axis]):
        return lax.while_loop(lambda state: state[0] < shape[axis], step, state)[1]
    while state[0] < shape[axis]:
        state = step(state)
    return state[1]


def _accumulate(op: Callable[..., tf.Tensor], x: tf.Tensor, axis: int, reverse: bool) -> tf.Tensor:
    # XLA has these ops for signed integers only, which wrap around to the same bits.
    signed = as_signed(x) if x.dtype.is_unsigned else x
    return reinterpret(op(signed, axis, reverse=reverse), x.dtype)


def _would_drift_along(ctx: Context, x: tf.Tensor, axis: int) -> bool:
    """JAX accumulates in a tree. TensorFlow does so in turn, so its error grows with the length."""
    length = ctx.size(ctx.out_aval.shape[axis])
    is_short = isinstance(length, int) and length <= MAX_IN_TURN
    return x.dtype in _SINGLE and not is_short


@rule("cumsum", widen=(*HALF, *_NARROW_INTEGERS))
def _cumsum(ctx: Context, x: tf.Tensor, *, axis: int, reverse: bool) -> tf.Tensor:
    if not _would_drift_along(ctx, x, axis):
        return _accumulate(tf.cumsum, x, axis, reverse)
    if not ctx.target.has_all_dtypes:
        return _cumulative(lax.add, ctx, x, axis=axis, reverse=reverse)
    return in_double(lambda x: tf.cumsum(x, axis, reverse=reverse), x)


@rule("cumprod", widen=(*HALF, *_NARROW_INTEGERS))
def _cumprod(ctx: Context, x: tf.Tensor, *, axis: int, reverse: bool) -> tf.Tensor:
    if not ctx.target.has_rare_ops:
        return _cumulative(lax.mul, ctx, x, axis=axis, reverse=reverse)
    if _would_drift_along(ctx, x, axis):
        return in_double(lambda x: tf.math.cumprod(x, axis, reverse=reverse), x)
    return _accumulate(tf.math.cumprod, x, axis, reverse)


def _cumulative(
    op: Callable[..., jax.Array], ctx: Context, x: tf.Tensor, *, axis: int, reverse: bool
) -> tf.Tensor:
    return ctx.lower(lambda x: _running(_on_one(op), [x], axis, reverse)[0], x)


rule("cummax", widen=())(functools.partial(_cumulative, lax.max))
rule("cummin", widen=())(functools.partial(_cumulative, lax.min))
rule("cumlogsumexp", widen=HALF)(functools.partial(_cumulative, jnp.logaddexp))
