"""Writing at computed positions.

The operand is viewed as a matrix whose rows are its trailing axes that every window covers whole.
An update is then a list of rows and their numbers, where a negative number drops the row.
"""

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

from ..emit import Context, computing_dtype, jax_rule, tf_kernel
from ..emit.indexing import Windows, clamp_starts, locate, take
from ..ir import free_axes, is_static

# Takes the matrix, the row numbers and the new rows, and returns the new matrix.
type Write = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


@jax_rule("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
def _scatter(
    ctx: Context,
    operand: jax.Array,
    indices: jax.Array,
    updates: jax.Array,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    update_jaxpr: core.Jaxpr,
    update_consts: Sequence[ArrayLike],
    unique_indices: bool,
    indices_are_sorted: bool,
) -> jax.Array:
    if 0 in updates.shape:
        return operand
    numbers = dimension_numbers
    unit_axes = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window = iter(updates.shape[axis] for axis in numbers.update_window_dims)
    windows = locate(
        operand.shape,
        [1 if axis in unit_axes else next(window) for axis in range(operand.ndim)],
        ctx.constants.get(1, indices),
        numbers.scatter_dims_to_operand_dims,
        dict(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims)),
    )
    valid = None if mode == lax.GatherScatterMode.CLIP else windows.valid
    batch_axes = free_axes(updates.ndim, numbers.update_window_dims)
    updates = updates.transpose([*batch_axes, *numbers.update_window_dims])

    assert ctx.primitive is not None
    write: Write
    accumulate = _ACCUMULATORS.get(ctx.primitive.name)
    if ctx.primitive.name == "scatter" and update_jaxpr is None:
        distinct = unique_indices or math.prod(windows.batch) == 1
        write = _assignment(ctx, distinct, may_drop=valid is not None)
    elif accumulate and not (jnp.iscomplexobj(operand) and accumulate in (_minimum, _maximum)):
        write = functools.partial(accumulate, ctx)
    else:
        write = _one_by_one(update_jaxpr, update_consts)
    return _write_rows(write, operand, updates, windows, valid)


@jax_rule("dynamic_update_slice")
def _dynamic_update_slice(
    ctx: Context, operand: jax.Array, update: jax.Array, *starts: jax.Array
) -> jax.Array:
    moving = clamp_starts(ctx, starts, update.shape)
    if not moving or 0 in update.shape:
        return operand if moving else update
    if not ctx.target.shares_buffers:
        return _select_window(operand, update, moving)
    write = _assignment(ctx, distinct=True, may_drop=False)
    return _write_rows(write, operand, update, Windows((), update.shape, moving), None)


def _select_window(x: jax.Array, update: jax.Array, starts: dict[int, ArrayLike]) -> jax.Array:
    inside: Any = True
    for axis, start in starts.items():
        offset = lax.iota(np.int32, x.shape[axis]) - start
        nearest = jnp.clip(offset, 0, jnp.asarray(update.shape[axis] - 1, np.int32))
        if update.shape[axis] != 1:
            update = take(update, nearest, axis)
        inside &= lax.expand_dims(nearest == offset, range(1, x.ndim - axis))
    return jnp.where(inside, update, x)


def _write_rows(
    write: Write, x: jax.Array, updates: jax.Array, windows: Windows, valid: jax.Array | None
) -> jax.Array:
    partial = [axis for axis in range(x.ndim) if windows.sizes[axis] != x.shape[axis]]
    run = range(max([*partial, *windows.starts], default=-1) + 1)
    kept = [axis for axis in run if windows.sizes[axis] != 1]
    rows = windows.positions(x.shape, run, kept)
    if valid is not None:
        rows = jnp.where(lax.expand_dims(valid, range(-len(kept), 0)), rows, np.int32(-1))
    count, width = math.prod(rows.shape), math.prod(x.shape[run.stop :])
    matrix = x.reshape(math.prod(x.shape[: run.stop]), width)
    return write(matrix, rows.reshape(count), updates.reshape(count, width)).reshape(x.shape)


def _assignment(ctx: Context, distinct: bool, may_drop: bool) -> Write:
    if not (distinct and ctx.target.shares_buffers):
        return functools.partial(_assign_last, ctx)

    def assign(matrix: tf.Tensor, rows: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        if may_drop:
            kept = tf.reshape(tf.where(rows >= 0), [-1])
            rows, new = tf.gather(rows, kept), tf.gather(new, kept)
        return tf.tensor_scatter_nd_update(matrix, tf.reshape(rows, [-1, 1]), new)

    return lambda matrix, rows, new: tf_kernel(assign, matrix, rows, new, shape=matrix.shape)


def _assign_last(ctx: Context, matrix: jax.Array, rows: jax.Array, new: jax.Array) -> jax.Array:
    """Of several updates to one row the last wins, as in JAX on a CPU."""
    last = _segments(ctx, tf.math.unsorted_segment_max, lax.iota(np.int32, rows.size), rows, matrix)
    if not is_static(rows.size):  # there may be no row to read
        new = jnp.concatenate([new, lax.full((1, new.shape[1]), 0, new.dtype)])
    return jnp.where((last >= 0)[:, None], take(new, lax.max(last, np.int32(0)), 0), matrix)


def _segments(
    ctx: Context,
    reduce: Callable[..., tf.Tensor],
    data: jax.Array,
    rows: jax.Array,
    matrix: jax.Array,
) -> jax.Array:
    """Reduces `data` by row. Unlike TensorFlow's scatters, these ops are TFLite builtins."""
    height = matrix.shape[0]
    shape = (height, *data.shape[1:])
    if ctx.target.has_segment_ops:
        return tf_kernel(reduce, data, rows, jnp.asarray(height, np.int32), shape=shape)
    # One more row takes what is dropped.
    rows = jnp.where(rows < 0, jnp.asarray(height, np.int32), rows)
    longer = (height + 1, *data.shape[1:])
    if reduce is tf.math.unsorted_segment_prod:  # which no scatter does
        return tf_kernel(reduce, data, rows, jnp.asarray(height + 1, np.int32), shape=longer)[:-1]
    limits = jnp.finfo if jnp.issubdtype(data.dtype, jnp.floating) else jnp.iinfo
    scatter, start = {
        tf.math.unsorted_segment_sum: (tf.tensor_scatter_nd_add, 0),
        tf.math.unsorted_segment_max: (tf.tensor_scatter_nd_max, limits(data.dtype).min),
        tf.math.unsorted_segment_min: (tf.tensor_scatter_nd_min, limits(data.dtype).max),
    }[reduce]
    totals = lax.full(longer, start, data.dtype)
    return tf_kernel(scatter, totals, rows[:, None], data, shape=longer)[:-1]


def _accumulate(
    combine: Callable[..., jax.Array],
    reduce: Callable[..., tf.Tensor],
    ctx: Context,
    matrix: jax.Array,
    rows: jax.Array,
    new: jax.Array,
) -> jax.Array:
    """Reduces the updates to each row, and combines the row with the result."""
    dtype = computing_dtype(matrix.dtype)
    if combine in (lax.max, lax.min) and matrix.dtype.itemsize >= 4:
        dtype = matrix.dtype  # as signed integers, unsigned ones would be out of order
    total = _segments(ctx, reduce, new.astype(dtype), rows, matrix)
    return combine(matrix.astype(dtype), total).astype(matrix.dtype)


_subtract = functools.partial(_accumulate, lax.sub, tf.math.unsorted_segment_sum)
_multiply = functools.partial(_accumulate, lax.mul, tf.math.unsorted_segment_prod)


def _add(ctx: Context, matrix: jax.Array, rows: jax.Array, new: jax.Array) -> jax.Array:
    # Subtracting zero from the untouched rows keeps a negative zero; adding it would not.
    return _subtract(ctx, matrix, rows, -new.astype(computing_dtype(new.dtype)))


def _maximum(ctx: Context, matrix: jax.Array, rows: jax.Array, new: jax.Array) -> jax.Array:
    if not jnp.issubdtype(new.dtype, jnp.floating):
        return _accumulate(lax.max, tf.math.unsorted_segment_max, ctx, matrix, rows, new)
    # The kernel skips NaN and starts from the lowest finite value, so those are tracked apart.
    new = new.astype(computing_dtype(new.dtype))
    kind = jnp.where(jnp.isnan(new), np.int32(2), (new > -np.inf).astype(np.int32))
    kind, largest = (
        _segments(ctx, tf.math.unsorted_segment_max, x, rows, matrix) for x in (kind, new)
    )
    largest = jnp.where(kind == 2, np.nan, jnp.where(kind == 1, largest, -np.inf))
    return lax.max(matrix, largest.astype(matrix.dtype))


def _minimum(ctx: Context, matrix: jax.Array, rows: jax.Array, new: jax.Array) -> jax.Array:
    if jnp.issubdtype(new.dtype, jnp.floating):
        return -_maximum(ctx, -matrix, rows, -new)
    return _accumulate(lax.min, tf.math.unsorted_segment_min, ctx, matrix, rows, new)


def _one_by_one(jaxpr: core.Jaxpr, consts: Sequence[ArrayLike]) -> Write:
    """Applies any combining function, in a loop over the updates."""

    @jax.vmap
    def combine(*pair: jax.Array) -> jax.Array:
        args = [x.astype(aval.dtype) for x, aval in zip(pair, jaxpr.in_avals)]
        return jax.core.eval_jaxpr(jaxpr, consts, *args)[0].astype(pair[0].dtype)

    def step(matrix: jax.Array, update: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        row, new = update
        old = lax.dynamic_index_in_dim(matrix, row, keepdims=False)
        new = jnp.where(row >= 0, combine(old, new), old)
        return lax.dynamic_update_index_in_dim(matrix, new, row, 0), None

    return lambda matrix, rows, new: lax.scan(step, matrix, (rows, new))[0]


_ACCUMULATORS: dict[str, Callable[..., jax.Array]] = {
    "scatter-add": _add,
    "scatter-sub": _subtract,
    "scatter-mul": _multiply,
    "scatter-min": _minimum,
    "scatter-max": _maximum,
}
