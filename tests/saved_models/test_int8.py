"""Saving with precision="int8": the check, the report and the gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import jax2tf
from jax2tf.saved_models.store.inspect import inspect
from tests.support import cpp_loader, saving
from tests.support.saving import floats

ROWS = tf.TensorSpec([None, 256], name="x")
PARAMS = {"first": floats(256, 256, seed=1) / 16, "second": floats(256, 256, seed=2) / 16}
X = floats(4, 256)


def network(params, x):
    return {"y": jnp.tanh(x @ params["first"]) @ params["second"].T}


def fragile(params, x):
    return {"y": jnp.sin(300 * (x @ params["first"]))}


def error(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    path = tmp_path_factory.mktemp("int8")
    options = {"examples": [(X,)], "store_examples": True}
    return jax2tf.save(path, network, [ROWS], PARAMS, precision="int8", **options)


def test_the_model_holds_one_int8_copy(report):
    variables = tf.saved_model.load(report.path).variables
    large = {v.name: v.dtype for v in variables if np.prod(v.shape) > 256}
    assert large == {"first:0": tf.int8, "second:0": tf.int8}


def test_the_report_gives_the_error_against_float32(report):
    got = cpp_loader.run(report.path, {"x": X})["y"]
    largest = abs(got - jax.jit(network)(PARAMS, X)["y"]).max()
    assert 1e-3 < largest < 0.1
    assert report.largest_error == pytest.approx(largest, rel=0.5)
    assert "against JAX, in int8" in str(report)
    want = np.asarray(jax.jit(network)(PARAMS, X)["y"])
    assert report.relative_error == pytest.approx(abs(got - want).mean() / abs(want).mean(), 0.3)
    assert f"{inspect(report.path).relative_error:.2%}" in str(report)
    assert not report.warnings


def test_the_input_gradient_is_that_of_the_stored_weights(report):
    model, x = tf.saved_model.load(report.path), tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(model(x)["y"] * X)
    want = jax.grad(lambda x: (network(PARAMS, x)["y"] * X).sum())(X)
    assert error(tape.gradient(loss, x).numpy(), want) < 0.03


def test_a_ruined_model_is_refused_unless_the_tolerance_allows_it(tmp_path):
    with pytest.raises(jax2tf.VerificationError, match='precision="int8" ruins this model'):
        jax2tf.save(tmp_path, fragile, [ROWS], PARAMS, precision="int8")
    report = jax2tf.save(tmp_path, fragile, [ROWS], PARAMS, precision="int8", tolerance=2)
    assert report.largest_error > 1


def test_made_up_inputs_may_lose_more_than_the_examples(tmp_path):
    weight = floats(4, 16)
    fn = lambda x: jnp.sin(40 * (x @ weight))
    inputs, examples = [tf.TensorSpec([None, 4])], [floats(8, 4) / 100]
    report = jax2tf.save(tmp_path, fn, inputs, examples=examples, precision="bfloat16")
    assert report.relative_error < 0.01
    assert not report.warnings


def test_a_tolerance_can_be_stricter(tmp_path):
    with pytest.raises(jax2tf.VerificationError, match="differs from JAX"):
        jax2tf.save(tmp_path, network, [ROWS], PARAMS, precision="int8", tolerance=1e-3)


def test_the_report_says_if_nothing_was_quantized(tmp_path):
    report = jax2tf.save(tmp_path, saving.dense, [saving.ROWS], saving.PARAMS, precision="int8")
    assert "changed nothing" in str(report)
    assert "in int8" not in str(report)


@pytest.mark.slow
def test_signatures_share_the_integers(tmp_path):
    functions = {"both": network, "first": lambda params, x: x @ params["first"]}
    model = saving.reloaded(tmp_path, functions, [ROWS], PARAMS, precision="int8")
    assert [v.dtype for v in model.variables if np.prod(v.shape) > 256] == [tf.int8] * 2
