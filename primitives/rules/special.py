"""Error, gamma, beta, zeta and Bessel functions."""

import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from jax2tf._portable import gamma

from ..emit import HALF, Context, Declined, pointwise
from ..emit.tensors import broadcast, horner, like, nan_where
from .transcendental import log1p

# From "Approximating the erfinv function" (Giles, 2010), as XLA uses them, so that normal
# samples agree with JAX's in the tails too. The highest power comes first.
_ERF_INV_CENTRE = (
    *(2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087),
    *(-0.00125372503, -0.00417768164, 0.246640727, 1.50140941),
)
_ERF_INV_TAIL = (
    *(-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773),
    *(-0.0076224613, 0.00943887047, 1.00167406, 2.83297682),
)
# The fit of log(erfc(x) / t) + x*x in t = 2 / (2 + x) from Numerical Recipes; its error is 1e-7.
_ERFC_EXPONENT = (
    *(0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807),
    *(-0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223),
)
_ERF_TAYLOR = [
    2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(5, -1, -1)
]


def _finite(x: tf.Tensor) -> tf.Tensor:
    """TensorFlow's float64 error functions give NaN at infinity. They are flat beyond 30."""
    return tf.clip_by_value(x, -30, 30) if x.dtype == tf.float64 else x


@pointwise("erf")
def _erf(ctx: Context, x: tf.Tensor) -> tf.Tensor:
    if not ctx.target.has_erf:
        return tf.where(tf.abs(x) < 0.5, x * horner(x * x, _ERF_TAYLOR), 1 - _erfc(ctx, x))
    return tf.math.erf(_finite(x))


@pointwise("erfc")
def _erfc(ctx: Context, x: tf.Tensor) -> tf.Tensor:
    if ctx.target.has_math_library:
        return tf.math.erfc(_finite(x))
    t = 2 / (2 + tf.abs(x))
    tail = t * tf.exp(horner(t, _ERFC_EXPONENT) - x * x)
    return tf.where(x < 0, 2 - tail, tail)


@pointwise("erf_inv", widen=HALF)
def _inverse_erf(ctx: Context, x: tf.Tensor) -> tf.Tensor:
    if x.dtype == tf.float64:  # TensorFlow's op goes through (1 + x) / 2, which drops digits
        series = math.sqrt(math.pi) / 2 * x * (1 + math.pi / 12 * x * x)
        size = -tf.math.ndtri((1 - tf.abs(x)) / 2) * math.sqrt(0.5)
        return tf.where(tf.abs(x) < 1e-4, series, size * tf.sign(x))
    w = -log1p(ctx, -tf.square(x))
    ratio = tf.where(w < 5, horner(w - 2.5, _ERF_INV_CENTRE), horner(tf.sqrt(w) - 3, _ERF_INV_TAIL))
    return x * tf.where(tf.equal(w, np.inf), w, ratio)


def _incomplete_gamma(a: tf.Tensor, x: tf.Tensor, *, upper: bool) -> tf.Tensor:
    value = (tf.math.igammac if upper else tf.math.igamma)(a, x)
    value = tf.where(tf.equal(a, np.inf), like(x, upper), value)
    value = tf.where(tf.equal(a, 0), like(x, not upper), value)
    undefined = tf.equal(a, np.inf) & tf.equal(x, np.inf)
    if not upper:
        undefined |= tf.equal(a, 0) & (x < 1)
    return _on_gamma_domain(a, x, nan_where(undefined, value))


def _incomplete_gamma_slope(a: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    undefined = (x > 0) & tf.equal(tf.maximum(a, x), np.inf)
    return _on_gamma_domain(a, x, nan_where(undefined, tf.raw_ops.IgammaGradA(a=a, x=x)))


def _on_gamma_domain(a: tf.Tensor, x: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    return tf.where((a >= 0) & (x >= 0) & (a + x > 0), value, like(x, np.nan))


def _incomplete_beta(a: tf.Tensor, b: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    # In the limits of `a` and `b`, all of the distribution's mass is at one end.
    at_zero = tf.equal(a, 0) | tf.equal(b, np.inf)
    at_one = tf.equal(b, 0) | tf.equal(a, np.inf)
    step = tf.cast(tf.where(at_zero, x > 0, x >= 1), x.dtype)
    value = tf.where(at_zero | at_one, step, tf.math.betainc(a, b, x))
    defined = (a >= 0) & (b >= 0) & (x >= 0) & (x <= 1) & ~(at_zero & at_one)
    return tf.where(defined, value, like(x, np.nan))


def _digamma(x: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.equal(x, 0), -1 / x, tf.math.digamma(x))


def _polygamma(order: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    vanishes = tf.equal(x, np.inf) & (order > 0) & tf.equal(order, tf.floor(order))
    zero = tf.where(tf.equal(order % 2, 0), like(x, -0.0), like(x, 0))
    value = tf.where(vanishes, zero, tf.math.polygamma(order, x))
    return nan_where(tf.equal(order, np.inf), tf.where(tf.equal(order, 0), _digamma(x), value))


def _zeta(s: tf.Tensor, q: tf.Tensor) -> tf.Tensor:
    value = tf.where(tf.equal(q, np.inf) & (s > 1), like(s, 0), tf.math.zeta(s, q))
    even_pole = (q <= 0) & tf.equal(q, tf.floor(q)) & tf.equal(s % 2, 0)
    value = tf.where(even_pole | tf.equal(s, 1), like(s, np.inf), value)
    return nan_where(tf.equal(s, np.inf), value)


_FUNCTIONS: dict[str, Callable[..., tf.Tensor]] = {
    "lgamma": tf.math.lgamma,
    "digamma": _digamma,
    "polygamma": _polygamma,
    "igamma": functools.partial(_incomplete_gamma, upper=False),
    "igammac": functools.partial(_incomplete_gamma, upper=True),
    "igamma_grad_a": _incomplete_gamma_slope,
    "random_gamma_grad": lambda a, x: tf.raw_ops.RandomGammaGrad(alpha=a, sample=x),
    "regularized_incomplete_beta": _incomplete_beta,
    "zeta": _zeta,
    "bessel_i0e": tf.math.bessel_i0e,
    "bessel_i1e": lambda x: tf.where(tf.equal(x, 0), x, tf.math.bessel_i1e(x)),
}


def _special(name: str, ctx: Context, *operands: tf.Tensor) -> tf.Tensor:
    if not ctx.target.has_math_library:
        if name in gamma.FORMS:
            return ctx.lower(gamma.FORMS[name], *operands)
        raise Declined(f"{ctx.target.runtime} has no such function")
    shape = ctx.out_aval.shape
    whole = [broadcast(ctx, x, aval.shape, shape) for x, aval in zip(operands, ctx.in_avals)]
    return _FUNCTIONS[name](*whole)


for _name in _FUNCTIONS:
    pointwise(_name, widen=HALF)(functools.partial(_special, _name))
