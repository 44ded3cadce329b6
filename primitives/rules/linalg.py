"""Linear algebra. Where TensorFlow's op would raise on a bad matrix, JAX's NaN is returned."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import tensorflow as tf

from jax2tf._portable import LINALG, householder, jacobi, solvers
from jax2tf._portable.matrices import adjoint, finite_or_zero, nan_unless

from ..emit import HALF, Context, Declined, jax_rule, register_forms, rule, tf_kernel, tf_kernels
from ..emit.tensors import unless_compiled
from ..ir import Dim

linalg_rule = functools.partial(jax_rule, widen=HALF)
register_forms(LINALG, widen=HALF)


@linalg_rule("cholesky")
def _cholesky(ctx: Context, a: jax.Array) -> jax.Array:
    if ctx.target.has_linear_algebra:
        factor = tf_kernel(tf.linalg.cholesky, a, shape=a.shape)
    else:
        factor = solvers.cholesky(a)
    # LAPACK works in place, so the primitive leaves the upper triangle as it was.
    factor = jnp.where(jnp.tri(a.shape[-1], dtype=bool), factor, a)
    return nan_unless(~jnp.isnan(factor.diagonal(0, -2, -1)).any(-1), factor)[0]


@linalg_rule("qr")
def _qr(
    ctx: Context, a: jax.Array, *, pivoting: bool, full_matrices: bool, use_magma: bool | None
) -> Sequence[jax.Array]:
    if not ctx.target.has_linear_algebra or pivoting or 0 in a.shape:
        return householder.qr(a, pivoting=pivoting, full_matrices=full_matrices)
    return tf_kernels(lambda a: tuple(tf.linalg.qr(a, full_matrices)), a, like=ctx.out_avals)


@linalg_rule("eigh")
def _eigh(
    ctx: Context,
    a: jax.Array,
    *,
    lower: bool,
    sort_eigenvalues: bool,
    subset_by_index: tuple[int, int] | None,
    algorithm: object = None,
) -> list[jax.Array]:
    _require_all(subset_by_index, a.shape[-1])
    if not ctx.target.has_linear_algebra:
        return jacobi.eigh(a, lower=lower, subset_by_index=None)
    a, finite = finite_or_zero(jnp.tril(a if lower else adjoint(a)))

    def decompose(a: tf.Tensor) -> list[tf.Tensor]:
        values, vectors = tf.linalg.eigh(a)
        return [vectors, tf.math.real(values)]

    return nan_unless(finite, *tf_kernels(decompose, a, like=ctx.out_avals))


@linalg_rule("svd")
def _svd(
    ctx: Context,
    a: jax.Array,
    *,
    full_matrices: bool,
    compute_uv: bool,
    subset_by_index: tuple[int, int] | None,
    algorithm: object = None,
) -> list[jax.Array]:
    _require_all(subset_by_index, jax.core.min_dim(*a.shape[-2:]))
    if 0 in a.shape:  # only the full bases have elements, and any will do
        values, *bases = ctx.out_avals
        identities = [
            jnp.broadcast_to(jnp.eye(b.shape[-2], b.shape[-1], dtype=b.dtype), b.shape)
            for b in bases
        ]
        return [jnp.zeros(values.shape, values.dtype), *identities]
    if not ctx.target.has_linear_algebra:
        return jacobi.svd(
            a, full_matrices=full_matrices, compute_uv=compute_uv, subset_by_index=None
        )
    a, finite = finite_or_zero(a)

    def decompose(a: tf.Tensor) -> list[tf.Tensor]:
        if not compute_uv:
            return [tf.linalg.svd(a, compute_uv=False)]
        values, u, v = tf.linalg.svd(a, full_matrices)
        return [values, u, tf.linalg.adjoint(v)]

    return nan_unless(finite, *tf_kernels(decompose, a, like=ctx.out_avals))


def _require_all(subset: tuple[int, int] | None, count: Dim) -> None:
    if subset not in (None, (0, count)):
        raise Declined("JAX supports subset_by_index only on TPUs; slice the full result instead")


@linalg_rule("triangular_solve")
def _triangular_solve(
    ctx: Context,
    a: jax.Array,
    b: jax.Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> jax.Array:
    if unit_diagonal:
        a = jnp.where(jnp.eye(a.shape[-1], dtype=bool), 1, a)
    if conjugate_a:
        a = a.conj()
    if transpose_a == left_side:  # `x @ a = b` is `a.T @ x.T = b.T`
        a, lower = a.mT, not lower
    b = b if left_side else b.mT
    if not ctx.target.has_linear_algebra:
        x = solvers.substitute(a, b, lower=lower)
    else:
        x = tf_kernel(lambda a, b: tf.linalg.triangular_solve(a, b, lower), a, b, shape=b.shape)
    return x if left_side else x.mT


@linalg_rule("tridiagonal_solve")
def _tridiagonal_solve(ctx: Context, *operands: jax.Array, perturb_singular: bool) -> jax.Array:
    stepwise = functools.partial(solvers.tridiagonal_solve, perturb_singular=perturb_singular)
    if not ctx.target.has_linear_algebra or jnp.iscomplexobj(
        operands[0]
    ):  # XLA would refuse even an unused complex op
        return stepwise(*operands)

    def solve(*tensors: tf.Tensor) -> tf.Tensor:
        *diagonals, b = tensors
        return unless_compiled(
            lambda: tf.raw_ops.TridiagonalSolve(
                diagonals=tf.stack(diagonals[::-1], -2), rhs=b, perturb_singular=perturb_singular
            ),
            lambda: ctx.lower(stepwise, *tensors),  # XLA's form of the op cannot pivot
        )

    return tf_kernel(solve, *operands, shape=ctx.out_aval.shape)


@rule("custom_linear_solve")
def _custom_linear_solve(
    ctx: Context, *operands: tf.Tensor, const_lengths: Any, jaxprs: Any
) -> list[tf.Tensor]:
    """Only `solve` gives the value. The other three functions are there for derivatives."""
    start = const_lengths.matvec + const_lengths.vecmat
    constants = operands[start : start + const_lengths.solve]
    return ctx.call(jaxprs.solve, *constants, *operands[sum(const_lengths) :])
