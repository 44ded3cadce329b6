"""Writing a rule in JAX, with TensorFlow kernels in the middle of it.

JAX keeps track of symbolic shapes and drops the reshapes, transposes and casts that do nothing. So
a rule that arranges its operands for one TensorFlow op emits that op alone when they already fit.
"""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf
from jax.extend import core

from jax2tf._base.dtypes import is_key
from jax2tf._base.types import PyTree
from jax2tf._compat.jax.definitions import definition

from ..ir import Aval, Dim, DType
from .context import Context
from .registry import rule

type Arrays = Sequence[jax.Array]

_kernel_p = core.Primitive("tf_kernel")
_kernel_p.multiple_results = True
_kernel_p.def_abstract_eval(lambda *_, function, avals: avals)


@rule(_kernel_p.name)
def _run_kernel(
    ctx: Context, *operands: tf.Tensor, function: Callable[..., Any], avals: Sequence[Aval]
) -> list[tf.Tensor]:
    return tf.nest.flatten(function(*operands))


def tf_kernels(function: Callable[..., Any], *args: Any, like: Sequence[Aval]) -> list[jax.Array]:
    """Calls a TensorFlow function whose results have the shapes and dtypes of `like`."""
    avals = tuple(jax.core.ShapedArray(a.shape, a.dtype) for a in like)
    return _kernel_p.bind(*args, function=function, avals=avals)


def tf_kernel(
    function: Callable[..., tf.Tensor], *args: Any, shape: Sequence[Dim], dtype: DType = None
) -> jax.Array:
    """Calls a TensorFlow function with one result, by default of the first argument's dtype."""
    result = jax.core.ShapedArray(tuple(shape), args[0].dtype if dtype is None else np.dtype(dtype))
    return tf_kernels(function, *args, like=[result])[0]


def jax_rule[RuleFunction: Callable[..., Any]](
    *names: str, widen: Collection[tf.DType] | None = ()
) -> Callable[[RuleFunction], RuleFunction]:
    """Like `rule`, for a function of JAX arrays. It isn't called when every result is empty."""

    def register(function: RuleFunction) -> RuleFunction:
        @functools.wraps(function)
        def lower(ctx: Context, *operands: tf.Tensor, **params: Any) -> Any:
            def traced(*arrays: jax.Array) -> Any:
                if all(0 in aval.shape and not is_key(aval.dtype) for aval in ctx.out_avals):
                    return [jax.lax.full(aval.shape, 0, aval.dtype) for aval in ctx.out_avals]
                return function(ctx, *arrays, **params)

            return ctx.lower(traced, *operands)

        lower.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
        rule(*names, widen=widen)(lower)
        return function

    return register


def register_forms(
    forms: Mapping[str, Callable[..., Any]], widen: Collection[tf.DType] | None
) -> None:
    """Makes rules of JAX functions that take a primitive's operands and parameters."""

    def without_context(form: Callable[..., Any]) -> Callable[..., Any]:
        return lambda ctx, *operands, **params: form(*operands, **params)

    for name, form in forms.items():
        jax_rule(name, widen=widen)(without_context(form))


def defined_by_jax(*names: str) -> None:
    """Makes rules of the functions by which JAX itself lowers these primitives."""
    register_forms({name: functools.partial(_as_jax_defines, name) for name in names}, widen=None)


def _as_jax_defines(name: str, *operands: jax.Array, **params: Any) -> PyTree[jax.Array]:
    return definition(name)(*operands, **params)


def computing_dtype(*dtypes: DType) -> np.dtype:
    """The narrowest 32- or 64-bit type that can do the arithmetic of all of these."""
    for kind, narrow, wide in (
        (jax.numpy.complexfloating, np.complex64, np.complex128),
        (jax.numpy.floating, np.float32, np.float64),
    ):
        if any(jax.dtypes.issubdtype(dtype, kind) for dtype in dtypes):
            return np.dtype(wide if {np.dtype(wide), np.dtype(float)} & set(dtypes) else narrow)
    # Signed sums and products wrap around to the same bits as unsigned ones.
    return np.dtype(np.int64 if any(dtype.itemsize == 8 for dtype in dtypes) else np.int32)
