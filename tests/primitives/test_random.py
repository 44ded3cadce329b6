"""`jax.random` in plain ops gives JAX's bits."""

import jax
import numpy as np
import pytest
from jax import lax, random

from tests.support.plain import assert_like_jax, run_lite, run_plain
from tests.support.sampling import slow

SEED = np.int32(-7)


def draws(key, rows):
    first, second = random.split(random.fold_in(key, 3))
    return {
        "keys": first,
        "bits": [random.bits(first, (rows, 3), dtype) for dtype in ("uint8", "uint32")],
        "uniform": random.uniform(second, (rows, 5)),
        "randint": random.randint(second, (rows,), -5, 1000),
        "bernoulli": random.bernoulli(second, 0.3, (rows, 5)),
    }


@pytest.mark.parametrize("impl", ["threefry2x32", slow("rbg"), "unsafe_rbg", "philox2x32"])
def test_generators(impl):
    fn = lambda seed, x: draws(random.key(seed, impl=impl), x.shape[0])
    assert_like_jax(fn, SEED, np.zeros(5, "f"), shapes=[None, "b"], exact=True)


@pytest.mark.slow
def test_the_older_layout_of_threefry():
    with jax.threefry_partitionable(False):
        assert_like_jax(lambda seed: draws(random.PRNGKey(seed), 3), SEED, exact=True)


def test_64_bits():
    with jax.enable_x64():
        fn = lambda seed: random.uniform(random.key(seed), (5,), np.float64)
        assert_like_jax(fn, np.int64(2**40 + 5), exact=True)


@pytest.mark.slow  # the last bit depends on JAX's optimisations, which the quick tests turn off
def test_uniform_between_bounds():
    def fn(seed, low):
        key = random.key(seed)
        return [random.uniform(key, (50,), minval=bound, maxval=3.3) for bound in (-2, low)]

    assert_like_jax(fn, SEED, np.float32(0.7), exact=True)


def test_keys_under_vmap_and_in_loops():
    def step(key, _):
        key, used = random.split(key)
        return key, (used, random.uniform(used))

    fn = jax.vmap(lambda seed: lax.scan(step, random.key(seed), length=3))
    assert_like_jax(fn, np.int32([1, 2]), shapes=["b"], exact=True)


@pytest.mark.slow
def test_distributions():
    def fn(seed):
        key = random.key(seed)
        return {
            "normal": random.normal(key, (2000,)),
            "gamma": random.gamma(key, np.float32([0.3, 2, 9])),
            "poisson": random.poisson(key, np.float32([2, 50])),
            "categorical": random.categorical(key, np.float32([0, 1, 2]), shape=(9,)),
            "permutation": random.permutation(key, 9),
        }

    assert_like_jax(fn, SEED)


@pytest.mark.parametrize(
    "sample",
    [
        lambda key, a: random.gamma(key, a),
        lambda key, a: random.poisson(key, 4 * a[:2]),
        slow(lambda key, a: random.loggamma(key, a)),
        slow(lambda key, a: random.beta(key, a, a[::-1])),
        slow(lambda key, a: random.dirichlet(key, a, (2,))),
        slow(lambda key, a: random.t(key, a, a.shape)),
    ],
    ids=["gamma", "poisson", "loggamma", "beta", "dirichlet", "t"],
)
def test_rejection_samplers(sample):
    assert_like_jax(lambda seed, a: sample(random.key(seed), a), SEED, np.float32([0.7, 2, 9]))


@pytest.mark.parametrize("algorithm", ["RNG_THREE_FRY", "RNG_PHILOX"])
@pytest.mark.parametrize(("shape", "dtype"), [((3, 5), "uint16"), ((3, 2), "uint64")])
def test_xla_generators_carry_into_the_high_word(algorithm, shape, dtype):
    fn = lambda key: lax.rng_bit_generator(key, shape, dtype, lax.RandomAlgorithm[algorithm])
    with jax.enable_x64():
        assert_like_jax(fn, np.uint64([2**63 + 5, 2**64 - 2]))


def test_unseeded_uniform():
    (x,) = run_plain(lambda low: lax.rng_uniform(low, low + 1, (999,)), np.float32(2))
    assert 2 <= x.min() < 2.1
    assert 2.9 < x.max() <= 3


@pytest.mark.slow
def test_in_lite():
    def fn(seed, x):
        key = random.key(seed)
        return draws(key, x.shape[0]), random.normal(key, x.shape), random.categorical(key, x)

    assert_like_jax(fn, SEED, np.zeros((4, 9), "f"), shapes=[None, "b, 9"], run=run_lite)
