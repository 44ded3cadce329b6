"""Small operations on tensors that several families of rules share."""

import functools
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
import tensorflow as tf
from jax.typing import ArrayLike

from jax2tf._base.dtypes import physical_shape, to_tf
from jax2tf._compat.tensorflow.grappler import pass_constants_into_branches, pin

from ..ir import Aval, Dim
from .context import Context

type Binary = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]

MAX_BROADCAST_RANK = 5
MAX_RANK = 7  # of the kernels that slice, pad, reverse and search


def like(x: tf.Tensor, value: ArrayLike) -> tf.Tensor:
    """A constant of `x`'s type. Integers wrap around, so -1 is all ones in any of them."""
    return tf.constant(np.asarray(value).astype(x.dtype.as_numpy_dtype))


def broadcast(ctx: Context, x: tf.Tensor, shape: Sequence[Dim], target: Sequence[Dim]) -> tf.Tensor:
    """Broadcasts `x` from `shape` to `target` as NumPy does, at any rank."""
    if tuple(shape) == tuple(target):
        return x
    if len(target) <= MAX_BROADCAST_RANK:
        return tf.broadcast_to(x, ctx.shape(target))
    aligned = (1,) * (len(target) - len(shape)) + tuple(shape)
    repeats = [1 if have == want else want for have, want in zip(aligned, target)]
    return tf.tile(tf.reshape(x, ctx.shape(aligned)), ctx.shape(repeats))


def zeros(ctx: Context, aval: Aval) -> tf.Tensor:
    zero = tf.constant(np.zeros((), to_tf(aval.dtype).as_numpy_dtype))
    return broadcast(ctx, zero, (), physical_shape(aval))


def reshaped(ctx: Context, x: tf.Tensor, shape: Sequence[Dim]) -> tf.Tensor:
    sizes = [size if isinstance(size, int | np.integer) else None for size in shape]
    if None not in sizes and x.shape == sizes:
        return x
    if sizes.count(None) == 1 and 0 not in sizes:  # a constant shape needs no ops to compute it
        return tf.reshape(x, [-1 if size is None else size for size in sizes])
    return tf.reshape(x, ctx.shape(shape))


def along_axis(
    ctx: Context,
    op: Callable[[tf.Tensor], tf.Tensor],
    x: tf.Tensor,
    shape: Sequence[Dim],
    axis: int,
    size: Dim,
) -> tf.Tensor:
    """Applies `op` to a view whose second of three axes is `axis`, and which it gives `size`."""
    before, after = shape[:axis], shape[axis + 1 :]
    view = reshaped(ctx, x, [math.prod(before), shape[axis], math.prod(after)])
    return reshaped(ctx, op(view), [*before, size, *after])


def extend_to(x: tf.Tensor, shape: int | list[int] | tf.Tensor) -> tf.Tensor:
    """Appends zeros along each axis that is shorter than in `shape`, and else copies nothing."""
    missing = tf.maximum(shape - tf.shape(x), 0)
    paddings = tf.stack([tf.zeros_like(missing), missing], axis=1)
    # oneDNN would fuse a plain Pad into a convolution, and ignore its first axis.
    result = tf.raw_ops.PadV2(input=x, paddings=paddings, constant_values=like(x, 0))
    result.set_shape(x.shape)
    return result


def refuse_empty_axes(
    ctx: Context, x: tf.Tensor, shape: Sequence[Dim], dilated: Collection[int]
) -> tf.Tensor:
    """Fails at run time if a `dilated` axis is empty, for which JAX's symbolic length is wrong.

    A reshape fails in every runtime, whereas XLA drops an assertion and TFLite has none.
    """
    unsure = [axis for axis in dilated if ctx.sizes.may_be_zero(shape[axis])]
    if not unsure:
        return x
    sizes = [ctx.size(size) for size in shape]
    for axis in unsure:
        sizes[axis] = tf.maximum(sizes[axis], 1)
    return pin(tf.reshape(x, sizes, name="an_empty_axis_cannot_be_dilated"))


def as_signed(x: tf.Tensor) -> tf.Tensor:
    """The bits of `x` as a signed integer."""
    return reinterpret(x, tf.as_dtype(f"int{8 * x.dtype.size}"))


def as_unsigned(x: tf.Tensor) -> tf.Tensor:
    return reinterpret(x, tf.as_dtype(f"uint{8 * x.dtype.size}"))


def reinterpret(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return x if x.dtype == dtype else tf.bitcast(x, dtype)


def nan_where(undefined: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    return tf.where(undefined, like(value, np.nan), value)


def in_double(op: Callable[..., tf.Tensor], *operands: tf.Tensor) -> tf.Tensor:
    """Applies `op` in 64-bit floats, and rounds its result to the operands' type."""
    dtype = operands[0].dtype
    wide = tf.complex128 if dtype.is_complex else tf.float64
    return tf.cast(op(*(tf.cast(x, wide) for x in operands)), dtype)


def copy_sign(size: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """`size`, negated wherever `x` is below zero or is -0."""
    # A product, since ONNX Runtime's select turns -0 into 0.
    return size * tf.where(x + 1 / x < 0, like(size, -1), like(size, 1))


def inverse_of_root(root: tf.Tensor) -> tf.Tensor:
    """1 / `root`, spelled so that TFLite does not make it an rsqrt, which gives NaN for 0."""
    return 2 / (root * 2)


def horner(x: tf.Tensor, coefficients: Sequence[float | tf.Tensor]) -> tf.Tensor:
    """A polynomial in `x`, given the coefficient of the highest power first."""
    return functools.reduce(lambda total, coefficient: x * total + coefficient, coefficients)


def apart(x: tf.Tensor) -> tf.Tensor:
    """A copy of `x` through which Grappler can neither fuse nor fold. It costs nothing."""
    return pin(tf.identity(x))


def shield(x: tf.Tensor, *op_types: str) -> tf.Tensor:
    """Hides how `x` was made from Grappler, if by one of these ops.

    Grappler applies identities of real numbers that floats don't obey. It would turn
    `(x - y) + 1e-8` into `x + (1e-8 - y)`, and `not (x < y)` into `x >= y`.
    """
    return pin(x) if made_by(x, *op_types) else x


def is_all_zeros(known: np.ndarray | None) -> bool:
    """Whether an operand is known, and has no bit set: -0 does not count."""
    return known is not None and not any(known.tobytes())


def made_by(x: tf.Tensor, *op_types: str) -> bool:
    return tf.is_symbolic_tensor(x) and x.op.type in op_types


def compiled_flag() -> tf.Tensor:
    """0 where TensorFlow runs its CPU kernels. Under XLA, or on another device, it is 1."""
    return tf.raw_ops.DeviceIndex(device_names=["CPU"])


def unless_compiled(
    native: Callable[[], tf.Tensor], compiled: Callable[[], tf.Tensor]
) -> tf.Tensor:
    """XLA compiles both branches of an If, but only the chosen one of a Case."""
    result = tf.switch_case(compiled_flag(), [native, compiled])
    if made_by(result, "Identity"):  # of the Case, which neither eager code nor TensorFlow 1 has
        pass_constants_into_branches(result.op.inputs[0].op)
    return result
