"""The two primitives, their effects and types, and how they run outside `jit`.

`call_tf` calls a function. `call_tf_tangent` takes a repeatable function's arguments and then
their tangents, and is linear in those, so JAX can transpose it straight to TensorFlow's gradient.
"""

import dataclasses
from collections.abc import Sequence, Set

import jax
from jax.experimental import roofline
from jax.extend import core

from jax2tf._base.graphs.effects import Kind
from jax2tf._compat.jax.primitives import allow_effect, cache_weakly, result_aval, vary_together

from .state import tickets
from .tracing.function import TfFunction
from .tracing.transfer import eager_scope, to_array, to_tensor
from .transforms import tf_gradients
from .transforms.shapes import result_shapes
from .types import Array, Effect, Outputs


# Instances are equal, so that an exported program's effects can be serialized.
@dataclasses.dataclass(frozen=True)
class CallTfEffect(core.Effect):
    """The call must run, once."""


@dataclasses.dataclass(frozen=True)
class CallTfOrderedEffect(core.Effect):
    """The call must run, once, and in program order with the others of its kind."""

    ordered = True


UNORDERED, ORDERED = CallTfEffect(), CallTfOrderedEffect()
allow_effect(CallTfEffect, ordered=False)
allow_effect(CallTfOrderedEffect, ordered=True)

call_p = core.Primitive("call_tf")
tangent_p = core.Primitive("call_tf_tangent")
call_p.multiple_results = tangent_p.multiple_results = True
cache_weakly(TfFunction)
roofline.register_standard_roofline(call_p)
roofline.register_standard_roofline(tangent_p)


def inferred_effect(function: TfFunction) -> Effect:
    summary = function.summary
    if summary.kinds & {Kind.VARIABLE, Kind.TABLE_READ} or summary.changes_resources:
        return ORDERED  # even a read has to stay on its side of an assignment
    return UNORDERED if summary.kinds else None


def call(
    function: TfFunction, args: Sequence[Array], effect: Effect = None, graph: bool = False
) -> list[jax.Array]:
    return call_p.bind(*vary_together(*args), function=function, effect=effect, graph=graph)


def tangent(
    function: TfFunction, args: Sequence[Array], wrt: tuple[int, ...], outputs: Outputs
) -> list[jax.Array]:
    """The tangents of `outputs`. `args` end with the tangents of the arguments `wrt`."""
    return tangent_p.bind(
        *vary_together(*args),
        function=function,
        wrt=wrt,
        outputs=outputs,
        forward=tf_gradients.jvp(function, wrt, outputs),
    )


@call_p.def_effectful_abstract_eval
def _call_types(
    *avals: jax.core.ShapedArray, function: TfFunction, effect: Effect, **_: object
) -> tuple[list[jax.core.ShapedArray], Set[core.Effect]]:
    types = zip(result_shapes(function), function.out_dtypes, strict=True)
    return [result_aval(*pair, avals) for pair in types], _effects(function, effect)


@tangent_p.def_effectful_abstract_eval
def _tangent_types(
    *avals: jax.core.ShapedArray, function: TfFunction, outputs: Outputs, **_: object
) -> tuple[list[jax.core.ShapedArray], Set[core.Effect]]:
    types = [result_aval(shape, function.out_dtypes[i], avals) for i, shape in outputs]
    if any(aval.sharding.mesh.manual_axes for aval in avals):
        return types, core.no_effects  # an eager shard_map never frees the residuals of an effect
    return types, _effects(function, None)


def _effects(function: TfFunction, effect: Effect) -> Set[core.Effect]:
    if effect is None and function.uses_tickets:
        return {UNORDERED}  # only a program with an effect can be watched to its end
    return {effect} if effect else core.no_effects


@call_p.def_impl
def _run(*args: Array, function: TfFunction, **_: object) -> Sequence[jax.Array]:
    def run() -> list[jax.Array]:
        with eager_scope():
            tensors = [to_tensor(arg, aval.dtype) for arg, aval in zip(args, function.in_avals)]
            return list(map(to_array, function.run(tensors)))

    return tickets.run_program(run) if function.uses_tickets else run()


@tangent_p.def_impl
def _run_forward(*args: Array, forward: TfFunction, **_: object) -> Sequence[jax.Array]:
    return _run(*args, function=forward)
