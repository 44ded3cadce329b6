"""JAX's program as another correct implementation might run it, to learn what that may change."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax
from jax.extend import core

from jax2tf._base.rerun import rerun
from jax2tf.primitives.standalone import standalone

from .compare import is_inexact

# A nudge is this share of the tolerance: a few units in the last place of a float32.
_NUDGE = 1 / 200
# Libraries approximate or fuse these differently, which no nudge of the arguments may show.
_APPROXIMATED = (
    *("tanh", "logistic", "erf", "erfc", "exp", "expm1", "log", "log1p", "sin", "cos"),
    *("mul", "square", "integer_pow", "dot_general"),
)


def nudged(array: np.ndarray, tolerance: float, rng: np.random.Generator) -> np.ndarray:
    if not is_inexact(array.dtype):
        return array
    size = _nudge(array.dtype, tolerance)
    if size > tolerance:  # a narrow weight is the same on both sides, and excuses nothing
        return array
    factors = np.array([1 - size, 1, 1 + size]).astype(array.dtype)
    with np.errstate(all="ignore"):
        return np.asarray(array * factors[rng.integers(3, size=array.shape, dtype=np.uint8)])


def run_roughly(
    jaxpr: core.Jaxpr,
    tolerance: float,
    seed: jax.Array,
    consts: Sequence[jax.Array],
    *args: jax.Array,
) -> list[jax.Array]:
    """Evaluates `jaxpr` with other last places, and other signs where JAX leaves those open."""
    frequency = 1e4 * jnp.sqrt(jnp.float32(seed + 1))
    forms: dict[str, Any] = {
        n: functools.partial(_approximate, n, tolerance, frequency) for n in _APPROXIMATED
    }
    for name, form in {"eigh": _eigh, "eig": _eig, "svd": _svd}.items():
        forms[name] = functools.partial(form, frequency)
    # A nudge may take a value past the limit of a check, which is no fault of the request.
    program = standalone(opened(jaxpr, consts, args))
    return program.checks.split(rerun(program.jaxpr, [*consts, *args], forms))[0]


def opened(jaxpr: core.Jaxpr, consts: Sequence[jax.Array], args: Sequence[jax.Array]) -> core.Jaxpr:
    """The jaxpr with its constants as its first arguments."""
    return jax.make_jaxpr(functools.partial(jax.core.eval_jaxpr, jaxpr))(consts, *args)


def _nudge(dtype: np.dtype, tolerance: float) -> float:
    return max(tolerance * _NUDGE, float(ml_dtypes.finfo(dtype).eps))


def _approximate(
    name: str, tolerance: float, frequency: jax.Array, *operands: jax.Array, **params: Any
) -> jax.Array:
    """The error is the same for equal operands, so exact ties stay ties."""
    exact = getattr(lax, f"{name}_p").bind(*operands, **params)
    if not is_inexact(exact.dtype):
        return exact
    source = jnp.real(operands[0] if len(operands) == 1 else exact).astype(jnp.float32)
    error = exact * (_nudge(exact.dtype, tolerance) * jnp.sin(frequency * source)).astype(
        exact.dtype
    )
    return jnp.where(jnp.isfinite(error), exact + error, exact)


def _flipped(frequency: jax.Array, vectors: jax.Array) -> jax.Array:
    """Negates about half of the columns."""
    columns = jnp.arange(1, vectors.shape[-1] + 1, dtype=jnp.float32)
    return jnp.where(jnp.sin(frequency * columns) > 0, -vectors, vectors)


def _eigh(frequency: jax.Array, matrix: jax.Array, **params: Any) -> Sequence[jax.Array]:
    vectors, values = lax.linalg.eigh_p.bind(matrix, **params)
    return _flipped(frequency, vectors), values


def _eig(frequency: jax.Array, matrix: jax.Array, **params: Any) -> Sequence[jax.Array]:
    """The order of the eigenvalues is open too."""
    values, *vectors = lax.linalg.eig_p.bind(matrix, **params)
    return [jnp.roll(x, 1, -1) for x in (values, *(_flipped(frequency, v) for v in vectors))]


def _svd(frequency: jax.Array, matrix: jax.Array, **params: Any) -> Sequence[jax.Array]:
    values, *vectors = lax.linalg.svd_p.bind(matrix, **params)
    if not vectors:
        return [values]
    return values, _flipped(frequency, vectors[0]), _flipped(frequency, vectors[1].mT).mT
