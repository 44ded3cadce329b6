"""Turning the start indices of gathers, scatters and dynamic slices into flat positions."""

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax import lax

from jax2tf._base.types import Shape

from ..ir import Dim, is_static
from .context import Context
from .kernel import tf_kernel

_INT32_MAX = np.iinfo(np.int32).max


@dataclasses.dataclass(frozen=True)
class Windows:
    """A batch of windows into an array. Every start is in bounds."""

    batch: Shape
    sizes: Sequence[Dim]
    # By operand axis; a missing axis starts at zero. Each broadcasts to `batch`.
    starts: Mapping[int, Any]
    # Which windows were in bounds before clamping; None if all were.
    valid: jax.Array | None = None

    def positions(self, shape: Sequence[Dim], axes: range, kept: Sequence[int]) -> jax.Array:
        """Indices into `axes` merged into one, shaped as the batch and then the `kept` sizes."""
        result = (*self.batch, *(self.sizes[axis] for axis in kept))
        strides = {axis: math.prod(shape[axis + 1 : axes.stop]) for axis in axes}
        terms = []
        for index, axis in enumerate(kept, len(self.batch)):
            if self.sizes[axis] != 1:
                terms.append(_scaled(_iota_along(result, index), strides[axis]))
        for axis, start in self.starts.items():
            unit_axes = range(-len(kept), 0) if jnp.ndim(start) else ()
            terms.append(lax.expand_dims(_scaled(start, strides[axis]), unit_axes))
        total = functools.reduce(operator.add, terms) if terms else np.int32(0)
        return jnp.broadcast_to(total, result)


def locate(
    shape: Sequence[Dim],
    sizes: Sequence[Dim],
    indices: jax.Array | np.ndarray,
    index_axes: Sequence[int],
    batching: Mapping[int, int],
) -> Windows:
    """The windows of a gather or scatter. `batching` maps operand axes to axes of `indices`."""
    batch = indices.shape[:-1]
    starts = {axis: _iota_along(batch, of) for axis, of in batching.items() if shape[axis] != 1}
    checks = []
    given: Any
    for column, axis in enumerate(index_axes):
        limit = shape[axis] - sizes[axis]
        if isinstance(indices, np.ndarray):
            given = indices[..., column]
        else:
            given = lax.index_in_dim(indices, column, -1) if len(index_axes) > 1 else indices
            given = given.reshape(batch)
        start, unchanged = _clamp(given, limit)
        if limit != 0:
            starts[axis] = start
        if unchanged is not None:
            checks.append(unchanged)
    valid = functools.reduce(operator.and_, checks) if checks else None
    return Windows(batch, sizes, starts, valid)


def clamp_starts(ctx: Context, starts: Sequence[jax.Array], sizes: Sequence[Dim]) -> dict[int, Any]:
    """Where a dynamic slice really starts, on the axes that it doesn't cover whole."""
    first = len(ctx.in_avals) - len(starts)
    return {
        axis: _clamp(ctx.constants.get(first + axis, starts[axis]), length - size)[0]
        for axis, (length, size) in enumerate(zip(ctx.in_avals[0].shape, sizes))
        if length != size
    }


def _clamp(start: Any, limit: Dim) -> tuple[Any, Any]:
    """`start` as an int32 in [0, limit], and where that left it alone (None: everywhere)."""
    if isinstance(start, np.ndarray) and is_static(limit):
        known = np.clip(start.astype(np.float64), 0, limit).astype(np.int32)
        return known, None if np.all(known == start) else jnp.asarray(known == start)
    start = _saturate_to_int32(jnp.asarray(start))
    clamped = lax.min(lax.max(start, np.int32(0)), jnp.asarray(limit, np.int32))
    return clamped, clamped == start


def _saturate_to_int32(index: jax.Array) -> jax.Array:
    if index.dtype == np.uint32:
        signed = index.astype(np.int32)
        return jnp.where(signed < 0, np.int32(_INT32_MAX), signed)
    if index.dtype.itemsize == 8:
        index = jnp.clip(index, 0 if index.dtype == np.uint64 else -1, _INT32_MAX)
    return index.astype(np.int32)


def _iota_along(shape: Sequence[Dim], axis: int) -> jax.Array:
    thin = [size if i == axis else 1 for i, size in enumerate(shape)]
    return lax.iota(np.int32, shape[axis]).reshape(thin)


def _scaled(index: Any, stride: Dim) -> Any:
    return index if stride == 1 else index * jnp.asarray(stride, np.int32)


def take(x: jax.Array, positions: jax.Array, axis: int) -> jax.Array:
    """`jnp.take` for positions that are known to be in bounds."""
    shape = (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])
    return tf_kernel(
        lambda x, positions: tf.raw_ops.GatherV2(params=x, indices=positions, axis=axis),
        x,
        positions,
        shape=shape,
    )
