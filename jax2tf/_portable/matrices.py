"""What the matrix algorithms share.

They work on whole rows and columns through masks. That keeps every shape fixed inside a loop, so
the loop's bounds may be symbolic.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

type Arrays = tuple[jax.Array, ...]


def batched(rank: int = 2) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Maps a function over the axes that its first operand has beyond `rank`."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def mapped(*operands: jax.Array, **params: Any) -> Any:
            apply: Callable[..., Any] = functools.partial(function, **params)
            for _ in range(operands[0].ndim - rank):
                apply = jax.vmap(apply)
            with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
                return apply(*operands)

        return mapped

    return decorate


def repeat[State](count: Any, step: Callable[[jax.Array, State], State], state: State) -> State:
    """Applies `step` for each int32 below `count`, which may be symbolic."""
    if not jax.export.is_symbolic_dim(count) and count <= 0:
        return state
    start, end = jnp.zeros((), np.int32), jnp.asarray(count, np.int32)
    return lax.while_loop(
        lambda loop: loop[0] < end, lambda loop: (loop[0] + 1, step(*loop)), (start, state)
    )[1]


def positions(count: Any) -> jax.Array:
    return lax.iota(np.int32, count)


def row(a: jax.Array, index: Any) -> jax.Array:
    return lax.dynamic_index_in_dim(a, index, 0, keepdims=False, allow_negative_indices=False)


def column(a: jax.Array, index: Any) -> jax.Array:
    return lax.dynamic_index_in_dim(a, index, 1, keepdims=False, allow_negative_indices=False)


def with_row(a: jax.Array, index: Any, new: Any) -> jax.Array:
    chosen = lax.expand_dims(positions(a.shape[0]) == index, range(1, a.ndim))
    return jnp.where(chosen, new, a)


def with_column(a: jax.Array, index: Any, new: jax.Array) -> jax.Array:
    return jnp.where(positions(a.shape[1]) == index, new[:, None], a)


def swap_rows(a: jax.Array, i: Any, j: Any) -> jax.Array:
    return with_row(with_row(a, i, row(a, j)), j, row(a, i))


def adjoint(a: jax.Array) -> jax.Array:
    return a.mT.conj()


def nonzero(divisor: jax.Array) -> jax.Array:
    return jnp.where(divisor == 0, 1, divisor)


def norm(x: jax.Array, axis: int = 0) -> jax.Array:
    """The Euclidean norm, without overflow or underflow in the squares."""
    sizes = abs(x)
    scale = sizes.max(axis, keepdims=True, initial=0)
    return jnp.sqrt(jnp.square(sizes / nonzero(scale)).sum(axis)) * scale.squeeze(axis)


def finite_or_zero(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Zeros in place of each matrix that holds a NaN or an infinity, and which ones did not."""
    finite = jnp.isfinite(a).all((-2, -1))
    return jnp.where(finite[..., None, None], a, 0), finite


def nan_unless(ok: jax.Array, *results: jax.Array) -> list[jax.Array]:
    """How JAX reports that a decomposition failed. `ok` has the shape of the batch."""
    return [
        jnp.where(
            lax.expand_dims(ok, range(ok.ndim, x.ndim)),
            x,
            complex(np.nan, np.nan) if jnp.iscomplexobj(x) else np.nan,
        )
        for x in results
    ]
