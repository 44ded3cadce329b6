"""Plain ops give JAX's values and gradients when TensorFlow compiles them with XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax import lax

import jax2tf
from tests.support.arrays import all_pairs, edge_values, normal, special, whole
from tests.support.plain import assert_like_jax, run_compiled, run_plain
from tests.support.saving import assert_same, reloaded


def compiled(fn):
    return tf.function(lambda x: fn(x), jit_compile=True, autograph=False)


def layer_norm(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)


def test_a_layer_norm_with_a_large_mean(tmp_path):
    model = reloaded(tmp_path, layer_norm, [tf.TensorSpec([None, 32, 256])])
    x = normal(33, 32, 256) + 1000
    assert_same(compiled(model)(x), jax.jit(layer_norm)(x), 1e-3)


@pytest.mark.parametrize("portable", [True, False])
def test_a_layer_norm_of_a_known_size_with_a_large_mean(portable):
    x = normal(600, 256) + 1000
    got = run_plain(layer_norm, x, portable=portable, jit_compile=True)
    assert_same(got, jax.jit(layer_norm)(x), 1e-3)


def test_a_cache_update_loop(tmp_path):
    def fn(x):
        step = lambda t, cache: lax.dynamic_update_slice(cache, x[:, None] + t, (0, t, 0))
        return lax.fori_loop(0, 3, step, jnp.zeros((x.shape[0], 64, 128)))

    model, x = reloaded(tmp_path, fn, [tf.TensorSpec([None, 128])]), normal(2, 128)
    assert_same(compiled(model)(x), jax.jit(fn)(x))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_extremes_keep_nan(dtype):
    def pairwise(x, y):
        bounded = jax.nn.relu(x), jax.nn.relu6(x), jnp.minimum(2, x), jnp.maximum(x, np.nan)
        activations = jax.nn.leaky_relu(x), jax.nn.hard_tanh(x), jnp.maximum(-1, x)
        return lax.max(x, y), lax.min(x, y), lax.clamp(y, x, y + 1), bounded, activations

    def reductions(x):
        pooled = lax.reduce_window(x, -np.inf, lax.max, (2, 2), (1, 1), "SAME")
        scattered = x.at[jnp.array([0, 0])].max(x[1:3])
        return x.max(0), x.min(1), x.argmax(0), lax.cummax(x), pooled, scattered

    options = {"run": run_compiled, "signed_zeros": False}
    assert_like_jax(pairwise, *all_pairs(edge_values(dtype)), **options)
    assert_like_jax(reductions, special(9, 20, dtype=dtype, largest=False), **options)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "uint32", "uint64"])
def test_running_totals_of_integers(dtype):
    with jax.enable_x64(dtype == "uint64"):
        fn = lambda x: (lax.cumsum(x), lax.cumprod(x, reverse=True))
        assert_like_jax(fn, whole(40, dtype=dtype) | 1, run=run_compiled)


@pytest.mark.parametrize(("given", "returned"), [(jnp.int4, np.int8), (np.int8, jnp.uint4)])
def test_integers_that_xla_would_garble_are_refused(given, returned):
    with pytest.raises(tf.errors.InvalidArgumentError, match="needs_8_bits"):
        run_compiled(lambda x: x.astype(returned), whole(6).astype(given))


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_a_tridiagonal_system_that_needs_pivoting(dtype):
    below, middle, above = np.array([[0, 2, 1], [0, 1, 3], [1, 4, 0]], dtype)
    arguments = below, middle, above, normal(3, 2, dtype=dtype)
    assert_like_jax(lax.linalg.tridiagonal_solve, *arguments, run=run_compiled, normwise=True)


def test_a_model_with_a_form_for_xla_is_still_pure_in_jax(tmp_path):
    jax2tf.save(tmp_path, layer_norm, [tf.TensorSpec([None, 32, 256])])
    model, x = jax2tf.load(tmp_path), normal(2, 17, 32, 256) + 1000
    assert not jax.make_jaxpr(model)(x[0]).effects
    assert_same(jax.jit(jax.vmap(model))(x), jax.jit(layer_norm)(x), 1e-3)


def test_symbolic_sizes_reach_into_branches_and_loops():
    def fn(x):
        spread = lambda y: jnp.broadcast_to(y.sum(0), x.shape) + jnp.arange(x.shape[1])
        branch = lambda y: lax.cond(y.sum() > 0, spread, lambda y: y.T.reshape(x.shape), y)
        looped = lax.while_loop(lambda y: abs(y).sum() < 99, lambda y: branch(y) + 1, x)
        stacked = lax.scan(lambda y, row: (branch(y), y.sum(0) + row), x, x)
        pooled = lax.reduce_window(x, -np.inf, lax.max, (3, 1), (2, 1), "SAME")
        dropped = x.at[x[:, 0].astype(int).argsort() + 1].set(1, unique_indices=True)
        return branch(x), looped, stacked, pooled, dropped, lax.cummax(x), x.sort(0)

    assert_like_jax(fn, whole(5, 3), shapes=["b, n"], run=run_compiled, signed_zeros=False)


@pytest.mark.slow
def test_a_gradient_through_every_branch_that_we_add(tmp_path):
    def fn(x):
        x = jnp.where(x[..., :1] > 0, jnp.sin(layer_norm(x)), 0)
        step = lambda t, cache: lax.dynamic_update_slice(cache, jnp.cos(cache[:, :1]), (0, t, 0))
        x, window = lax.fori_loop(0, 3, step, x), [(1, 2, 1), (1, 2, 1), "VALID"]
        return lax.reduce_window(x + jnp.arange(32)[:, None], -np.inf, lax.max, *window)

    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
        return tape.gradient(y, x)

    model, x = reloaded(tmp_path, fn, [tf.TensorSpec([None, 32, 256])]), normal(17, 32, 256)
    assert_same(compiled(gradient)(x), jax.jit(jax.grad(lambda x: fn(x).sum()))(x), 1e-4)
