"""Running a rule on what its TensorFlow ops lack: narrow numbers, PRNG keys and high ranks."""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence

import jax
import numpy as np
import tensorflow as tf

from jax2tf._base.dtypes import is_key, physical_shape, to_tf
from jax2tf._base.types import Tensors

from ..ir import Aval
from .context import Context
from .tensors import broadcast, reshaped

type Emit = Callable[[Context, Sequence[tf.Tensor]], Tensors]

BOOL = (tf.bool,)
HALF = (tf.float16, tf.bfloat16)
_RARE = (*HALF, tf.int8, tf.int16, tf.uint8, tf.uint16, tf.uint32)


def is_storage_only(dtype: tf.DType) -> bool:
    """Whether TensorFlow can only hold and cast this type, as with float8 and int4."""
    return dtype.name.startswith(("float8", "float4")) or dtype.name.endswith(("int4", "int2"))


def kept_from_xla(x: tf.Tensor) -> tf.Tensor:
    """Makes `jit_compile=True` fail on an argument or a result that it would garble.

    XLA packs narrow integers into bytes, and TensorFlow does not. XLA lacks this identity op.
    """
    if not x.dtype.name.endswith(("int4", "int2")):
        return x
    return tf.raw_ops.DebugGradientIdentity(input=x, name="jit_compile_needs_8_bits_or_more")


def wider(dtype: tf.DType) -> tf.DType:
    """A type with kernels everywhere that holds every value of `dtype`."""
    if "float" in dtype.name:
        return tf.float32
    return tf.int64 if dtype == tf.uint32 else tf.int32


def _retyped(ctx: Context, change: Callable[[Aval], Aval]) -> Context:
    return dataclasses.replace(
        ctx, in_avals=list(map(change, ctx.in_avals)), out_avals=list(map(change, ctx.out_avals))
    )


def run_widened(
    emit: Emit, ctx: Context, operands: Sequence[tf.Tensor], missing: Collection[tf.DType]
) -> Tensors:
    """Computes in a wider type wherever the equation has a `missing` or unsupported one."""
    if not ctx.target.has_all_dtypes:
        missing = (*missing, *_RARE)

    def widen(aval: Aval) -> Aval:
        dtype = to_tf(aval.dtype)
        if dtype in missing or is_storage_only(dtype):
            return jax.core.ShapedArray(aval.shape, np.dtype(wider(dtype).as_numpy_dtype))
        return aval

    wide = _retyped(ctx, widen)
    constants = {
        i: value if wide.in_avals[i] is ctx.in_avals[i] else value.astype(wide.in_avals[i].dtype)
        for i, value in ctx.constants.items()
    }
    wide = dataclasses.replace(wide, constants=constants)
    # A rule that is written in JAX would narrow int64 again.
    needs_64_bits = any(aval.dtype == np.int64 for aval in (*wide.in_avals, *wide.out_avals))
    with jax.enable_x64(needs_64_bits or jax.config.jax_enable_x64):
        return _cast_all(emit(wide, _cast_all(operands, wide.in_avals)), ctx.out_avals)


def _cast_all(tensors: Sequence[tf.Tensor], avals: Sequence[Aval]) -> Tensors:
    return [tf.cast(x, to_tf(aval.dtype)) for x, aval in zip(tensors, avals, strict=True)]


def run_on_key_words(emit: Emit, ctx: Context, operands: Sequence[tf.Tensor]) -> Tensors:
    """Moves PRNG keys by moving each of their uint32 words in the same way."""
    words = {
        i: [operands[i][..., word] for word in range(operands[i].shape[-1])]
        for i, aval in enumerate(ctx.in_avals)
        if is_key(aval.dtype)
    }

    def one_word(aval: Aval) -> Aval:
        return jax.core.ShapedArray(aval.shape, np.dtype("uint32")) if is_key(aval.dtype) else aval

    constants = {i: value for i, value in ctx.constants.items() if i not in words}
    word_ctx = dataclasses.replace(_retyped(ctx, one_word), constants=constants)
    results = [
        emit(word_ctx, [dict(zip(words, chosen)).get(i, x) for i, x in enumerate(operands)])
        for chosen in zip(*words.values())
    ]
    return [tf.stack(parts, axis=-1) for parts in zip(*results)]


def run_flat(emit: Emit, ctx: Context, operands: Sequence[tf.Tensor]) -> Tensors:
    """Runs an elementwise rule on vectors, for ranks at which kernels can't broadcast."""
    shape = ctx.out_aval.shape

    def vector(aval: Aval) -> Aval:
        return jax.core.ShapedArray((math.prod(shape),), aval.dtype) if aval.shape else aval

    def flatten(x: tf.Tensor, aval: Aval) -> tf.Tensor:
        whole = physical_shape(jax.core.ShapedArray(shape, aval.dtype))
        x = broadcast(ctx, x, physical_shape(aval), whole)
        return reshaped(ctx, x, physical_shape(vector(aval)))

    vectors = [flatten(x, aval) if aval.shape else x for x, aval in zip(operands, ctx.in_avals)]
    results = zip(emit(_retyped(ctx, vector), vectors), ctx.out_avals)
    return [reshaped(ctx, x, physical_shape(aval)) for x, aval in results]
