"""Differentiation rules of the two primitives."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import jax
from jax.interpreters import ad

from jax2tf._base.dtypes import is_differentiable
from jax2tf._compat.jax.primitives import set_linearization

from ..primitive import call, call_p, tangent, tangent_p
from ..state import explicit
from ..tracing.function import TfFunction
from ..types import Array, Effect, Outputs
from . import tf_gradients

type Tangent = jax.Array | ad.Zero


def _call_jvp(
    primals: Sequence[Array], tangents: Sequence[Tangent], **params: Any
) -> tuple[list[jax.Array], list[Tangent]]:
    results, residuals, linear = _linearize(*primals, **params)
    return results, linear(residuals, tangents)


def _linearize(
    *primals: Array, function: TfFunction, effect: Effect, graph: bool
) -> tuple[list[jax.Array], list[Array], Callable[..., list[Tangent]]]:
    """The results, the residuals, and the function from residuals and tangents to tangents."""
    if function.repeatable or not function.summary.kinds:
        repeated, state = function, []
        results = call(function, primals, effect, graph)
    else:
        # The derivative has to see the variables and the draws of this very call, so they become
        # residuals, and it is taken of a form of the function that has no effects.
        repeated = explicit.repeated(function)
        state = call(explicit.reader(function), [], effect) if explicit.read_only(function) else []
        if function.summary.only_reads:
            results = call(repeated, [*primals, *state], graph=graph)
        else:
            count = len(function.out_dtypes)
            record = call(explicit.recorded(function), primals, effect, graph)
            results, state = record[:count], [*state, *record[count:]]
    linear = functools.partial(_tangents, repeated, list(map(jax.typeof, results)))
    return results, [*primals, *state], linear


def _tangent_jvp(
    primals: Sequence[Array], tangents: Sequence[Tangent], **params: Any
) -> tuple[list[jax.Array], list[Tangent]]:
    results = tangent_p.bind(*primals, **params)
    return results, _tangents(params["forward"], list(map(jax.typeof, results)), primals, tangents)


def _tangents(
    function: TfFunction,
    out_avals: Sequence[jax.core.ShapedArray],
    primals: Sequence[Array],
    tangents: Sequence[Tangent],
) -> list[Tangent]:
    moving = {i: t for i, t in enumerate(tangents) if _is_nonzero(t)}
    outputs = tuple(
        (i, aval.shape) for i, aval in enumerate(out_avals) if is_differentiable(aval.dtype)
    )
    found = {}
    if moving and outputs:
        operands = [*primals, *moving.values()]
        found = dict(zip(dict(outputs), tangent(function, operands, tuple(moving), outputs)))
    return [
        found[i] if i in found else ad.Zero(aval.to_tangent_aval())
        for i, aval in enumerate(out_avals)
    ]


def _is_nonzero(value: Tangent) -> TypeGuard[jax.Array]:
    return not isinstance(value, ad.Zero) and jax.typeof(value).dtype != jax.dtypes.float0


def _transpose(
    cotangents: Sequence[Tangent],
    *args: Any,
    function: TfFunction,
    wrt: tuple[int, ...],
    outputs: Outputs,
    **_: object,
) -> list[jax.Array | None]:
    count = len(function.in_avals)
    linear = tuple(i for i, arg in zip(wrt, args[count:]) if ad.is_undefined_primal(arg))
    # An empty cotangent adds nothing, and some of TensorFlow's gradients fail on one.
    given = {out: c for out, c in zip(outputs, cotangents) if _is_nonzero(c) and 0 not in out[1]}
    if not given:
        return [None] * len(args)
    backward = tf_gradients.vjp(function, linear, tuple(given))
    grads = dict(zip(linear, call(backward, [*args[:count], *given.values()])))
    for i, arg in zip(wrt, args[count:]):
        if i in grads and any(arg.aval.sharding.spec):  # results of the call are not sharded
            grads[i] = jax.sharding.reshard(grads[i], arg.aval.sharding)
    return [*[None] * count, *map(grads.get, wrt)]


set_linearization(call_p, _linearize)
ad.primitive_jvps[call_p] = _call_jvp
ad.primitive_jvps[tangent_p] = _tangent_jvp
ad.primitive_transposes[tangent_p] = _transpose
