import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.arrays import normal, special, whole
from tests.support.plain import assert_like_jax, run_lite, run_plain

check = functools.partial(assert_like_jax, exact=True)


def orders(x):
    return (
        [jnp.sort(x, axis=0), jnp.argsort(x), jnp.argsort(x, descending=True)],
        [lax.sort((x[::-1], x, x[:, ::-1]), num_keys=2), lax.top_k(x, 3), lax.top_k(x, 1, axis=0)],
    )


@pytest.mark.parametrize("run", [run_plain, run_lite])
def test_ties_zeros_and_nan_sort_as_in_jax(run):
    x = special(4, 40)
    x[0] = -x[0]  # NaN with its sign bit set
    check(orders, x, shapes=["b, 40"], run=run)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint32, np.float16, np.uint64, np.float64])
def test_types(dtype):
    with jax.enable_x64(np.dtype(dtype).itemsize == 8):
        check(orders, whole(3, 9, dtype=dtype), shapes=["b, n + 3"])


def test_complex_numbers_sort_by_real_part_first():
    check(jnp.sort, whole(2, 30, dtype=np.complex64))


def test_top_k_of_symbolic_count():
    check(lambda x: lax.top_k(x, x.shape[1] - 1), whole(2, 6), shapes=["b, n + 1"])


def test_approximate_top_k():
    check(lambda x: (lax.approx_max_k(x, 3), lax.approx_min_k(x, 2, 0)), normal(5, 40))


def test_gradient_follows_the_order():
    def loss(x):
        return (jnp.sort(x) * np.arange(6)).sum() + (lax.top_k(x, 2)[0] * np.array([9, 20])).sum()

    check(jax.grad(loss), whole(3, 6), shapes=["b, 6"])


def test_subnormal_numbers_sort_as_zeros():
    assert_like_jax(jnp.argsort, np.float32([2e-40, 1e-40, 0, -1e-40, 2e-38, -2e-38]))
