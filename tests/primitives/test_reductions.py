"""Reductions, searches and running totals against `jax.jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.arrays import special, whole
from tests.support.plain import assert_like_jax, run_lite
from tests.support.sampling import slow

SHAPES = pytest.mark.parametrize("shapes", [None, ["b, n"]])


def reductions(x):
    functions = (jnp.sum, jnp.prod, jnp.max, jnp.min, jnp.any, jnp.all, jnp.argmax, jnp.argmin)
    return {f.__name__: [f(x, axis) for axis in (0, 1, None)] for f in functions}


def running(x):
    functions = (lax.cumsum, lax.cumprod, lax.cummax, lax.cummin)
    return {f.__name__: (f(x, 0), f(x, 1, reverse=True)) for f in functions}


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int32, np.uint8, np.bool_])
def test_reductions(dtype):
    assert_like_jax(
        reductions, special(9, 3, dtype=dtype, largest=False), shapes=["b, n"], signed_zeros=False
    )


def test_first_nan_or_first_tie_wins_a_search():
    lowest, nan, inf = np.finfo(np.float32).min, np.nan, np.inf
    x = np.float32([[inf, nan, nan], [-0.0, 0, -1], [-inf, lowest, lowest], [-inf, -inf, -inf]])
    assert_like_jax(lambda x: (x.argmax(1), x.argmin(1), jax.vmap(jnp.argmin)(-x)), x)


def test_long_rows_keep_nan_and_first_ties():
    x = whole(3, 5000)
    x[1, 4321] = np.nan
    fn = lambda x: (x.max(1), x.min(0), x.max(), x.argmax(1), (x < 3).astype(int).argmin(1))
    assert_like_jax(fn, x, exact=True)


def test_empty_reductions():
    fn = lambda x: (x.sum(0), x.prod(0), x.max(0, initial=-np.inf), x.argmax(1), lax.cummax(x))
    assert_like_jax(fn, whole(0, 3))


def test_complex_extremes():
    z = whole(5, 3) + 1j * whole(5, 3, seed=1)
    assert_like_jax(lambda z: (lax.reduce_max(z, [0]), lax.reduce_min(z, [1]), running(z)), z)


@SHAPES
def test_bitwise_reductions(shapes):
    def fn(x):
        folds = lax.reduce_and(x, [1]), lax.reduce_or(x, [0]), lax.reduce_xor(x, [0, 1])
        return folds, lax.reduce_xor(x > 0, [1])

    assert_like_jax(fn, whole(5, 3, dtype=np.int32), shapes=shapes)


@SHAPES
def test_variadic_reduce(shapes):
    def keep_larger(a, b):
        wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return lax.select(wins, a[0], b[0]), lax.select(wins, a[1], b[1])

    def fn(x):
        index = lax.broadcasted_iota(np.int32, x.shape, 1)
        return lax.reduce((x, index), (np.float32(-np.inf), np.int32(0)), keep_larger, [1])

    assert_like_jax(fn, whole(3, 11), shapes=shapes)


@SHAPES
def test_running_totals(shapes):
    fn = lambda x: (running(x), lax.cumlogsumexp(x, 1))
    assert_like_jax(fn, special(6, 5, largest=False), shapes=shapes, signed_zeros=False)


@pytest.mark.parametrize("dtype", [np.float32, slow(np.int32)])
def test_in_lite(dtype):
    fn = lambda x: (reductions(x), running(x), x.astype(np.uint32).argmax(1))
    assert_like_jax(fn, whole(3, 3, dtype=dtype), shapes=["b, 3"], run=run_lite, signed_zeros=False)


def test_the_error_of_a_running_sum_does_not_grow_with_its_length():
    assert_like_jax(lax.cumsum, np.full(100_000, 0.1, np.float32), shapes=["n"])
