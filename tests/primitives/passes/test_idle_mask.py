import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import jax2tf
from tests.support.optimized import assert_close, check, rand

SCORES = rand(2, 4, 40, 40)
SCORES[1, 2, 3, -1] = np.nan
MASKINGS = {
    "keep": lambda _, x, lengths: jnp.where(is_token(lengths), x, -1e9),
    "hide": lambda _, x, lengths: jnp.where(~is_token(lengths), -jnp.inf, x),
    "live fill": lambda _, x, lengths: jnp.where(is_token(lengths), x, x[0, 0, 0, 0]),
}


def is_token(lengths):
    return (jnp.arange(40) < lengths[:, None])[:, None, None]


@pytest.mark.parametrize("name", MASKINGS)
@pytest.mark.parametrize(("lengths", "passes"), [([40, 40], 0), ([40, 39], 1), ([0, 0], 1)])
def test_a_mask_is_applied_only_if_it_hides_something(name, lengths, passes):
    kernels = check(MASKINGS[name], (), SCORES, np.int32(lengths), batched=False)
    assert kernels["SelectV2"] == passes


def test_an_empty_batch():
    check(MASKINGS["keep"], (), SCORES[:0], np.int32([]))


@pytest.mark.parametrize("wrong_id", [3, 50, -51])
def test_a_lookup_out_of_bounds_is_still_filled(wrong_id):
    ids = np.arange(100, dtype=np.int32).reshape(2, 50) % 50
    ids[1, 7] = wrong_id
    check(lambda table, ids: jnp.take(table, ids, axis=0), rand(50, 128), ids)


def test_a_loaded_model_under_transformations(tmp_path):
    fn = lambda x, lengths: jnp.tanh(MASKINGS["keep"]((), x, lengths))
    specs = [tf.TensorSpec([None, 4, 40, 40]), tf.TensorSpec([None], tf.int32)]
    jax2tf.save(tmp_path, fn, specs)
    xs, lengths = rand(3, 2, 4, 40, 40), np.int32([[40, 40], [40, 5], [40, 40]])

    def transformed(fn):
        return jax.jit(jax.vmap(jax.value_and_grad(lambda *args: fn(*args).mean())))(xs, lengths)

    got = [np.asarray(value) for value in transformed(jax2tf.load(tmp_path))]
    assert_close(got, transformed(fn), 1e-5)


def test_a_mask_of_frozen_weights_is_applied_at_export():
    fn = lambda p, x: x @ jnp.where(p["keep"], p["w"], 0)
    assert "SelectV2" not in check(fn, {"w": rand(128, 128), "keep": rand(128) > 0}, rand(2, 128))
