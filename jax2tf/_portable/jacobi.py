"""Hermitian eigenvalues and singular values by Jacobi rotations.

Round `r` rotates every pair of rows whose indices sum to `r` modulo their count. Those pairs are
disjoint, so a round is one array operation, and a sweep of all rounds meets each pair once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from . import householder
from .matrices import adjoint, batched, finite_or_zero, nan_unless, nonzero, norm, positions, repeat

_MAX_SWEEPS = 40  # convergence is quadratic, and takes about ten


class _Rotation(NamedTuple):
    partners: jax.Array
    cosines: jax.Array
    sines: jax.Array

    def __call__(self, a: jax.Array) -> jax.Array:
        return self.cosines[:, None] * a - self.sines[:, None] * a[self.partners]


@batched()
def eigh(a: jax.Array, *, lower: bool, subset_by_index: Any, **_: Any) -> list[jax.Array]:
    a, finite = finite_or_zero(jnp.tril(a if lower else adjoint(a)))
    below = jnp.tril(a, -1)
    a, scale = _scaled(below + adjoint(below) + (a - below).real.astype(a.dtype))

    def step(a: jax.Array, partners: jax.Array) -> tuple[jax.Array, _Rotation]:
        indices = positions(a.shape[0])
        rotation = _rotation(a[indices, indices].real, a[indices, partners], partners, 1)
        return rotation(adjoint(rotation(a))), rotation

    a, basis = _converge(step, a)
    values = a.diagonal().real
    order = jnp.argsort(values)[_chosen(subset_by_index)]
    return nan_unless(finite, adjoint(basis[order]), values[order] * scale)


@batched()
def svd(
    a: jax.Array, *, full_matrices: bool, compute_uv: bool, subset_by_index: Any, **_: Any
) -> list[jax.Array]:
    a, finite = finite_or_zero(a)
    a, scale = _scaled(a)
    rank = jax.core.min_dim(*a.shape)
    q, rows = householder.qr(a, pivoting=False, full_matrices=full_matrices)

    def step(rows: jax.Array, partners: jax.Array) -> tuple[jax.Array, _Rotation]:
        squares = (rows * rows.conj()).real.sum(1)
        products = (rows * rows[partners].conj()).sum(1)
        rotation = _rotation(squares, products, partners, 2)
        return rotation(rows), rotation

    # The rows become orthogonal: each is a singular value times a right singular vector.
    rows, basis = _converge(step, lax.slice_in_dim(rows, 0, rank))
    values = norm(rows, 1)
    order = jnp.argsort(-values)
    chosen = _chosen(subset_by_index)
    if not compute_uv:
        return nan_unless(finite, values[order][chosen] * scale)
    # Dividing by the values would leave no vectors for those that are zero.
    v, triangle = householder.qr(adjoint(rows[order]), pivoting=False, full_matrices=full_matrices)
    diagonal = lax.slice_in_dim(triangle, 0, rank).diagonal()
    phases = jnp.where(diagonal == 0, 1, jnp.sign(diagonal))
    leading = lax.slice_in_dim(q, 0, rank, axis=1) @ adjoint(basis[order] * phases[:, None])
    u = lax.dynamic_update_slice(q, leading, (0, 0))
    return nan_unless(finite, values[order][chosen] * scale, u[:, chosen], adjoint(v)[chosen])


def _chosen(subset_by_index: tuple[int, int] | None) -> slice:
    return slice(None) if subset_by_index is None else slice(*subset_by_index)


def _scaled(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    scale = nonzero(abs(a).max(initial=0))
    return a / scale.astype(a.dtype), scale


def _rotation(
    diagonal: jax.Array, couplings: jax.Array, partners: jax.Array, tolerance: int
) -> _Rotation:
    """Diagonalizes each pair's Hermitian 2x2 block, unless its coupling is rounding error."""
    indices = positions(partners.shape[0])
    is_first = indices < partners
    couplings = jnp.where(is_first, couplings, couplings[partners].conj())
    sizes, others = abs(couplings), diagonal[partners]
    eps = jnp.finfo(diagonal.dtype).eps
    noise = tolerance * eps * (jnp.sqrt(abs(diagonal)) * jnp.sqrt(abs(others))) + eps**4
    gaps = (others - diagonal) / 2
    signs = jnp.where(jnp.where(gaps == 0, is_first, gaps > 0), 1, -1).astype(sizes.dtype)
    tangents = signs * sizes / nonzero(abs(gaps) + jnp.hypot(gaps, sizes))
    tangents = jnp.where((sizes > noise) & (indices != partners), tangents, 0)
    cosines = 1 / jnp.sqrt(1 + tangents**2)
    sines = (tangents * cosines).astype(couplings.dtype) * jnp.sign(couplings)
    return _Rotation(partners, cosines.astype(couplings.dtype), sines)


def _converge(
    step: Callable[[jax.Array, jax.Array], tuple[jax.Array, _Rotation]], a: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Sweeps until nothing rotates. Returns the last matrix, and the product of all rotations."""
    count = a.shape[0]
    basis = jnp.eye(count, dtype=a.dtype)
    if 0 in a.shape:
        return a, basis

    def one_round(index: jax.Array, state: Any) -> Any:
        a, basis, rotated = state
        a, rotation = step(a, (index - positions(count)) % jnp.asarray(count, index.dtype))
        return a, rotation(basis), rotated | (rotation.sines != 0).any()

    def sweep(state: Any) -> Any:
        a, basis, _, done = state
        return *repeat(count, one_round, (a, basis, jnp.zeros((), bool))), done + 1

    a, basis, _, _ = lax.while_loop(
        lambda state: state[2] & (state[3] < _MAX_SWEEPS), sweep, (a, basis, True, 0)
    )
    return a, basis
