"""Factorizations by reflections `I - tau v v*`, stored and signed as LAPACK does it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .matrices import (
    Arrays,
    adjoint,
    batched,
    column,
    nonzero,
    norm,
    positions,
    repeat,
    row,
    swap_rows,
    with_column,
    with_row,
)


def reflector(x: jax.Array, k: Any) -> Arrays:
    """The `v` and `tau` whose adjoint clears `x` past `k`, and the real entry that it leaves."""
    past = positions(x.shape[0]) > k
    head, tail = row(x, k), jnp.where(past, x, 0)
    length = norm(with_row(tail, k, head))
    already_clear = (tail == 0).all() & (head.imag == 0)
    left = jnp.where(head.real < 0, length, -length).astype(x.dtype)
    left = jnp.where(already_clear, head, left)
    return with_row(tail / nonzero(head - left), k, 1), (left - head) / nonzero(left), left


def reflect_rows(a: jax.Array, v: jax.Array, tau: jax.Array) -> jax.Array:
    return a - (tau * v)[:, None] * (v.conj() @ a)


def reflect_columns(a: jax.Array, v: jax.Array, tau: jax.Array) -> jax.Array:
    return a - (a @ v)[:, None] * (tau * v.conj())


def _clear_column(a: jax.Array, j: jax.Array, k: jax.Array) -> Arrays:
    """Reflects the columns after `j` so that it ends at row `k`, and stores `v` below that."""
    rows, columns = map(positions, a.shape)
    entries = column(a, j)
    v, tau, left = reflector(entries, k)
    a = jnp.where(columns > j, reflect_rows(a, v, tau.conj()), a)
    return with_column(a, j, with_row(jnp.where(rows > k, v, entries), k, left)), v, tau


@batched()
def geqrf(a: jax.Array) -> Arrays:
    def step(k: jax.Array, state: Arrays) -> Arrays:
        a, _, tau = _clear_column(state[0], k, k)
        return a, with_row(state[1], k, tau)

    rank = jax.core.min_dim(*a.shape)
    return repeat(rank, step, (a, jnp.zeros(rank, a.dtype)))


@batched()
def geqp3(a: jax.Array, fixed: jax.Array, *, use_magma: Any = None) -> Arrays:
    """Takes the `fixed` columns first, then always the longest. The order counts from 1."""
    rows, columns = map(positions, a.shape)

    def step(k: jax.Array, state: Arrays) -> Arrays:
        a, order, taus = state
        lengths = jnp.where(
            fixed[order - 1] != 0, np.inf, norm(jnp.where(rows[:, None] >= k, a, 0))
        )
        longest = lax.argmax(jnp.where(columns >= k, lengths, -1), 0, np.int32)
        a, _, tau = _clear_column(swap_rows(a.T, k, longest).T, k, k)
        return a, swap_rows(order, k, longest), with_row(taus, k, tau)

    rank = jax.core.min_dim(*a.shape)
    return repeat(rank, step, (a, columns + 1, jnp.zeros(rank, a.dtype)))


def _apply(a: jax.Array, taus: jax.Array, c: jax.Array, inverse: bool) -> jax.Array:
    """`Q @ c`, or `Q* @ c`, for the product `Q` of the reflections stored in `a`."""
    count, rows = taus.shape[0], positions(a.shape[0])

    def step(done: jax.Array, c: jax.Array) -> jax.Array:
        k = done if inverse else count - 1 - done
        v, tau = with_row(jnp.where(rows > k, column(a, k), 0), k, 1), row(taus, k)
        return reflect_rows(c, v, tau.conj() if inverse else tau)

    return repeat(count, step, c)


@batched()
def householder_product(a: jax.Array, taus: jax.Array) -> jax.Array:
    return _apply(a, taus, jnp.eye(a.shape[0], a.shape[1], dtype=a.dtype), inverse=False)


@batched()
def ormqr(a: jax.Array, taus: jax.Array, c: jax.Array, *, left: bool, transpose: bool) -> jax.Array:
    if left:
        return _apply(a, taus, c, inverse=transpose)
    return adjoint(_apply(a, taus, adjoint(c), inverse=not transpose))


@batched()
def qr(a: jax.Array, *, pivoting: bool, full_matrices: bool) -> Arrays:
    height, width = a.shape
    if pivoting:
        packed, order, taus = geqp3(a, jnp.zeros(width, np.int32))
    else:
        packed, taus = geqrf(a)
    rank = height if full_matrices else taus.shape[0]
    q = _apply(packed, taus, jnp.eye(height, rank, dtype=a.dtype), inverse=False)
    r = jnp.triu(lax.slice_in_dim(packed, 0, rank))
    return (q, r, order - 1) if pivoting else (q, r)


@batched()
def hessenberg(a: jax.Array) -> Arrays:
    def step(k: jax.Array, state: Arrays) -> Arrays:
        a, v, tau = _clear_column(state[0], k, k + 1)
        return reflect_columns(a, v, tau), with_row(state[1], k, tau)

    count = jax.core.max_dim(a.shape[0] - 1, 0)
    return repeat(count, step, (a, jnp.zeros(count, a.dtype)))


def hessenberg_basis(packed: jax.Array, taus: jax.Array) -> jax.Array:
    """The unitary `Q` of `hessenberg`, whose reflections start one row below the diagonal."""
    identity = jnp.eye(packed.shape[0], dtype=packed.dtype)
    return jnp.concatenate([identity[:1], _apply(packed[1:], taus, identity[1:], inverse=False)])


@batched()
def tridiagonal(a: jax.Array, *, lower: bool) -> Arrays:
    if not lower:  # the same reduction, from the opposite corner
        return tuple(map(jnp.flip, tridiagonal(jnp.flip(a), lower=True)))
    strict, diagonal = jnp.tril(a, -1), jnp.diag(jnp.diagonal(a).real).astype(a.dtype)
    packed, taus = hessenberg(strict + diagonal + adjoint(strict))
    middle, below = (jnp.diagonal(packed, offset).real for offset in (0, -1))
    return jnp.tril(packed) + jnp.triu(a, 1), middle, below, taus
