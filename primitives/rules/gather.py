"""Reading at computed positions."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax import lax
from jax.typing import ArrayLike

from ..emit import Context, jax_rule, tf_kernel
from ..emit.indexing import Windows, clamp_starts, locate, take
from ..emit.tensors import MAX_RANK
from ..ir import Dim, free_axes


@jax_rule("gather")
def _gather(
    ctx: Context,
    operand: jax.Array,
    indices: jax.Array,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[Dim],
    mode: lax.GatherScatterMode,
    fill_value: ArrayLike,
    unique_indices: bool,
    indices_are_sorted: bool,
) -> jax.Array:
    numbers = dimension_numbers
    windows = locate(
        operand.shape,
        slice_sizes,
        ctx.constants.get(1, indices),
        numbers.start_index_map,
        dict(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims)),
    )
    batch_axes = free_axes(ctx.out_aval.ndim, numbers.offset_dims)
    result = _read(operand, windows, numbers, batch_axes)
    if mode != lax.GatherScatterMode.FILL_OR_DROP or windows.valid is None:
        return result

    shape = [size if axis in batch_axes else 1 for axis, size in enumerate(result.shape)]
    valid = windows.valid.reshape(shape)
    if result.dtype == np.float32 and np.isnan(fill_value) and ctx.target.selects_slowly:
        # Every embedding lookup comes here, and a broadcast add is much faster than a select.
        return result + jnp.where(valid, np.float32(-0.0), np.float32(np.nan))
    return jnp.where(valid, result, np.asarray(fill_value).astype(result.dtype))


def _read(
    x: jax.Array, windows: Windows, numbers: lax.GatherDimensionNumbers, batch_axes: Sequence[int]
) -> jax.Array:
    """One GatherV2 along the run of axes that holds all the indexed ones, so `x` never moves."""
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    placed = dict(zip(free_axes(x.ndim, dropped), numbers.offset_dims))
    indexed = [*windows.starts, *dropped]
    run = range(min(indexed), max(indexed) + 1) if indexed else range(0)
    limits = [x.shape[axis] if axis in run else size for axis, size in enumerate(windows.sizes)]
    if tuple(limits) != x.shape:
        x = lax.slice(x, [0] * x.ndim, limits)
    positions = windows.positions(x.shape, run, [axis for axis in run if axis in placed])
    result = take(lax.collapse(x, run.start, run.stop), positions, run.start)
    offsets = list(placed.values())
    return result.transpose(np.argsort([*offsets[: run.start], *batch_axes, *offsets[run.start :]]))


@jax_rule("dynamic_slice")
def _dynamic_slice(
    ctx: Context, operand: jax.Array, *starts: jax.Array, slice_sizes: Sequence[Dim]
) -> jax.Array:
    moving = clamp_starts(ctx, starts, slice_sizes)
    if not moving:
        return operand
    if operand.ndim > MAX_RANK:
        for axis, start in moving.items():
            operand = take(operand, start + lax.iota(np.int32, slice_sizes[axis]), axis)
        return operand

    def cut(x: tf.Tensor, *moved: tf.Tensor) -> tf.Tensor:
        begin = dict(zip(moving, moved))
        sizes = [
            ctx.size(slice_sizes[axis]) if axis in begin else -1 for axis in range(operand.ndim)
        ]
        return tf.slice(x, [begin.get(axis, 0) for axis in range(operand.ndim)], sizes)

    return tf_kernel(cut, operand, *moving.values(), shape=slice_sizes)
