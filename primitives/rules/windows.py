"""Reductions over sliding windows, and their derivatives."""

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

from ..emit import Arrays, Context, Declined, computing_dtype, jax_rule, tf_kernel
from ..emit.indexing import take
from ..emit.window import MAX_TAPS, Axis, named_padding, pad_axes, take_windows
from ..ir import Dim, DType, is_static

# Windows of up to this many elements are spelled out as slices; larger ones use a loop or a gather.
_MAX_UNROLLED = 16


def _axes(
    counts: Sequence[Dim],
    *,
    window_dimensions: Sequence[Dim],
    window_strides: Sequence[Dim],
    padding: Sequence[tuple[Dim, Dim]],
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
    **unknown: Any,
) -> list[Axis]:
    if unknown:
        raise Declined(f"its rule does not know the parameters {sorted(unknown)}")
    ones = [1] * len(counts)
    dilations = base_dilation or ones, window_dilation or ones
    return list(map(Axis, window_dimensions, counts, window_strides, padding, *dilations))


@jax_rule("reduce_window_sum")
def _reduce_window_sum(ctx: Context, operand: jax.Array, **window: Any) -> jax.Array:
    axes = _axes(ctx.out_aval.shape, **window)
    x = operand.astype(computing_dtype(operand.dtype))
    pools = x.dtype == np.float32 and not _are_few_and_large(axes)
    if ctx.target.assumes_finite:  # XNNPACK's kernel for a short line also reads the next element
        pools &= sum(not axis.is_trivial for axis in axes) > 1
    if pools and (images := _as_images(x, axes)):
        result = _sum_pool(ctx, *images).reshape(ctx.out_aval.shape)
    else:
        result = _reduce_each_axis(lax.add, lax.reduce_sum, 0, x, axes)
    return result.astype(operand.dtype)


def _are_few_and_large(axes: Sequence[Axis]) -> bool:
    """Whether pooling would drift, and a copy of every window costs little more than the input."""
    taps = math.prod(axis.size for axis in axes)
    if not is_static(taps, *(axis.stride for axis in axes)) or taps <= MAX_TAPS:
        return False
    return all(axis.count == 1 or axis.size <= 4 * axis.stride for axis in axes)


@jax_rule("reduce_window_max")
def _reduce_window_max(ctx: Context, operand: jax.Array, **window: Any) -> jax.Array:
    return _window_max(ctx, operand, _axes(ctx.out_aval.shape, **window))


@jax_rule("reduce_window_min")
def _reduce_window_min(ctx: Context, operand: jax.Array, **window: Any) -> jax.Array:
    reverse = lax.neg if jnp.issubdtype(operand.dtype, jnp.inexact) else lax.bitwise_not
    return reverse(_window_max(ctx, reverse(operand), _axes(ctx.out_aval.shape, **window)))


def _window_max(ctx: Context, x: jax.Array, axes: Sequence[Axis]) -> jax.Array:
    def exact() -> jax.Array:
        return _reduce_each_axis(lax.max, lax.reduce_max, _lowest(x.dtype), x, axes)

    images = _as_images(x, axes) if x.dtype in (np.float32, jnp.bfloat16) else None
    if not images or not all(map(_always_sees_input, images[1])):
        return exact()

    def pooled() -> jax.Array:
        return _pool(tf.nn.max_pool2d, -np.inf, *images).reshape([axis.count for axis in axes])

    # MaxPool skips NaN and turns -inf into a finite number. One sum shows that neither is there.
    finite = abs(lax.reduce_sum(x, range(x.ndim))) < np.inf
    for axis in images[1]:
        if not axis.has_windows:  # MaxPool refuses a window that is longer than its input
            finite &= jnp.asarray(axis.count) > 0
    return lax.cond(finite, pooled, exact) if ctx.target.checks_maxima else pooled()


def _always_sees_input(axis: Axis) -> bool:
    """Whether no window lies wholly in the padding. Symbolic amounts come from "SAME"."""
    return not is_static(*axis.padding) or max(axis.padding) < axis.size


def _lowest(dtype: DType) -> float:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min
    return False if dtype == np.bool_ else -np.inf


def _as_images(x: jax.Array, axes: Sequence[Axis]) -> tuple[jax.Array, list[Axis]] | None:
    """`x` as NHWC images and their two spatial axes, if TensorFlow's pooling ops can take it."""
    moving = [index for index, axis in enumerate(axes) if not axis.is_trivial]
    if not moving or moving[-1] - moving[0] > 1 or 0 in x.shape:
        return None
    first, stop = moving[0], moving[-1] + 1
    spatial = list(axes[first:stop])
    if any(
        a.dilation > 1 or a.base_dilation > 1 or not is_static(a.size, a.stride) for a in spatial
    ):
        return None
    channels, sizes = math.prod(x.shape[stop:]), x.shape[first:stop]
    if not is_static(channels):
        return None
    if len(spatial) == 1:
        spatial, sizes = [Axis(1, 1, spatial[0].stride), *spatial], (1, *sizes)
    return x.reshape(math.prod(x.shape[:first]), *sizes, channels), spatial


def _pool(
    pool: Callable[..., tf.Tensor], fill: float, x: jax.Array, axes: Sequence[Axis]
) -> jax.Array:
    if not (padding := named_padding(x, axes)):
        (x, axes), padding = pad_axes(x, fill, axes), "VALID"
    sizes, strides = [axis.size for axis in axes], [axis.stride for axis in axes]
    shape = (x.shape[0], *(axis.count for axis in axes), x.shape[-1])
    return tf_kernel(lambda x: pool(x, sizes, strides, padding), x, shape=shape)


def _sum_pool(ctx: Context, x: jax.Array, axes: Sequence[Axis]) -> jax.Array:
    sizes = [int(axis.size) for axis in axes]
    count = math.prod(sizes)
    # XNNPACK's average of a NaN is -inf.
    can_average = count.bit_count() == 1 and count <= MAX_TAPS and not ctx.target.assumes_finite
    if can_average and all(axis.has_windows for axis in axes):
        x, axes = pad_axes(x, 0, axes)  # AvgPool would leave its own padding out of the count
        return _pool(tf.nn.avg_pool2d, 0, x, axes) * np.float32(count)
    if not is_static(*(amount for axis in axes for amount in axis.padding)):
        x, axes = pad_axes(x, 0, axes)
    # Only a power of two undoes an average exactly, and programs compare sums that are counts.
    return lax.conv_general_dilated(
        x,
        jnp.ones((*sizes, 1, x.shape[-1]), x.dtype),
        [axis.stride for axis in axes],
        [(axis.padding[0], axis.padding[1]) for axis in axes],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1],
    )


def _reduce_each_axis(
    combine: Callable[..., jax.Array],
    reduce: Callable[..., jax.Array],
    identity: float,
    x: jax.Array,
    axes: Sequence[Axis],
) -> jax.Array:
    """Sums and maxima of a box can be taken along one axis after another."""
    x, axes = pad_axes(x, identity, axes, first=0)
    for index, axis in enumerate(axes):
        if axis.is_trivial:
            continue
        if is_static(axis.size, axis.stride) and axis.size <= _MAX_UNROLLED:
            x = functools.reduce(
                combine, [_element(x, {index: (axis, i)}) for i in range(axis.size)]
            )
        else:
            x = reduce(take_windows(x, index, axis), [index + 1])
    return x


def _element(x: jax.Array, offsets: dict[int, tuple[Axis, Any]]) -> jax.Array:
    """One element of every window, given its offset along each axis."""
    starts, limits, strides = [0] * x.ndim, list(x.shape), [1] * x.ndim
    for index, (axis, offset) in offsets.items():
        start = offset * axis.dilation
        if is_static(axis.count, axis.stride) and not isinstance(start, jax.Array):
            starts[index], strides[index] = start, axis.stride
            limits[index] = start + (axis.count - 1) * axis.stride + 1
        else:
            x = take(x, lax.iota(np.int32, axis.count) * axis.stride + start, index)
            limits[index] = axis.count
    whole = tuple(limits) == x.shape and not any(starts) and set(strides) <= {1}
    return x if whole else lax.slice(x, starts, limits, strides)


def _fold(
    combine: Callable[[Arrays, Arrays], Arrays],
    arrays: Arrays,
    axes: Sequence[Axis],
    initial: Arrays | None = None,
) -> Arrays:
    """Combines each window's elements in order, from `initial` or else from the first."""
    sizes = [axis.size for axis in axes]

    def elements(flat: Any) -> Arrays:
        offsets = {}
        for index, axis in reversed(list(enumerate(axes))):
            if not axis.is_trivial:
                flat, offset = divmod(flat, axis.size)
                offsets[index] = (axis, offset)
        return [_element(x, offsets) for x in arrays]

    def step(flat: Any, state: Arrays) -> Arrays:
        return list(combine(state, elements(flat)))

    first, state = (1, elements(0)) if initial is None else (0, list(initial))
    count = math.prod(sizes)
    if is_static(count) and count <= _MAX_UNROLLED:
        return functools.reduce(lambda state, flat: step(flat, state), range(first, count), state)
    return lax.fori_loop(np.int32(first), jnp.asarray(count, np.int32), step, state)


@jax_rule("reduce_window", widen=None)
def _reduce_window(
    ctx: Context,
    *operands: jax.Array,
    jaxpr: core.Jaxpr,
    consts: Sequence[ArrayLike],
    **window: Any,
) -> Arrays:
    shape, half = ctx.out_aval.shape, len(operands) // 2
    axes = _axes(shape, **window)
    padded = [pad_axes(x, fill, axes, first=0)[0] for x, fill in zip(operands, operands[half:])]
    combine = functools.partial(jax.core.eval_jaxpr, jaxpr, consts)
    for _ in shape:
        combine = jax.vmap(combine)
    initial = [jnp.broadcast_to(value, shape) for value in operands[half:]]
    return _fold(lambda state, new: combine(*state, *new), padded, axes, initial)


def _selected(
    select: core.Primitive,
    operand: jax.Array,
    payload: jax.Array,
    fill: int,
    axes: Sequence[Axis],
    *,
    from_fill: bool,
) -> jax.Array:
    """The payload of the element that `select` prefers in each window. `fill` is the padding's."""

    def keep(best: Arrays, new: Arrays) -> Arrays:
        stays = select.bind(best[0], new[0])
        return [lax.select(stays, *pair) for pair in zip(best, new)]

    pairs = [(operand, _loser(select, operand.dtype)), (payload, np.asarray(fill))]
    padded = [pad_axes(x, value, axes, first=0)[0] for x, value in pairs]
    shape = [axis.count for axis in axes]
    initial = [jnp.full(shape, value, x.dtype) for x, value in pairs] if from_fill else None
    return _fold(keep, padded, axes, initial)[1]


def _loser(select: core.Primitive, dtype: DType) -> np.ndarray:
    lowest = np.asarray(_lowest(dtype), dtype)
    if select.name == "ge":
        return lowest
    return -lowest if jnp.issubdtype(dtype, jnp.inexact) else ~lowest


@jax_rule("select_and_gather_add")
def _select_and_gather_add(
    ctx: Context,
    tangents: jax.Array,
    operand: jax.Array,
    *,
    select_prim: core.Primitive,
    **window: Any,
) -> jax.Array:
    axes = _axes(ctx.out_aval.shape, **window)
    return _selected(select_prim, operand, tangents, 0, axes, from_fill=True)


@jax_rule("select_and_scatter_add")
def _select_and_scatter_add(
    ctx: Context,
    source: jax.Array,
    operand: jax.Array,
    *,
    select_prim: core.Primitive,
    **window: Any,
) -> jax.Array:
    result = jnp.zeros(operand.size, computing_dtype(source.dtype))
    if 0 not in source.shape:
        axes = _axes(source.shape, **window)
        positions = lax.iota(np.int32, operand.size).reshape(operand.shape)
        chosen = _selected(select_prim, operand, positions, -1, axes, from_fill=False)
        updates = source.ravel().astype(result.dtype)
        result = result.at[chosen.ravel()].add(updates, wrap_negative_indices=False)
    return result.reshape(operand.shape).astype(source.dtype)
