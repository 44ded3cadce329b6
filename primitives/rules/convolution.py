"""Convolutions. Each step below removes one feature that TensorFlow's kernels lack."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax import lax

from jax2tf._base.types import Shape
from jax2tf._compat.tensorflow.grappler import pin

from ..emit import Context, jax_rule, tf_kernel
from ..emit.tensors import extend_to, in_double, refuse_empty_axes
from ..emit.window import MAX_TAPS, Axis, named_padding, pad_axes, take_windows
from ..ir import Dim, DType, is_static
from .dot import product_dtype


@jax_rule("conv_general_dilated")
def _conv_general_dilated(
    ctx: Context,
    lhs: jax.Array,
    rhs: jax.Array,
    *,
    window_strides: Sequence[int],
    padding: Sequence[tuple[Dim, Dim]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    preferred_element_type: DType,
    flipped: bool = False,
) -> jax.Array:
    if flipped:  # see passes/layout/flip_kernel.py
        rhs = lax.rev(rhs.mT, range(rhs.ndim - 2))
    if 0 in lhs.shape or 0 in rhs.shape:
        return jnp.zeros(ctx.out_aval.shape, ctx.out_aval.dtype)
    lhs_spec, rhs_spec, out_spec = dimension_numbers
    dtype = product_dtype(ctx)
    x = lhs.astype(dtype).transpose(lhs_spec[0], *lhs_spec[2:], lhs_spec[1])
    kernel = rhs.astype(dtype).transpose(*rhs_spec[2:], rhs_spec[1], rhs_spec[0])
    counts = [ctx.out_aval.shape[axis] for axis in out_spec[2:]]
    axes = list(
        map(Axis, kernel.shape, counts, window_strides, padding, lhs_dilation, rhs_dilation)
    )
    if batch_group_count == 1:
        result = _convolve(ctx, x, kernel, axes, feature_group_count)
    else:
        result = _batch_grouped(ctx, x, kernel, axes, batch_group_count)
    order = np.argsort([out_spec[0], *out_spec[2:], out_spec[1]])
    return result.transpose(order).astype(ctx.out_aval.dtype)


def _convolve(
    ctx: Context, x: jax.Array, kernel: jax.Array, axes: Sequence[Axis], groups: Dim
) -> jax.Array:
    """Convolves `x[batch, *space, in]` with `kernel[*space, in / groups, out]`."""
    if jnp.iscomplexobj(x):
        real = functools.partial(_convolve, ctx, axes=axes, groups=groups)
        return lax.complex(
            real(x.real, kernel.real) - real(x.imag, kernel.imag),
            real(x.real, kernel.imag) + real(x.imag, kernel.real),
        )
    if not axes:
        return _grouped_product(x, kernel, groups)
    simple = groups == 1 and all(axis.dilation == 1 for axis in axes)
    # In a kernel's gradient, the features that are summed are the batch.
    has_kernel = ctx.target.has_open_kernels or is_static(*kernel.shape, x.shape[-1])
    has_kernel &= jnp.issubdtype(x.dtype, jnp.floating) and len(axes) <= (3 if simple else 2)
    if not has_kernel:
        return _fold_first_axis(ctx, x, kernel, axes, groups)
    if len(axes) == 1:
        x, kernel = jnp.expand_dims(x, 1), jnp.expand_dims(kernel, 0)
        unit = Axis(1, 1, axes[0].stride)  # the depthwise kernel wants equal strides
        return _convolve(ctx, x, kernel, [unit, *axes], groups).squeeze(1)
    if any(axis.base_dilation > 1 for axis in axes):
        if simple and all(axis.stride == 1 and is_static(axis.size) for axis in axes):
            return _transposed(ctx, x, kernel, axes)
        x, axes = pad_axes(x, 0, axes)

    taps = math.prod(kernel.shape[:-2])
    is_depthwise = groups != 1 and kernel.shape[-2] == 1
    adds_in_turn = ctx.target.sums_in_turn or is_depthwise
    if adds_in_turn and is_static(taps) and taps > MAX_TAPS and x.dtype == np.float32:
        return _in_two_parts(ctx, x, kernel, axes, groups)
    stride, dilated = axes[0].stride, any(axis.dilation > 1 for axis in axes)
    if is_depthwise and stride == axes[1].stride and (stride == 1 or not dilated):
        return _depthwise(ctx, x, kernel, axes)
    return _dense(ctx, x, kernel, axes)


def _in_two_parts(
    ctx: Context, x: jax.Array, kernel: jax.Array, axes: Sequence[Axis], groups: Dim
) -> jax.Array:
    """Halves the kernel's longest axis, so that its terms are added in a tree."""
    x, axes = pad_axes(x, 0, axes)
    index = int(np.argmax(kernel.shape[:-2]))
    axis = axes[index]

    def part(start: int, stop: int) -> jax.Array:
        shorter = dataclasses.replace(axis, size=stop - start)
        margins = start * axis.dilation, (axis.size - stop) * axis.dilation
        covered = _crop(x, index + 1, *margins)
        weights = lax.slice_in_dim(kernel, start, stop, axis=index)
        return _convolve(
            ctx, covered, weights, [*axes[:index], shorter, *axes[index + 1 :]], groups
        )

    return part(0, axis.size // 2) + part(axis.size // 2, axis.size)


def _crop(x: jax.Array, axis: int, low: int, high: int) -> jax.Array:
    """A slice that is empty, rather than an error, if the axis turns out to be too short."""
    shape = list(x.shape)
    shape[axis] = jax.core.max_dim(shape[axis] - low - high, 0)
    kept = (slice(None),) * axis + (slice(low, -high or None),)
    return tf_kernel(lambda x: x[kept], x, shape=shape)


def _batch_grouped(
    ctx: Context, x: jax.Array, kernel: jax.Array, axes: Sequence[Axis], groups: Dim
) -> jax.Array:
    """The form that the gradient of a grouped convolution takes with respect to its kernel."""
    depthwise = (
        x.shape[0] == groups
        and x.dtype == np.float32
        and len(axes) == 2
        and all(axis.stride == 1 and axis.dilation == axes[0].dilation for axis in axes)
    )
    if not (depthwise and ctx.target.has_rare_ops):  # groups of the batch become groups of features
        x = jnp.moveaxis(x.reshape(groups, x.shape[0] // groups, *x.shape[1:]), 0, -2)
        return _convolve(ctx, lax.collapse(x, -2), kernel, axes, groups)
    shape = (axes[0].count, axes[1].count, groups, kernel.shape[-1] // groups)
    strides = [1, axes[0].dilation, axes[0].dilation, 1]
    terms = math.prod(kernel.shape[:-1])

    def gradient(images: tf.Tensor, cotangents: tf.Tensor) -> tf.Tensor:
        sizes = ctx.shape(shape)
        sums = tf.nn.depthwise_conv2d_backprop_filter(images, sizes, cotangents, strides, "VALID")
        if not ctx.sizes.may_be_zero(terms):
            return sums
        # With no terms to add, the op leaves its result's memory as it found it.
        return tf.where(tf.size(cotangents) > 0, sums, tf.zeros_like(sums))

    is_short = is_static(terms) and terms <= 16 * MAX_TAPS  # the op adds its terms in turn
    accurate = gradient if is_short else functools.partial(in_double, gradient)
    images, _ = pad_axes(x.swapaxes(0, -1), 0, axes)
    result = tf_kernel(accurate, images, jnp.moveaxis(kernel, 2, 0), shape=shape)
    return result.reshape(1, *shape[:2], kernel.shape[-1])


def _result_shape(x: jax.Array, kernel: jax.Array, axes: Sequence[Axis]) -> Shape:
    return (x.shape[0], *(axis.count for axis in axes), kernel.shape[-1])


def _named_padding(ctx: Context, x: jax.Array, axes: Sequence[Axis]) -> str | None:
    name, dilated = named_padding(x, axes), any(axis.dilation > 1 for axis in axes)
    return None if name == "SAME" and dilated and not ctx.target.has_dilated_same else name


def _explicit_padding(axes: Sequence[Axis]) -> list[list[int]] | None:
    amounts = [amount for axis in axes for amount in axis.padding]
    if len(axes) != 2 or not is_static(*amounts) or min(amounts) < 0:
        return None
    return [[0, 0], *(list(map(int, axis.padding)) for axis in axes), [0, 0]]


def _dense(ctx: Context, x: jax.Array, kernel: jax.Array, axes: Sequence[Axis]) -> jax.Array:
    shape = _result_shape(x, kernel, axes)
    if not (padding := _named_padding(ctx, x, axes) or _explicit_padding(axes)):
        (x, axes), padding = pad_axes(x, 0, axes), "VALID"
    convolve = functools.partial(
        tf.nn.conv2d if len(axes) == 2 else tf.nn.conv3d,
        strides=[1, *(axis.stride for axis in axes), 1],
        padding=padding,
        dilations=[1, *(axis.dilation for axis in axes), 1],
    )
    if kernel.shape[-2] != x.shape[-1]:
        # Without oneDNN, Grappler would fuse a bias into a kernel that can't do groups.
        return _run(ctx, lambda x, kernel: pin(convolve(x, kernel)), x, kernel, axes, shape)
    return _run(ctx, convolve, x, kernel, axes, shape)


def _depthwise(ctx: Context, x: jax.Array, kernel: jax.Array, axes: Sequence[Axis]) -> jax.Array:
    shape = _result_shape(x, kernel, axes)
    padding: str | list[list[int]] | None = _named_padding(ctx, x, axes)
    # Explicit padding saves a pass over the image, and costs one over the result for its bias.
    if not padding and axes[0].stride > 1 and ctx.target.has_executor_ops:
        padding = _explicit_padding(axes)
    if not padding:
        (x, axes), padding = pad_axes(x, 0, axes), "VALID"
    channels = x.shape[-1]
    convolve = functools.partial(
        tf.nn.depthwise_conv2d,
        strides=[1, *(axis.stride for axis in axes), 1],
        padding=padding,
        dilations=[axis.dilation for axis in axes],
    )
    kernel = kernel.reshape(*kernel.shape[:2], channels, kernel.shape[-1] // channels)

    def unfused(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        # Grappler aborts the process if it fuses explicit padding with a bias. It never removes
        # this op, whereas a pin is an attribute that a tool which copies the graph could lose.
        return tf.ensure_shape(convolve(x, kernel), [None] * 4)

    return _run(ctx, convolve if isinstance(padding, str) else unfused, x, kernel, axes, shape)


def _run(
    ctx: Context,
    convolve: Callable[..., tf.Tensor],
    x: jax.Array,
    kernel: jax.Array,
    axes: Sequence[Axis],
    shape: Sequence[Dim],
) -> jax.Array:
    """Keeps empty operands and results from oneDNN, which fails or returns a wrong shape."""
    may_be_zero = ctx.sizes.may_be_zero
    groups = x.shape[-1] // kernel.shape[-2]

    def extended(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        lengths = [
            (tf.maximum(ctx.size(axis.count), 1) - 1) * ctx.size(axis.stride)
            + tf.maximum(ctx.size(axis.span), 1)
            - ctx.size(sum(axis.padding))
            for axis in axes
        ]
        least = tf.maximum([1, *lengths, ctx.size(groups)], 1)
        result = convolve(extend_to(x, least), extend_to(kernel, 1))
        return tf.slice(result, [0] * len(shape), ctx.shape(shape))

    def checked(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        # Extending would cost every model for images of any size its fused activations.
        tf.raw_ops.Assert(condition=tf.size(x) > 0, data=["a convolution's image has no pixels"])
        return convolve(x, kernel)

    if not ctx.target.has_onednn:
        run = convolve
    elif any(map(may_be_zero, (x.shape[0], *kernel.shape))) or not all(a.has_windows for a in axes):
        run = extended
    elif any(map(may_be_zero, x.shape)):
        run = checked
    else:
        run = convolve
    return tf_kernel(run, x, kernel, shape=shape)


def _transposed(ctx: Context, x: jax.Array, kernel: jax.Array, axes: Sequence[Axis]) -> jax.Array:
    """Convolves a dilated input without multiplying by the zeros in its gaps."""
    same = all(_is_transposed_same(axis) for axis in axes)
    sizes = [
        axis.count if same else (size - 1) * axis.base_dilation + axis.size
        for size, axis in zip(x.shape[1:], axes)
    ]
    shape = (x.shape[0], *sizes, kernel.shape[-1])
    convolve = tf.nn.conv2d_transpose if len(axes) == 2 else tf.nn.conv3d_transpose
    strides = [1, *(axis.base_dilation for axis in axes), 1]
    dilated = [index for index, stride in enumerate(strides) if stride > 1]

    def transposed(images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        if ctx.target.is_graph_def and not is_static(*x.shape):
            # tf2onnx shifts the result by a pixel if it has lost track of the image's size.
            images = tf.reshape(images, ctx.shape(x.shape))
        images = refuse_empty_axes(ctx, images, x.shape, dilated)
        result = convolve(images, kernel, ctx.shape(shape), strides, "SAME" if same else "VALID")
        if ctx.target.assumes_finite and not is_static(*shape):
            # LiteRT's own kernel, which then runs, writes the largest float for an infinity.
            return (result + result) * 0.5
        return result

    result = tf_kernel(transposed, x, lax.rev(kernel, range(len(axes))).mT, shape=shape)
    if same:
        return result
    # "VALID" gave every position that the kernel touches, as a padding of `size - 1` would.
    margins = [tuple(amount - axis.size + 1 for amount in axis.padding) for axis in axes]
    return pad_axes(result, 0, [Axis(1, 1, padding=margin) for margin in margins])[0]


def _is_transposed_same(axis: Axis) -> bool:
    low = axis.size - 1 - max(axis.size - axis.base_dilation, 0) // 2
    return tuple(axis.padding) == (low, axis.size + axis.base_dilation - 2 - low)


def _fold_first_axis(
    ctx: Context, x: jax.Array, kernel: jax.Array, axes: Sequence[Axis], groups: Dim
) -> jax.Array:
    """Moves the first axis's windows into the batch, and their elements into the features."""
    first, *rest = axes
    shape = _result_shape(x, kernel, axes)
    x, (first,) = pad_axes(x, 0, [first])
    x = take_windows(x, 1, first)
    space, features = x.shape[3:-1], kernel.shape[-2]
    batch = shape[0] * first.count
    x = x.reshape(batch, first.size, math.prod(space), groups, features)
    x = jnp.moveaxis(x, 1, 3).reshape(batch, *space, groups * first.size * features)
    kernel = lax.collapse(jnp.moveaxis(kernel, 0, -3), -3, -1)
    return _convolve(ctx, x, kernel, rest, groups).reshape(shape)


def _grouped_product(x: jax.Array, kernel: jax.Array, groups: Dim) -> jax.Array:
    if groups == 1:
        return x @ kernel
    features, outputs = kernel.shape
    x = x.reshape(x.shape[0], groups, features)
    kernel = kernel.reshape(features, groups, outputs // groups)
    return lax.collapse(jnp.einsum("bgi,igo->bgo", x, kernel), 1)
