"""Calls back into Python. They run in the process that converted the function."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax.typing import ArrayLike

from jax2tf._base.dtypes import is_key, tensor_spec

from ..emit import Context, Declined, rule
from ..ir import Aval


@rule("debug_callback", "debug_print")
def _debug(ctx: Context, *operands: tf.Tensor, **params: Any) -> list[tf.Tensor]:
    primitive: Any = ctx.primitive
    return _call_python(ctx, lambda *args: primitive.impl(*args, **params), operands)


@rule("io_callback", "pure_callback")
def _callback(
    ctx: Context, *operands: tf.Tensor, callback: Callable[..., Any], **params: Any
) -> list[tf.Tensor]:
    return _call_python(ctx, callback, operands)


def _call_python(
    ctx: Context, callback: Callable[..., Any], operands: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """A stateful op, so that TensorFlow keeps it and runs it in program order."""
    if not ctx.target.has_python:
        raise Declined(f"{ctx.target.runtime} cannot call back into Python")
    in_avals, specs = ctx.in_avals, [tensor_spec(aval) for aval in ctx.out_avals]
    x64 = jax.config.jax_enable_x64  # TensorFlow calls from a thread of its own

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        with jax.enable_x64(x64):
            results = callback(*map(_as_jax, arrays, in_avals))
            return [_checked(x, spec) for x, spec in zip(results, specs, strict=True)]

    results = tf.numpy_function(run, operands, [spec.dtype for spec in specs])
    return list(results) if specs else []


def _as_jax(array: np.ndarray, aval: Aval) -> jax.Array:
    if is_key(aval.dtype):
        return jax.random.wrap_key_data(jnp.array(array), dtype=aval.dtype)
    return jnp.array(array)


def _checked(result: ArrayLike, spec: tf.TensorSpec) -> np.ndarray:
    array = np.asarray(result)
    array = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    if array.dtype != spec.dtype.as_numpy_dtype or not spec.shape.is_compatible_with(array.shape):
        raise ValueError(
            f"the callback returned {array.dtype}{list(array.shape)}, but its result_shape_dtypes "
            f"say {spec.dtype.name}{spec.shape.as_list()}."
        )
    return array
