"""The private parts of JAX that a primitive with effects and host calls needs."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import callback, config, core, effects, sharding_impls, util
from jax._src.interpreters import ad, pxla
from jax._src.interpreters import mlir as lowering
from jax._src.state import discharge
from jax.interpreters import mlir


def allow_effect(effect: type, *, ordered: bool) -> None:
    """Lets equations with this effect appear under every transformation."""
    effects.lowerable_effects.add_type(effect)
    effects.control_flow_allowed_effects.add_type(effect)
    effects.remat_allowed_effects.add_type(effect)
    effects.custom_derivatives_allowed_effects.add_type(effect)
    if ordered:
        effects.ordered_effects.add_type(effect)
        effects.shardable_ordered_effects.add_type(effect)


def cache_weakly(parameter_type: type) -> None:
    """Keeps JAX's caches of a primitive's types from holding such parameters alive."""
    util.weakref_cache_key_types.add(parameter_type)


def set_linearization(primitive: Any, rule: Callable[..., Any]) -> None:
    """Spares each eager `grad` the partial evaluation of the primitive's jvp rule.

    `rule` gives the results, the residuals, and a function of residuals and all the tangents.
    """

    def linearize(_: bool, nonzero: Sequence[bool], *primals: Any, **params: Any) -> Any:
        results, residuals, linear = rule(*primals, **params)
        moving = [
            any(nonzero) and core.primal_dtype_to_tangent_dtype(result.dtype) != jax.dtypes.float0
            for result in results
        ]
        linearized = lambda residuals, _structured, *tangents: linear(residuals, tangents)
        return results, moving, residuals, None, linearized

    ad.primitive_linearizations[primitive] = linearize


def is_staging() -> bool:
    """Whether any transformation is tracing the running code."""
    return not core.trace_state_clean()


def is_concrete(value: Any) -> bool:
    """Whether the value is known now, as it is under `jax.grad` without `jit`."""
    return core.is_concrete(value)


def on_default_device(array: np.ndarray) -> jax.Array:
    """`jax.device_put(array, may_alias=True)`, without the cost of its generality."""
    device = pxla.get_default_device()
    aval = core.ShapedArray(array.shape, array.dtype)
    sharding = sharding_impls.make_single_device_sharding(device)
    with config.explicit_device_put_scope():
        return pxla.batched_device_put(aval, sharding, [array], [device], committed=False)


def discharge_refs(jaxpr: Any) -> Any:
    """The same closed jaxpr without the refs that it creates."""
    return discharge.discharge_state(jaxpr, lower=False)  # lowering drops custom derivatives


def vary_together(*args: Any) -> Sequence[Any]:
    """Under `shard_map`, makes all the values vary over the same mesh axes."""
    return core.auto_insert_reshard(*args)


def result_aval(shape: Sequence[Any], dtype: Any, operands: Sequence[Any]) -> Any:
    """An unsharded type on the operands' mesh, which varies over the axes that they do."""
    if not operands:
        return core.ShapedArray(shape, dtype)
    model = max(operands, key=lambda aval: len(aval.sharding.mesh.axis_names))
    sharding = jax.NamedSharding(model.sharding.mesh, jax.P(*[None] * len(shape)))
    return core.ShapedArray(shape, dtype, sharding=sharding, manual_axis_type=model.mat)


def is_exporting(ctx: Any) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def has_symbolic_sizes(ctx: Any) -> bool:
    return bool(ctx.module_context.shape_poly_state.dim_vars)


@dataclasses.dataclass(frozen=True)
class _Runner:
    run: Callable[..., Any]


def run_through(ctx: Any, run: Callable[..., Any]) -> None:
    """Makes each execution of the program that is being lowered a call of `run(execute)`.

    The program needs an effect, since JAX runs the others without Python.
    """
    _look_for_runners()
    ctx.module_context.add_keepalive(_Runner(run))


@functools.cache
def _look_for_runners() -> None:
    execute = pxla.ExecuteReplicated.__call__

    def call(program: Any, *args: Any) -> Any:
        for kept in program.keepalive or ():
            if isinstance(kept, _Runner):
                return kept.run(lambda: execute(program, *args))
        return execute(program, *args)

    pxla.ExecuteReplicated.__call__ = call  # type: ignore[method-assign, assignment]


def emit_host_call(
    ctx: Any, fn: Callable[..., Any], operands: Sequence[Any], effect: Any
) -> Sequence[Any]:
    """Lowers a call of `fn` on NumPy arrays, once per program or per shard of a `shard_map`."""
    ordered = effect is not None and effects.ordered_effects.contains(effect)
    results, token, _ = mlir.emit_python_callback(
        ctx,
        fn,
        ctx.tokens_in.get(effect) if ordered else None,
        list(operands),
        ctx.avals_in,
        ctx.avals_out,
        has_side_effect=effect is not None,
        returns_token=ordered,
        sharding=callback._callback_op_sharding(
            ctx.module_context.axis_context, None, ctx.avals_out
        ),
    )
    if ordered:
        ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({effect: token})))
    return results


def emit_custom_call(
    ctx: Any, target: str, operands: Sequence[Any], effect: Any, attributes: dict[str, Any]
) -> Sequence[Any]:
    """Lowers a custom call. An ordered one takes and returns a token first."""
    ordered = effect is not None and effects.ordered_effects.contains(effect)
    tokens = [ctx.tokens_in.get(effect)] if ordered else []
    types = [mlir.aval_to_ir_type(ctx.module_context, aval) for aval in ctx.avals_out]
    shapes = None
    if not all(core.is_constant_shape(aval.shape) for aval in ctx.avals_out):
        dims = [*(() for _ in tokens), *(aval.shape for aval in ctx.avals_out)]
        shapes = [lowering.eval_dynamic_shape_as_tensor(ctx, shape) for shape in dims]
    results = lowering.custom_call(
        target,
        result_types=[*(token.type for token in tokens), *types],
        operands=[*tokens, *operands],
        result_shapes=shapes,
        has_side_effect=effect is not None,
        extra_attributes=attributes,
    ).results
    if ordered:
        ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({effect: results[0]})))
    return list(results)[len(tokens) :]
