"""The logarithm of the gamma function and its derivative, by Lanczos's series.

The series holds from 1/2 up. Smaller numbers are reflected: G(x) G(1 - x) = pi / sin(pi x).
"""

import math

import jax
import jax.numpy as jnp

_SHIFT = 7  # Lanczos's g, for which these are the coefficients
_COEFFICIENTS = (
    *(676.5203681218851, -1259.1392167224028, 771.32342877765313, -176.61502916214059),
    *(12.507343278686905, -0.13857109526572012, 9.9843695780195716e-6, 1.5056327351493116e-7),
)


def _series(x: jax.Array) -> tuple[jax.Array, list[jax.Array], jax.Array]:
    """The reflected argument, the series' terms, and their sum."""
    z = jnp.where(x < 0.5, 1 - x, x)
    terms = [coefficient / (z + i) for i, coefficient in enumerate(_COEFFICIENTS)]
    return z, terms, sum(terms, jnp.asarray(0.99999999999980993, x.dtype))


def _angle(x: jax.Array) -> jax.Array:
    """pi * x, less a whole number of half turns."""
    return math.pi * (x - jnp.round(x))


def lgamma(x: jax.Array) -> jax.Array:
    z, _, total = _series(x)
    t = z + (_SHIFT - 0.5)
    value = (z - 0.5) * (jnp.log(t) - 1) + jnp.log(total * math.sqrt(2 * math.pi) / math.e**_SHIFT)
    reflected = math.log(math.pi) - jnp.log(abs(jnp.sin(_angle(x)))) - value
    return jnp.where(jnp.isinf(x), jnp.inf, jnp.where(x < 0.5, reflected, value))


def digamma(x: jax.Array) -> jax.Array:
    z, terms, total = _series(x)
    t = z + (_SHIFT - 0.5)
    value = jnp.log(t) - _SHIFT / t - sum(term / (z + i) for i, term in enumerate(terms)) / total
    reflected = jnp.where(x == jnp.round(x), jnp.nan, value - math.pi / jnp.tan(_angle(x)))
    return jnp.where(x == 0, -1 / x, jnp.where(x < 0.5, reflected, value))


FORMS = {"lgamma": lgamma, "digamma": digamma}
