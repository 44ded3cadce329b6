"""Lowerings in place of those that need jaxlib's own kernels, or more than one device.

TPUs keep JAX's rules: there they are plain XLA already, and TensorFlow partitions the module.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from .._compat.jax.exports import LoweringRule, except_on_tpu, primitives_by_name, stock_lowering
from .._compat.jax.jaxprs import NO_MESH
from .._portable import LINALG, jacobi
from .._portable.devices import on_one_device

# JAX has a rule for any platform, besides the one that calls LAPACK or a CUDA library.
_GENERIC = ("cholesky", "triangular_solve")
_MATRIX_FORMS = {**LINALG, "eigh": jacobi.eigh, "svd": jacobi.svd}


@functools.cache
def portable_rules() -> dict[Any, LoweringRule]:
    primitives = primitives_by_name()
    rules = {name: stock_lowering(primitives[name]) for name in _GENERIC}
    rules |= {name: _in_jax(_widened(form)) for name, form in _MATRIX_FORMS.items()}
    rules["shard_map"] = _shard_map
    # JAX runs exp2 as an op of its own, but exports the coarser exp(x * ln 2).
    rules["exp2"] = _in_jax(_widened(lambda x, **_: jax.lax.pow(jnp.full_like(x, 2), x)))
    return {primitives[name]: except_on_tpu(primitives[name], rule) for name, rule in rules.items()}


def _in_jax(form: Callable[..., Any]) -> LoweringRule:
    """A rule that traces `form` on unsharded arrays."""

    def rule(ctx: Any, *operands: Any, **params: Any) -> Any:
        def results(*args: jax.Array) -> list[jax.Array]:
            found = zip(jax.tree.leaves(form(*args, **params)), ctx.avals_out, strict=True)
            return [x if x.dtype == aval.dtype else x.astype(aval.dtype) for x, aval in found]

        with jax.sharding.use_abstract_mesh(NO_MESH):
            avals = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]
            return mlir.lower_fun(results)(ctx.replace(avals_in=avals), *operands)

    return rule


def _widened(form: Callable[..., Any]) -> Callable[..., Any]:
    def in_float32(*args: jax.Array, **params: Any) -> Any:
        is_half = lambda x: x.dtype in (jnp.float16, jnp.bfloat16)
        with jax.numpy_dtype_promotion("standard"):
            return form(*(x.astype(jnp.float32) if is_half(x) else x for x in args), **params)

    return in_float32


@_in_jax
def _shard_map(*operands: jax.Array, **params: Any) -> list[jax.Array]:
    """The same values without collectives, annotated so that a partitioner can split the work."""
    mesh = params["mesh"]
    mesh = mesh.abstract_mesh.update(axis_types=(jax.sharding.AxisType.Auto,) * len(mesh.shape))

    def annotated(x: jax.Array, spec: Any) -> jax.Array:
        if mesh.size == 1 or not any(spec.partitions):
            return x
        sharding = jax.NamedSharding(mesh, jax.P(*spec.partitions))
        return jax.lax.with_sharding_constraint(x, sharding)

    results = on_one_device(*map(annotated, operands, params["in_specs"]), **params)
    return list(map(annotated, results, params["out_specs"]))
