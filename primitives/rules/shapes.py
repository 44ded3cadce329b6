"""Making, reshaping, cutting and joining arrays."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from jax.core import max_dim

from jax2tf._base.dtypes import physical_shape, to_tf

from ..emit import Context, one_to_one, rule
from ..emit.tensors import (
    MAX_RANK,
    along_axis,
    broadcast,
    is_all_zeros,
    refuse_empty_axes,
    reshaped,
    zeros,
)
from ..ir import Dim, DType, is_static

# The decorator for rules whose ops lack some types, float8 for one, or uint32 in TFLite.
moving = functools.partial(rule, widen=())

one_to_one({"squeeze": lambda x, *, dimensions: tf.squeeze(x, dimensions) if dimensions else x})
one_to_one(
    {
        "concatenate": lambda *parts, dimension: tf.concat(parts, dimension),
        "stack": lambda *parts, axis: tf.stack(parts, axis),
        "transpose": lambda x, *, permutation: tf.transpose(x, permutation),
    },
    widen=(),
)


@rule("reshape")
def _reshape(
    ctx: Context, x: tf.Tensor, *, new_sizes: Sequence[Dim], dimensions: Sequence[int] | None = None
) -> tf.Tensor:
    if dimensions is not None:
        x = tf.transpose(x, [*dimensions, *range(len(dimensions), x.shape.rank)])
    return reshaped(ctx, x, physical_shape(ctx.out_aval))


@moving("broadcast_in_dim")
def _broadcast_in_dim(
    ctx: Context, x: tf.Tensor, *, shape: Sequence[Dim], broadcast_dimensions: Sequence[int]
) -> tf.Tensor:
    if list(broadcast_dimensions) != sorted(broadcast_dimensions):
        x = tf.transpose(x, np.argsort(broadcast_dimensions))
    placed = dict(zip(broadcast_dimensions, ctx.in_avals[0].shape))
    aligned = tuple(placed.get(axis, 1) for axis in range(len(shape)))
    first = 0 if aligned == tuple(shape) else min(placed, default=len(shape))
    aligned = aligned[first:]  # broadcasting adds the leading axes itself
    if len(aligned) > len(placed):
        new_axes = [axis - first for axis in range(first, len(shape)) if axis not in placed]
        x = tf.expand_dims(x, new_axes[0]) if len(new_axes) == 1 else reshaped(ctx, x, aligned)
    return broadcast(ctx, x, aligned, shape)


@moving("rev")
def _reverse(ctx: Context, x: tf.Tensor, *, dimensions: Sequence[int]) -> tf.Tensor:
    shape = ctx.out_aval.shape
    if len(shape) > MAX_RANK:
        for axis in dimensions:
            x = along_axis(ctx, lambda view: tf.reverse(view, [1]), x, shape, axis, shape[axis])
        return x
    if not ctx.target.has_rare_ops:  # such as reversing axes that are not neighbours
        return functools.reduce(lambda x, axis: tf.reverse(x, [axis]), dimensions, x)
    return tf.reverse(x, dimensions)


@moving("slice")
def _slice(
    ctx: Context,
    x: tf.Tensor,
    *,
    start_indices: Sequence[Dim],
    limit_indices: Sequence[Dim],
    strides: Sequence[Dim] | None = None,
) -> tf.Tensor:
    return _cut(ctx, x, ctx.in_avals[0].shape, start_indices, limit_indices, strides)


def _cut(
    ctx: Context,
    x: tf.Tensor,
    shape: Sequence[Dim],
    starts: Sequence[Dim],
    limits: Sequence[Dim],
    strides: Sequence[Dim] | None = None,
) -> tf.Tensor:
    strides = strides or [1] * len(shape)
    to_end = [limit == size for limit, size in zip(limits, shape)]
    if all(to_end) and all(start == 0 for start in starts) and all(step == 1 for step in strides):
        return x
    if len(shape) > MAX_RANK:
        return _cut_each_axis(ctx, x, list(shape), list(zip(starts, limits, strides)))
    return tf.strided_slice(
        x,
        ctx.shape(starts),
        ctx.shape([0 if whole else limit for limit, whole in zip(limits, to_end)]),
        ctx.shape(strides),
        end_mask=sum(1 << axis for axis, whole in enumerate(to_end) if whole),
    )


def _cut_each_axis(
    ctx: Context, x: tf.Tensor, shape: list[Dim], ranges: Sequence[tuple[Dim, Dim, Dim]]
) -> tf.Tensor:
    for axis, (start, limit, step) in enumerate(ranges):
        if (start, limit, step) != (0, shape[axis], 1):
            part = slice(None), slice(*map(ctx.size, (start, limit, step)))
            size = (limit - start + step - 1) // step
            x = along_axis(ctx, operator.itemgetter(part), x, shape, axis, size)
            shape[axis] = size
    return x


@moving("unstack")
def _unstack(ctx: Context, x: tf.Tensor, *, axis: int) -> list[tf.Tensor]:
    count = len(ctx.out_avals)
    # TFLite's Unpack has few types. A PRNG key's words should convert from any graph.
    if x.dtype == tf.uint32 or not (ctx.target.has_all_dtypes or x.dtype in (tf.float32, tf.int32)):
        return [x[(slice(None),) * axis + (index,)] for index in range(count)]
    return tf.unstack(x, count, axis)


@moving("split")
def _split(ctx: Context, x: tf.Tensor, *, sizes: Sequence[Dim], axis: int) -> list[tf.Tensor]:
    if x.dtype == tf.bool and not ctx.target.has_all_dtypes:
        return [part > 0 for part in _split(ctx, tf.cast(x, tf.int32), sizes=sizes, axis=axis)]
    return tf.split(x, ctx.shape(sizes), axis, num=len(sizes))


@moving("tile")
def _tile(ctx: Context, x: tf.Tensor, *, reps: Sequence[Dim]) -> tf.Tensor:
    return tf.tile(x, ctx.shape(reps)) if reps else x


@moving("pad")
def _pad(
    ctx: Context, x: tf.Tensor, value: tf.Tensor, *, padding_config: Sequence[Sequence[Dim]]
) -> tf.Tensor:
    shape, target = list(ctx.in_avals[0].shape), ctx.out_aval.shape
    if 0 in shape or 0 in target:
        return broadcast(ctx, value, (), target)
    # Symbolic edges come from the gradient of a strided slice, and make up for an empty axis.
    dilated = [i for i, (*edge, gap) in enumerate(padding_config) if gap != 0 and is_static(*edge)]
    x = refuse_empty_axes(ctx, x, shape, dilated)
    fill = None if is_all_zeros(ctx.constant(1)) else value

    # Interior padding follows each element, the last too, so the high edge needs that much less.
    edges = []
    for axis, (low, high, interior) in enumerate(padding_config):
        if interior != 0:
            x = _spread(ctx, x, shape, axis, interior, fill)
            shape[axis] *= interior + 1
        edges.append((low, high - interior))
    grown = [(max_dim(low, 0), max_dim(high, 0)) for low, high in edges]
    at_once = len(shape) <= MAX_RANK
    for axis, edge in enumerate(grown):
        size = shape[axis] + sum(edge)
        if not at_once and edge != (0, 0):
            pad = functools.partial(_pad_edges, ctx, edges=[(0, 0), edge, (0, 0)], fill=fill)
            x = along_axis(ctx, pad, x, shape, axis, size)
        shape[axis] = size
    if at_once:
        x = _pad_edges(ctx, x, grown, fill)
    starts = [max_dim(-low, 0) for low, _ in edges]
    return _cut(ctx, x, shape, starts, [start + size for start, size in zip(starts, target)])


def _spread(
    ctx: Context, x: tf.Tensor, shape: list[Dim], axis: int, gap: Dim, fill: tf.Tensor | None
) -> tf.Tensor:
    """Puts `gap` fill values after each element along an axis."""
    before, after = shape[: axis + 1], shape[axis + 1 :]
    rows = reshaped(ctx, x, [math.prod(before), 1, math.prod(after)])
    rows = _pad_edges(ctx, rows, [(0, 0), (0, gap), (0, 0)], fill)
    return reshaped(ctx, rows, [*shape[:axis], shape[axis] * (gap + 1), *after])


def _pad_edges(
    ctx: Context, x: tf.Tensor, edges: Sequence[tuple[Dim, Dim]], fill: tf.Tensor | None
) -> tf.Tensor:
    """Pads with `fill`, or else with zeros by the op that fuses into convolutions."""
    if all(edge == (0, 0) for edge in edges):
        return x
    paddings = [[ctx.size(low), ctx.size(high)] for low, high in edges]
    if fill is None:
        return tf.raw_ops.Pad(input=x, paddings=paddings)
    return tf.raw_ops.PadV2(input=x, paddings=paddings, constant_values=fill)


@moving("iota")
def _iota(ctx: Context, *, dtype: DType, shape: Sequence[Dim], dimension: int) -> tf.Tensor:
    counts = tf.cast(tf.range(ctx.size(shape[dimension])), to_tf(ctx.out_aval.dtype))
    aligned = (shape[dimension],) + (1,) * (len(shape) - dimension - 1)
    return broadcast(ctx, reshaped(ctx, counts, aligned) if aligned[1:] else counts, aligned, shape)


@rule("empty", "empty2", "zeros_like")
def _zeros(ctx: Context, *operands: tf.Tensor, **params: Any) -> tf.Tensor:
    return zeros(ctx, ctx.out_aval)


@rule("dim_as_value")
def _size_as_value(ctx: Context, *, dim: Dim) -> tf.Tensor:
    return tf.cast(ctx.size(dim), to_tf(ctx.out_aval.dtype))


@rule("dimension_size")
def _dimension_size(ctx: Context, x: tf.Tensor, *, dimension: int) -> tf.Tensor:
    return _size_as_value(ctx, dim=ctx.in_avals[0].shape[dimension])
