"""precision="int8": both forms against the arithmetic in NumPy, and against JAX's float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core

import jax2tf
from jax2tf.primitives.rules import fused_int8
from tests.support.optimized import assert_close, rand, run_optimized

W = rand(256, 256) / 16


def both(fn, params, *args):
    """The first output as plain ops and in TensorFlow's XLA, and the arrays that are stored."""
    run = run_optimized(fn, params, *args, precision="int8", batched=False)
    weights = [weight.value for weight in run.program.weights]
    xla = core.jaxpr_as_fun(run.program.for_xla.jaxpr)
    converted = jax2tf.convert(
        lambda weights, *args: xla(*weights, *args),
        backend="xla",
        with_gradient=False,
    )
    return [run.outputs[0], converted(weights, *args)[0].numpy()], weights


def by_definition(x, w):
    def rounded(array, axis):
        ranges = abs(array).max(axis, keepdims=True).astype(np.float64)
        steps = np.where(ranges > 0, ranges, 1) / 127
        return np.rint(array / steps).astype(np.int64), steps

    (rows, row_steps), (columns, column_steps) = rounded(x, 1), rounded(w, 0)
    return np.float32(rows @ columns * row_steps * column_steps)


def off_ties(*shape):
    """Numbers that round the same way in any precision. The first of each row is its largest."""
    random = np.random.default_rng(shape)
    numbers = random.integers(-126, 127, shape) + random.uniform(-0.4, 0.4, shape)
    numbers[:, 0] = 127 * (-1) ** np.arange(shape[0])
    return np.float32(numbers * random.uniform(0.5, 2, (shape[0], 1)))


def product(w, x):
    return x @ w


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def large(weights):
    return sorted(w.dtype.name for w in weights if w.size >= W.size)


@pytest.mark.parametrize(("rows", "terms"), [(0, 256), (1, 256), (5, 256), (1, 250), (1, 257)])
def test_both_forms_follow_the_definition(rows, terms):
    x, w = off_ties(rows, terms), off_ties(300, terms).T
    outputs, weights = both(product, w, x)
    assert [(w.dtype.name, w.size) for w in weights] == [("int8", w.size), ("float32", 300)]
    assert_close(outputs, [by_definition(x, w)] * 2, 1e-6)


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_a_symbolic_batch(rows):
    x, w = off_ties(3, 256), off_ties(256, 256).T
    run = run_optimized(product, w, x[:rows], precision="int8")
    assert_close(run.outputs, by_definition(x, w)[:rows], 1e-6)
    xla = jax.export.export(jax.jit(core.jaxpr_as_fun(run.program.for_xla.jaxpr)))
    specs = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in run.program.for_xla.jaxpr.in_avals]
    if rows:  # JAX's sizes start at 1
        got = xla(*specs).call(*(weight.value for weight in run.program.weights), x[:rows])
        assert_close(got, by_definition(x, w)[:rows], 1e-6)


def test_special_rows_stay_apart():
    x, w = off_ties(8, 256), off_ties(256, 256).T / 1024
    x[0], x[1, 200], x[2, 3], x[3, 255] = 0, np.nan, np.inf, -np.inf
    x[4] *= 1e-33
    x[5] *= 1e33
    for got in both(product, w, x)[0]:
        assert (got[0] == 0).all()
        assert np.isnan(got[1:4]).all()
        for row, want in zip(got[4:], by_definition(x[4:], w)):
            np.testing.assert_allclose(row, want, rtol=1e-5)


@pytest.mark.parametrize("rows", [1, 2])
def test_a_sum_beyond_int32(rows):
    terms = 2**17 + 5000
    assert terms * 127**2 > 2**31
    signs = np.float32([1, -1] * 16)
    for got in both(product, np.tile(signs, (terms, 1)), np.ones((rows, terms), np.float32))[0]:
        np.testing.assert_allclose(got, np.tile(terms * signs, (rows, 1)), rtol=1e-4)


@pytest.mark.parametrize("fn", [product, lambda w, x: x @ w.T + w[jnp.argmax(x, 1)][:, :1]])
def test_plain_ops_widen_a_large_weight_in_blocks(monkeypatch, fn):
    x = rand(3, 256)
    whole = run_optimized(fn, W, x, precision="int8")
    monkeypatch.setattr(fused_int8, "_BLOCK", 25_000)
    blocks = run_optimized(fn, W, x, precision="int8")
    assert blocks.kernels["MatMul"] == 3
    assert_close(blocks.outputs, whole.outputs, 1e-6)


def scanned(w, x):
    def layer(x, w):
        return jnp.tanh(jnp.einsum("bd,dhk->bhk", x, w)).reshape(x.shape), ()

    return lax.scan(layer, x, w)[0]


def recurrent(w, x):
    return lax.fori_loop(0, 3, lambda _, x: jnp.tanh(x @ w), x @ w)


@pytest.mark.parametrize(
    ("fn", "w"),
    [
        (lambda w, x: x.reshape(2, 2, 256) @ w.T, W),
        (lambda w, x: jax.vmap(lambda row: w @ row)(x), W),
        (lambda w, x: jnp.einsum("db,de->be", x.reshape(256, 4), w), W),
        (lambda w, x: lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: -x @ w), W),
        (recurrent, W),
        (scanned, rand(3, 256, 4, 64) / 16),
        (lambda w, x: scanned(w, x) + scanned(w, -2 * x[::-1]), rand(2, 256, 4, 64) / 16),
    ],
    ids=["transposed", "vmap", "columns", "cond", "loop", "stacked layers", "two scans"],
)
def test_products_in_any_spelling(fn, w):
    x = rand(4, 256)
    outputs, weights = both(fn, w, x)
    assert large(weights) == ["int8"]
    for got in outputs:
        assert 1e-3 < error(got, jax.jit(fn)(w, x)) < 0.04


def test_a_loop_widens_a_small_weight_once():
    fn = lambda w, x: lax.fori_loop(0, 5, lambda _, x: x @ w, x)
    kernels = run_optimized(fn, W, rand(1, 256), precision="int8").kernels
    assert (kernels["MatMul"], kernels["Cast"]) == (5, 1)


@pytest.mark.parametrize(
    "lookup",
    [
        lambda w, ids: jnp.take(w, ids, axis=0),
        lambda w, ids: w[ids],
        lambda w, ids: w.at[ids].get(mode="fill", fill_value=3.0),
        lambda w, ids: w[ids[0, 1]][None, None],
    ],
    ids=["NaN outside", "clipped", "filled", "one row"],
)
def test_a_tied_embedding_is_stored_once(lookup):
    def fn(w, ids):
        x = lookup(w, ids)
        return jnp.concatenate([x, x @ w.T], -1)

    w, ids = rand(300, 256) / 16, np.int32([[0, 299, -2], [7, 300, 7]])
    w[:, 5] = 0.2 + w[:, 5] / 100
    outputs, weights = both(fn, w, ids)
    assert large(weights) == ["int8"]
    want = np.asarray(jax.jit(fn)(w, ids))
    for got in outputs:
        assert_close([got[..., :256], got[..., 256:]], [want[..., :256], want[..., 256:]], 0.02)
        assert np.nanmax(abs(got - want)[..., :256]) < 2e-3


@pytest.mark.parametrize(("common", "spread"), [(0, 1e-3), (0.1, 1e-3), (0.1, 0), (0, 0)])
def test_a_huge_input_does_not_wipe_out_the_others(common, spread):
    x, w = rand(4, 256), W.copy()
    x[:, 9] *= 1000
    w[9] = common + spread * w[9]
    want = x @ w
    assert abs(by_definition(x, w) - want).mean() > 0.3
    for got in both(product, w, x)[0]:
        assert abs(got - want).mean() < 0.015


@pytest.mark.parametrize(
    ("fn", "w"),
    [
        (lambda w, x: jnp.dot(x, w, precision="highest"), W),
        (lambda w, x: x @ w + jnp.dot(-x, w, precision="highest") / 2, W),
        (lambda w, x: x @ w @ w.T, W),
        (lambda w, x: x @ w + (w * x[0]).sum(0), W),
        (lambda w, x: w[jnp.argmax(x, 1)], W),
        (lambda w, x: x @ w + w[jnp.argmax(x, 1)], W),
        (product, W[:, :200]),
        (product, np.where(np.arange(256) == 3, np.float32(np.inf), W)),
    ],
    ids=["highest", "once highest", "both axes", "other use", "lookup", "inputs", "small", "inf"],
)
def test_what_stays_in_float32(fn, w):
    x = rand(4, 256)
    run = run_optimized(fn, w, x, precision="int8")
    assert not run.program.is_quantized
    assert_close(run.outputs, jax.jit(fn)(w, x), 1e-5)
