import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax import lax

import jax2tf
from tests.primitives.passes.test_attention import PARAMS, USUAL, WIDTH, X, layer
from tests.support.optimized import assert_close, rand, run_optimized


def block(p, x):
    x = layer(USUAL["masked"])(p, x)
    return x + jax.nn.gelu(jax.nn.standardize(x) @ p["qkv"]) @ p["qkv"].T


def widest_product(fn, *args, **options):
    """Checks the values, and gives the rows for each example of the perceptron's first product."""
    run = run_optimized(fn, PARAMS, *args, **options)
    assert_close(run.outputs, jax.jit(fn)(PARAMS, *args), 1e-5)
    products = [node.output for node in run.program.graph.walk() if node.op == "dot_general"]
    (rows,) = [y.shape[0] for y in products if y.shape[-1] == 3 * WIDTH]
    return rows // len(args[0])


@pytest.mark.parametrize(
    ("cut", "rows"),
    [
        (lambda y: y[:, 0], 1),
        (lambda y: y[:, -1], 1),
        (lambda y: y[:, 5:9], 4),
        (lambda y: lax.dynamic_index_in_dim(y, jnp.int32(PARAMS["mix"].size), 1), 1),
        (lambda y: y[:, ::8], 40),
        (lambda y: y[:, 0] + y.mean(1), 40),
        (lambda y: (y - y.max(1, keepdims=True))[:, 0], 40),
        (lambda y: jnp.cumsum(y, 1)[:, -1], 40),
    ],
)
def test_the_last_layer_is_computed_only_where_it_is_read(cut, rows):
    assert widest_product(lambda p, x: cut(block(p, x)), X, batched=False) == rows


@pytest.mark.parametrize("backend", ["tf", "xla"])
def test_the_last_position_of_any_length(backend):
    fn = lambda x: block(PARAMS, x)[:, -1]
    converted = jax2tf.convert(fn, polymorphic_shapes=["b, t, _"], backend=backend)
    function = tf.function(converted, input_signature=[tf.TensorSpec([None, None, WIDTH])])
    for x in (X, X[:1, :1]):
        assert_close([function(x).numpy()], jax.jit(fn)(x), 1e-5)


def test_a_value_that_meets_itself_on_both_sides_of_a_product():
    fn = lambda w, x: jnp.einsum("bqd,bkd->bqk", y := x @ w, y)[:, 2]
    w, x = rand(6, 6), rand(2, 6, 6)
    assert_close(run_optimized(fn, w, x).outputs, jax.jit(fn)(w, x), 1e-5)


def test_a_bad_position_is_still_filled():
    fn = lambda w, x, i: jnp.take(x @ w, i, axis=1)
    args = rand(6, 6), rand(2, 6, 6), np.int32(9)
    assert_close(run_optimized(fn, *args, batched=False).outputs, jax.jit(fn)(*args), 1e-5)
