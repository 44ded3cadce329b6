"""The derivatives of a jaxpr, as jaxprs that follow TensorFlow's conventions.

Each takes the original arguments, then a cotangent for each floating-point result, or a tangent for
each argument whose position is in `varied`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from .._base.dtypes import is_differentiable
from .._base.embedded import SILENCED, embedded_functions
from .._base.errors import ConversionError
from .._base.graphs.effects import PYTHON_CALLS
from .._base.jaxprs import argument_specs, equations
from .._base.rerun import rerun
from .._compat.jax.checks import is_print
from .._compat.tensorflow.tf_runtime import is_saving
from .open_convolutions import with_separate_padding

type Arrays = list[jax.Array]


def differentiable(avals: Sequence[Any]) -> list[int]:
    """The positions of the values that have derivatives."""
    return [index for index, aval in enumerate(avals) if is_differentiable(aval.dtype)]


def vjp_jaxpr(jaxpr: core.Jaxpr, varied: Sequence[int]) -> core.Jaxpr:
    restricted = functools.partial(_restricted, with_separate_padding(jaxpr), varied)

    def vjp(args: Arrays, cotangents: Arrays) -> Arrays:
        pullback = _quietly(jaxpr, lambda args: jax.vjp(*restricted(args))[1], args)
        # TensorFlow's complex gradients are the conjugates of JAX's.
        return _conjugated(pullback(_conjugated(cotangents))[0])

    results = [jaxpr.out_avals[index] for index in differentiable(jaxpr.out_avals)]
    derived = jax.make_jaxpr(vjp)(argument_specs(jaxpr.in_avals), argument_specs(results))
    if is_saving() and _calls_python(derived) and not _calls_python(jaxpr):
        raise ConversionError(
            "the gradient calls tf.py_function or tf.numpy_function, which a SavedModel cannot "
            "carry. Write that step with TensorFlow ops."
        )
    return derived


def _calls_python(jaxpr: core.Jaxpr) -> bool:
    return any(f.summary.op_types.intersection(PYTHON_CALLS) for f in embedded_functions(jaxpr))


def jvp_jaxpr(jaxpr: core.Jaxpr, varied: Sequence[int]) -> core.Jaxpr:
    def jvp(args: Arrays, tangents: Arrays) -> Arrays:
        fn, primals = _restricted(jaxpr, varied, args)
        return jax.jvp(fn, [primals], [tangents])[1]

    def transposed_vjp(args: Arrays, tangents: Arrays) -> Arrays:
        results, pullback = jax.vjp(*_restricted(jaxpr, varied, args))
        try:
            return jax.linear_transpose(pullback, results)((tangents,))[0]
        except (NotImplementedError, AssertionError) as error:
            raise TypeError(
                "can't apply forward-mode autodiff to a custom_vjp or an Exported whose backward "
                "pass cannot be transposed. Use jax.custom_jvp, or a tf.GradientTape."
            ) from error

    # JAX has no forward mode for a function that defines only its reverse mode.
    reverse_only = any(eqn.primitive.name == "custom_vjp_call" for eqn in equations(jaxpr))
    derivative = transposed_vjp if reverse_only else jvp
    return jax.make_jaxpr(functools.partial(_quietly, jaxpr, derivative))(
        argument_specs(jaxpr.in_avals), argument_specs([jaxpr.in_avals[i] for i in varied])
    )


def _quietly(jaxpr: core.Jaxpr, fn: Callable[..., Any], *args: Any) -> Any:
    """Calls `fn`, which repeats the forward pass of `jaxpr`, without printing a second time."""
    if not any(map(is_print, equations(jaxpr))) and not any(embedded_functions(jaxpr)):
        return fn(*args)
    repeated, result = jax.make_jaxpr(fn, return_shape=True)(*args)
    leaves = rerun(repeated, jax.tree.leaves(args), SILENCED)
    return jax.tree.unflatten(jax.tree.structure(result), leaves)


def _restricted(
    jaxpr: core.Jaxpr, positions: Sequence[int], args: Arrays
) -> tuple[Callable[..., Any], Arrays]:
    """The function from those arguments to the differentiable results, and the former."""

    def fn(values: Arrays) -> Arrays:
        varied = dict(zip(positions, values))
        results = core.jaxpr_as_fun(jaxpr)(*(varied.get(i, arg) for i, arg in enumerate(args)))
        return [results[index] for index in differentiable(jaxpr.out_avals)]

    return fn, [args[index] for index in positions]


def _conjugated(values: Sequence[jax.Array]) -> Arrays:
    return [jnp.conj(value) if jnp.iscomplexobj(value) else value for value in values]
