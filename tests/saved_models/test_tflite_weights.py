"""A TFLite file holds each weight once, as a constant of the op that uses it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax import lax

import jax2tf
from jax2tf import Signature
from jax2tf.saved_models.formats.tflite import flatbuffer
from tests.support.arrays import normal
from tests.support.lite import batch, runner, signatures

MATRIX = normal(256, 128) / 16
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def test_signatures_share_a_matrix_in_any_layout_and_scale(tmp_path):
    bias = normal(256)
    functions = {
        "encode": (lambda w, x: x @ w, 256),
        "decode": (lambda w, x: jax.nn.relu(x @ w.T + bias), 128),
        "doubled": (lambda w, x: (x @ w) * 2, 256),
    }
    entries = {name: Signature(fn, [batch(size)]) for name, (fn, size) in functions.items()}
    report = jax2tf.save_tflite(tmp_path / "m.tflite", entries, params=MATRIX)
    assert report.size < 1.1 * MATRIX.nbytes
    assert "TRANSPOSE" not in report.ops
    model = signatures(report.path)
    assert model.keys() == functions.keys()
    for name, (fn, size) in functions.items():
        assert_close(model[name](x=normal(5, size))["output_0"], fn(MATRIX, normal(5, size)))


@pytest.mark.parametrize(
    ("quantize", "share", "limit"),
    [
        (None, 1.1, 1e-5),
        pytest.param("float16", 0.6, 2e-3, marks=pytest.mark.slow),
        pytest.param("dynamic", 0.4, 0.03, marks=pytest.mark.slow),
        pytest.param("int8", 0.4, 0.03, marks=pytest.mark.slow),
    ],
)
def test_tied_embeddings_are_stored_once(tmp_path, quantize, share, limit):
    fn = lambda table, ids: jnp.tanh(table[ids]) @ table.T
    ids = np.arange(256, dtype=np.int32).reshape(8, 32)
    inputs = [batch(None, dtype=tf.int32)]
    report = jax2tf.save_tflite(tmp_path / "m.tflite", fn, inputs, MATRIX, quantize, [ids])
    assert report.size < share * MATRIX.nbytes
    got = runner(report.path)(ids=ids[:3, :5])["output_0"]
    np.testing.assert_allclose(got, fn(MATRIX, ids[:3, :5]), atol=limit)


def test_weights_are_constants_in_loops_and_branches(tmp_path):
    def fn(weights, x, steps):
        square, narrow, start = weights
        loop = lambda: lax.fori_loop(0, steps, lambda _, x: jnp.tanh(x @ square), x)
        # A loop may also start from a weight, and change it.
        power = lax.fori_loop(0, steps, lambda _, w: w @ square, start)
        return lax.cond(steps > 1, loop, lambda: x @ narrow.astype(float)) @ power

    weights = normal(64, 64) / 8, normal(64, 64).astype(jnp.bfloat16), normal(64, 64) / 9
    inputs = [batch(64), tf.TensorSpec([], tf.int32)]
    report = jax2tf.save_tflite(tmp_path / "m.tflite", fn, inputs, weights)
    assert report.ops["FULLY_CONNECTED"] == 3
    assert "TRANSPOSE" not in report.ops
    run, x = runner(report.path), normal(2, 64)
    for steps in (0, 1, 3):
        got = run(x=x, steps=np.array(steps, np.int32))["output_0"]
        assert_close(got, fn(weights, x, steps), atol=1e-4)


def test_convolutions_get_their_kernels_ready_made(tmp_path):
    numbers = ("NHWC", "HWIO", "NHWC")

    def fn(kernels, x):
        dense, depthwise, up = kernels
        convolve = functools.partial(lax.conv_general_dilated, dimension_numbers=numbers)
        x = jax.nn.relu(convolve(x, dense, (1, 1), "SAME") + normal(128))
        x = convolve(x, depthwise, (1, 1), "SAME", feature_group_count=128)
        return lax.conv_transpose(x, up, (2, 2), "SAME")

    kernels = normal(3, 3, 4, 128) / 6, normal(3, 3, 1, 128) / 3, normal(3, 3, 128, 2) / 30
    report = jax2tf.save_tflite(tmp_path / "m", fn, [tf.TensorSpec([1, 4, 4, 4])], kernels)
    assert report.ops == {"CONV_2D": 1, "DEPTHWISE_CONV_2D": 1, "TRANSPOSE_CONV": 1}
    x = normal(1, 4, 4, 4)
    assert_close(runner(report.path)(x=x)["output_0"], fn(kernels, x))


@pytest.mark.parametrize("quantize", [None, "dynamic"])
def test_weights_may_outgrow_a_flatbuffer(tmp_path, monkeypatch, quantize):
    monkeypatch.setattr(flatbuffer, "MAX_BYTES", MATRIX.nbytes // 2)
    fn, x = lambda w, x: x @ w, normal(3, 256)
    report = jax2tf.save_tflite(tmp_path / "m.tflite", fn, [batch(256)], MATRIX, quantize)
    model = flatbuffer.schema().ModelT.InitFromPackedBuf(report.path.read_bytes(), 0)
    assert any(buffer.offset for buffer in model.buffers) == (quantize is None)
    got = runner(report.path)(x=x)["output_0"]
    np.testing.assert_allclose(got, x @ MATRIX, atol=0.05 if quantize else 1e-5)


def test_a_product_keeps_its_activation_whatever_it_multiplies_by(tmp_path):
    packed = np.asarray(normal(256, 8).astype(jnp.int4))

    def fn(weights, x, y):
        matrix, packed = weights
        return {
            "weight": jax.nn.relu(x @ matrix),
            "biased": jnp.clip((x + 1) @ matrix + normal(128), 0, 6),
            "input": jax.nn.relu(x @ y),
            "packed": jax.nn.relu(x @ packed.astype(float)),
        }

    inputs = [batch(256), tf.TensorSpec([256, 3])]
    report = jax2tf.save_tflite(tmp_path / "m.tflite", fn, inputs, (MATRIX, packed))
    assert (report.ops["FULLY_CONNECTED"], report.ops["ADD"], report.ops["RELU"]) == (3, 1, 1)
    x, y = normal(2, 256), normal(256, 3)
    got = runner(report.path)(x=x, y=y)
    for name, want in fn((MATRIX, packed), x, y).items():
        assert_close(got[name], want, atol=1e-4, err_msg=name)


def test_a_bias_fuses_with_its_layer_only_if_it_is_the_same_for_each_row(tmp_path):
    def fn(weights, x):
        heads = jnp.einsum("btd,dhk->bthk", x, weights.reshape(256, 4, 32))
        return {
            "heads": jax.nn.relu(heads + normal(4, 32)),
            "rows": jax.nn.relu((x + 1) @ weights + normal(128, 1)),
        }

    report = jax2tf.save_tflite(tmp_path / "m", fn, [tf.TensorSpec([1, 128, 256])], MATRIX)
    assert (report.ops["FULLY_CONNECTED"], report.ops["ADD"]) == (2, 2)
    got = runner(report.path)(x=normal(1, 128, 256))
    for name, want in fn(MATRIX, normal(1, 128, 256)).items():
        assert_close(got[name], want, atol=1e-4, err_msg=name)
