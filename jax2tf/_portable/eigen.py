"""The Schur form by Francis's double-shift QR iteration, and eigenvectors from it.

See Golub and Van Loan, Matrix Computations, sections 7.5 and 7.6.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .householder import hessenberg, hessenberg_basis, reflect_columns, reflect_rows, reflector
from .matrices import (
    Arrays,
    adjoint,
    batched,
    column,
    finite_or_zero,
    nan_unless,
    nonzero,
    norm,
    positions,
    repeat,
    row,
    with_row,
)

_MAX_SWEEPS = 100  # for one eigenvalue; two or three are usual
_BALANCING_ROUNDS = 12


@batched()
def schur(a: jax.Array, *, compute_schur_vectors: bool, **_: Any) -> list[jax.Array]:
    if 0 in a.shape:
        return [a, a] if compute_schur_vectors else [a]
    a, finite = finite_or_zero(a)
    scale = _magnitude(a)
    t, q, converged = _schur_form(a / scale)
    results = nan_unless(finite & converged, t * scale, q)
    return results if compute_schur_vectors else results[:1]


@batched()
def eig(
    a: jax.Array, *, compute_left_eigenvectors: bool, compute_right_eigenvectors: bool, **_: Any
) -> list[jax.Array]:
    dtype = np.result_type(a.dtype, np.complex64)
    if 0 in a.shape:
        sides = (compute_left_eigenvectors, compute_right_eigenvectors)
        return [jnp.zeros(0, dtype), *(a.astype(dtype) for is_wanted in sides if is_wanted)]
    a, finite = finite_or_zero(a)
    scale = _magnitude(a)
    weights = _balance(a / scale).astype(a.dtype)
    t, q, converged = _schur_form(a / scale * weights / weights[:, None])
    values = (_eigenvalues(t) * scale.astype(dtype)).astype(dtype)
    if not jnp.iscomplexobj(a):  # splits the 2x2 blocks of conjugate pairs
        t, q = _iterate(t.astype(dtype), q.astype(dtype))[:2]
    weights, vectors = weights.astype(dtype)[:, None], []
    if compute_left_eigenvectors:
        vectors.append(q @ jnp.flip(_triangular_eigenvectors(jnp.flip(adjoint(t)))) / weights)
    if compute_right_eigenvectors:
        vectors.append(q @ _triangular_eigenvectors(t) * weights)
    return nan_unless(finite & converged, values, *map(_normalize, vectors))


def _power_of_two(exponent: jax.Array) -> jax.Array:
    return 2 ** jnp.round(exponent)


def _magnitude(a: jax.Array) -> jax.Array:
    return _power_of_two(jnp.floor(jnp.log2(nonzero(abs(a).max())))).astype(a.dtype)


def _balance(a: jax.Array) -> jax.Array:
    """Weights that even out each row's norm and its column's, which keeps small values accurate."""

    def step(_: jax.Array, weights: jax.Array) -> jax.Array:
        sizes = abs(a) * weights / weights[:, None]
        rows, columns = norm(sizes, 1), norm(sizes, 0)
        ratio = jnp.where((rows == 0) | (columns == 0), 1, rows / columns)
        return weights * _power_of_two(jnp.log2(ratio) / 4)

    return repeat(_BALANCING_ROUNDS, step, jnp.ones(a.shape[0], a.real.dtype))


def _schur_form(a: jax.Array) -> Arrays:
    packed, taus = hessenberg(a)
    return _iterate(jnp.triu(packed, -1), hessenberg_basis(packed, taus))


def _iterate(h: jax.Array, q: jax.Array) -> Arrays:
    """Makes a Hessenberg matrix triangular, but for the conjugate pairs of a real one."""
    index = positions(h.shape[0])
    on_diagonal, below_diagonal = index[:, None] == index, index[:, None] == index + 1
    eps = jnp.finfo(h.dtype).eps

    def step(state: Any) -> Any:
        h, q, last, sweeps = state
        diagonal, below = (jnp.where(m, abs(h), 0).sum(1) for m in (on_diagonal, below_diagonal))
        split = below <= eps * jnp.maximum(diagonal + jnp.roll(diagonal, 1), eps)
        h = jnp.where(below_diagonal & (split & (index <= last))[:, None], 0, h)
        first = jnp.where(split & (index <= last), index, 0).max()
        size = last - first + 1
        h, q = lax.switch(
            jnp.minimum(size, 3) - 1,
            [
                lambda: (h, q),
                lambda: _finish_pair(h, q, first),
                lambda: _sweep(h, q, first, last, stuck=sweeps % 10 == 9),
            ],
        )
        return h, q, jnp.where(size < 3, first - 1, last), jnp.where(size < 3, 0, sweeps + 1)

    h, q, last, _ = lax.while_loop(
        lambda state: (state[2] > 0) & (state[3] < _MAX_SWEEPS),
        step,
        (h, q, jnp.asarray(h.shape[0] - 1, np.int32), jnp.zeros((), np.int32)),
    )
    return h, q, last <= 0


def _block(h: jax.Array, k: jax.Array) -> Arrays:
    """The 2x2 block at `k`, by rows."""
    return tuple(row(row(h, k + i), k + j) for i in range(2) for j in range(2))


def _offset(a: jax.Array, b: jax.Array, c: jax.Array, d: jax.Array) -> Arrays:
    """The offset from `d` of the eigenvalue farther from it, and whether it can't be real."""
    half = (a - d) / 2
    discriminant = half * half + b * c
    if not jnp.iscomplexobj(a):
        root = jnp.sqrt(abs(discriminant))
        return half + jnp.where(half < 0, -root, root), discriminant < 0
    root = jnp.sqrt(discriminant)
    alignment = (half.conj() * root).real
    flip = (alignment < 0) | ((alignment == 0) & (root.imag < 0))
    return half + jnp.where(flip, -root, root), jnp.asarray(False)


def _transform(h: jax.Array, q: jax.Array, v: jax.Array, tau: jax.Array) -> Arrays:
    return reflect_columns(reflect_rows(h, v, tau.conj()), v, tau), reflect_columns(q, v, tau)


def _vector(like: jax.Array, start: jax.Array, *entries: Any) -> jax.Array:
    vector = jnp.zeros(like.shape[0], like.dtype)
    for offset, entry in enumerate(entries):
        vector = with_row(vector, start + offset, entry)
    return vector


def _finish_pair(h: jax.Array, q: jax.Array, k: jax.Array) -> Arrays:
    """Rotates a 2x2 block to a triangle, or, for a conjugate pair, to equal diagonal entries."""
    a, b, c, d = _block(h, k)
    z, is_pair = _offset(a, b, c, d)
    radius = norm(jnp.stack([b + c, a - d])).astype(h.dtype)
    sign = jnp.where((b + c).real < 0, -1, 1).astype(h.dtype)
    x = jnp.where(is_pair, nonzero(radius + sign * (b + c)), z)
    y = jnp.where(is_pair, sign * (d - a), c)
    length = norm(jnp.stack([x, y])).astype(h.dtype)
    cos, sin = x / length, y / length
    rotation = with_row(jnp.eye(h.shape[0], dtype=h.dtype), k, _vector(h, k, cos, -sin.conj()))
    rotation = with_row(rotation, k + 1, _vector(h, k, sin, cos.conj()))
    h = adjoint(rotation) @ h @ rotation

    a, b, c, d = _block(h, k)
    mean = (a + d) / 2
    a, c, d = jnp.where(is_pair, mean, a), jnp.where(is_pair, c, 0), jnp.where(is_pair, mean, d)
    inside = _vector(h, k, 1, 1) != 0
    for index, entries in ((k, (a, b)), (k + 1, (c, d))):
        h = with_row(h, index, jnp.where(inside, _vector(h, k, *entries), row(h, index)))
    return h, q @ rotation


def _sweep(h: jax.Array, q: jax.Array, first: jax.Array, last: jax.Array, stuck: Any) -> Arrays:
    """One implicit QR step on rows `first` to `last`, shifted by the last block's eigenvalues."""
    a, b, c, d = _block(h, last - 1)
    z, is_pair = _offset(a, b, c, d)
    # The shifts are `centre` plus and minus the root of `-spread`.
    centre = jnp.where(is_pair, (a + d) / 2, d - b * c / nonzero(z))
    spread = jnp.where(is_pair, -jnp.square((a - d) / 2) - b * c, 0)
    # Some matrices, permutations for one, are a fixed point of those shifts.
    nudge = (abs(c) + abs(row(row(h, last - 1), last - 2))).astype(h.dtype)
    centre = jnp.where(stuck, d + 0.75 * nudge, centre)
    spread = jnp.where(stuck, 0.4375 * nudge * nudge, spread)

    a, b, c, d = _block(h, first)
    a, d, e = a - centre, d - centre, row(row(h, first + 2), first + 1)
    bulge = _vector(h, first, a * a + spread + b * c, c * (a + d), c * e)
    index = positions(h.shape[0])

    def chase(k: jax.Array, state: Arrays) -> Arrays:
        h, q = state
        h, q = _transform(h, q, *reflector(jnp.where(k == first, bulge, column(h, k - 1)), k)[:2])
        return jnp.where((index[:, None] > k) & (index == k - 1), 0, h), q

    return lax.fori_loop(first, last, chase, (h, q))


def _eigenvalues(t: jax.Array) -> jax.Array:
    """Those of a Schur form. A real matrix gets exactly real values and exact conjugate pairs."""
    diagonal = jnp.diagonal(t)
    if jnp.iscomplexobj(t):
        return diagonal
    parts = jnp.sqrt(abs(jnp.diagonal(t, 1))) * jnp.sqrt(abs(jnp.diagonal(t, -1)))
    return lax.complex(diagonal, jnp.pad(parts, (0, 1)) - jnp.pad(parts, (1, 0)))


def _triangular_eigenvectors(t: jax.Array) -> jax.Array:
    """Back substitution for all of the eigenvalues at once."""
    size, values = t.shape[0], jnp.diagonal(t)
    index, eps = positions(size), jnp.finfo(t.dtype).eps
    least = eps * jnp.maximum(abs(values), eps)

    def step(done: jax.Array, x: jax.Array) -> jax.Array:
        k = size - 1 - done
        gaps = values - row(values, k)
        gaps = jnp.where(abs(gaps) < least, least.astype(t.dtype), gaps)  # a repeated eigenvalue
        x = with_row(x, k, jnp.where(index > k, row(t, k) @ x / gaps, row(x, k)))
        return x / abs(x).max(0).astype(t.dtype)

    return repeat(size, step, jnp.eye(size, dtype=t.dtype))


def _normalize(vectors: jax.Array) -> jax.Array:
    """Unit columns whose largest entries are real, as LAPACK returns them."""
    largest = jnp.take_along_axis(vectors, abs(vectors).argmax(0)[None], axis=0)
    phase = jnp.sign(jnp.where(largest.real < 0, -largest, largest))
    return vectors / (phase * norm(vectors).astype(vectors.dtype))
