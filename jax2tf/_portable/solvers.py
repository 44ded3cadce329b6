"""Gaussian elimination, and the factorizations and solvers built on it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .matrices import (
    Arrays,
    batched,
    column,
    nan_unless,
    nonzero,
    positions,
    repeat,
    row,
    swap_rows,
    with_column,
    with_row,
)

# Wider matrices are split, so that most of the work is in matrix products.
_MAX_PANEL = 64


@batched()
def lu(a: jax.Array) -> Arrays:
    """The packed factors, the row swapped with each row in turn, and the resulting order."""
    rank = jax.core.min_dim(*a.shape)
    if any(map(jax.export.is_symbolic_dim, a.shape)) or rank <= _MAX_PANEL:
        return _eliminate(a, rank)
    half = rank // 2
    left, left_pivots, left_order = lu(a[:, :half])
    right = a[left_order, half:]
    top = lax.linalg.triangular_solve(
        left[:half], right[:half], left_side=True, lower=True, unit_diagonal=True
    )
    rest, pivots, order = lu(right[half:] - left[half:] @ top)
    return (
        jnp.block([[left[:half], top], [left[half:][order], rest]]),
        jnp.concatenate([left_pivots, pivots + half]),
        jnp.concatenate([left_order[:half], left_order[half:][order]]),
    )


def _eliminate(a: jax.Array, rank: Any) -> Arrays:
    rows, columns = map(positions, a.shape)

    def step(k: jax.Array, state: Arrays) -> Arrays:
        a, pivots, order = state
        pivot = lax.argmax(jnp.where(rows >= k, _size(column(a, k)), -1), 0, np.int32)
        a = swap_rows(a, k, pivot)
        entries = column(a, k)
        factors = jnp.where(rows > k, entries / nonzero(row(entries, k)), entries)
        a = jnp.where((rows > k)[:, None] & (columns > k), a - factors[:, None] * row(a, k), a)
        return with_column(a, k, factors), with_row(pivots, k, pivot), swap_rows(order, k, pivot)

    return repeat(rank, step, (a, positions(rank), rows))


def _size(x: jax.Array) -> jax.Array:
    """The measure by which LAPACK chooses pivots."""
    return abs(x.real) + abs(x.imag) if jnp.iscomplexobj(x) else abs(x)


@batched(rank=1)
def lu_pivots_to_permutation(pivots: jax.Array, *, permutation_size: Any) -> jax.Array:
    def step(k: jax.Array, order: jax.Array) -> jax.Array:
        return swap_rows(order, k, row(pivots, k))

    return repeat(pivots.shape[0], step, positions(permutation_size))


@batched()
def cholesky(a: jax.Array) -> jax.Array:
    """The lower factor. Its diagonal has a NaN if `a` is not positive definite."""
    rows = positions(a.shape[0])

    def step(k: jax.Array, factor: jax.Array) -> jax.Array:
        entries = column(a, k) - factor @ row(factor, k).conj()
        scaled = entries / jnp.sqrt(row(entries, k).real).astype(a.dtype)
        return with_column(factor, k, jnp.where(rows >= k, scaled, 0))

    return repeat(a.shape[0], step, jnp.zeros_like(a))


@batched()
def cholesky_update(r: jax.Array, w: jax.Array) -> jax.Array:
    """Rotates `w` into the upper factor `r`, one row at a time."""

    def step(k: jax.Array, state: Arrays) -> Arrays:
        r, w = state
        entries = row(r, k)
        kept, removed = row(entries, k), row(w, k)
        length = jnp.hypot(kept, removed)
        cos, sin = jnp.where(length == 0, 1, kept / length), removed / nonzero(length)
        return with_row(r, k, cos * entries + sin * w), with_row(cos * w - sin * entries, k, 0)

    start: Arrays = (r, w)
    return repeat(r.shape[0], step, start)[0]


@batched()
def symmetric_product(a: jax.Array, c: jax.Array, *, alpha: float, beta: float) -> jax.Array:
    return alpha * (a @ a.T) + beta * c


@batched()
def substitute(a: jax.Array, b: jax.Array, *, lower: bool) -> jax.Array:
    """Solves `a @ x = b`, reading one triangle of `a`."""
    size = a.shape[0]
    rows = positions(size)

    def step(count: jax.Array, x: jax.Array) -> jax.Array:
        k = count if lower else size - 1 - count
        entries, solved = column(a, k), row(x, k) / row(row(a, k), k)
        pending = rows > k if lower else rows < k
        return with_row(jnp.where(pending[:, None], x - entries[:, None] * solved, x), k, solved)

    return repeat(size, step, b)


@batched(rank=1)
def tridiagonal_solve(
    below: jax.Array, middle: jax.Array, above: jax.Array, b: jax.Array, *, perturb_singular: bool
) -> jax.Array:
    """Eliminates with row swaps, which give the upper factor a second diagonal above its own."""
    if 0 in b.shape:
        return b
    above = with_row(above, b.shape[0] - 1, 0)
    equations = jnp.concatenate([jnp.stack([below, middle, above], 1), b], 1)
    zero = jnp.zeros(1, b.dtype)

    def shifted(equation: jax.Array) -> jax.Array:
        """Drops the first unknown from three coefficients and the right-hand sides."""
        return jnp.concatenate([equation[1:3], zero, equation[3:]])

    def eliminate(held: jax.Array, new: jax.Array) -> tuple[jax.Array, jax.Array]:
        swap = _size(new[0]) > _size(held[0])
        pivot, other = jnp.where(swap, new, held), jnp.where(swap, held, new)
        return shifted(other - other[0] / nonzero(pivot[0]) * pivot), pivot

    last, upper = lax.scan(eliminate, shifted(equations[0]), equations[1:])
    upper = jnp.concatenate([upper, last[None]])
    pivots = upper[:, 0]
    if perturb_singular:
        eps = jnp.finfo(b.dtype).eps
        least = (eps * nonzero(abs(upper[:, :3]).max())).astype(b.dtype)
        pivots = jnp.where(abs(pivots) < abs(least), least, pivots)

    def solve(later: Any, item: Any) -> tuple[Any, jax.Array]:
        pivot, equation = item
        x = (equation[3:] - equation[1] * later[0] - equation[2] * later[1]) / pivot
        return (x, later[0]), x

    _, x = lax.scan(solve, (jnp.zeros_like(b[0]),) * 2, (pivots, upper), reverse=True)
    return nan_unless((pivots != 0).all(), x)[0]
