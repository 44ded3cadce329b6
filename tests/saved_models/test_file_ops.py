"""Ops that TFLite and ONNX lack, or compute otherwise than JAX at special values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from flax import linen as nn
from jax import lax

import jax2tf
from tests.support.arrays import all_pairs, normal
from tests.support.sampling import expressions, slow
from tests.support.targets import Exported, assert_like_jax, specs_of

# The passes are shared, so the quick tests run them for one target.
on_both = pytest.mark.parametrize("target", ["tflite", slow("onnx")])


def check(target, folder, fn, *shape):
    """Exports with a variable batch, and runs a size that the export has not tried."""
    exported = Exported(target, folder, fn, [tf.TensorSpec([None, *shape])])
    assert_like_jax(exported, fn, normal(11, *shape))
    return exported


@on_both
def test_a_spectrum_of_400_points(tmp_path, target):
    fn = lambda x: jnp.abs(jnp.fft.rfft(x * jnp.hanning(400))) ** 2
    assert check(target, tmp_path, fn, 400).report.size < 50_000


@pytest.mark.slow
def test_a_long_prime_length_needs_no_large_matrix(tmp_path):
    fn = lambda x: jnp.fft.irfft(jnp.fft.rfft(x) * 1j, 10_007)
    assert check("tflite", tmp_path, fn, 10_007).report.size < 2_000_000


@pytest.mark.slow
def test_transforms_over_several_axes_with_complex_results(tmp_path):
    def fn(x):
        spectrum = jnp.fft.rfft2(x)
        return spectrum, jnp.fft.irfft2(spectrum * 1j), jnp.fft.ifftn(x * (1 + 2j), axes=(1, 2))

    check("tflite", tmp_path, fn, 5, 6)


@pytest.mark.slow
def test_a_transform_of_a_variable_length(tmp_path):
    fn = lambda x: abs(lax.fft(x, "RFFT", x.shape[1:]))
    exported = Exported("tflite", tmp_path, fn, [tf.TensorSpec([2, None])])
    for length in (1, 128, 50_001):  # whose square does not fit in 32 bits
        assert_like_jax(exported, fn, normal(2, length))


def test_complex_inputs_and_outputs_of_a_fixed_shape(tmp_path):
    fn, z = lambda z: z * z.conj()[::-1], normal(3, dtype=np.complex64)
    assert_like_jax(Exported("tflite", tmp_path, fn, specs_of(z)), fn, z)


@on_both
def test_a_linear_recurrent_unit(tmp_path, target):
    into, out = normal(3, 4, dtype=np.complex64), normal(4, 2, dtype=np.complex64)

    def fn(x):
        decay, inputs = jnp.exp(normal(4, dtype=np.complex64) - 2), x @ into
        combine = lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1])
        pairs = jnp.broadcast_to(decay, inputs.shape), inputs
        _, at_once = lax.associative_scan(combine, pairs, axis=1)
        step = lambda state, u: (state * decay + u,) * 2
        _, in_turn = lax.scan(step, jnp.zeros_like(inputs[:, 0]), inputs.swapaxes(0, 1))
        return (at_once @ out).real, (in_turn @ out).imag

    check(target, tmp_path, fn, 3, 3)


@pytest.mark.slow
def test_functions_of_complex_numbers(tmp_path):
    names = "exp expm1 log log1p sqrt sin cos tan sinh tanh sign reciprocal cumprod prod"

    def fn(x):
        z = lax.complex(x[:, 0], x[:, 1])
        results = [getattr(jnp, name)(z) for name in names.split()]
        results += [z**3, z ** z[::-1], jnp.maximum(z, z[::-1]), z.at[::2].add(1j)]
        return [jnp.stack([y.real, y.imag]) for y in results]

    x = normal(5, 2)
    assert_like_jax(Exported("tflite", tmp_path, fn, specs_of(x)), fn, x)


@on_both
def test_kernel_gradients_with_a_variable_batch(tmp_path, target):
    def loss(dense, depthwise, x):
        layout = {"dimension_numbers": ("NHWC", "HWIO", "NHWC")}
        x = lax.conv_general_dilated(x, dense, (2, 2), "SAME", **layout)
        x = lax.conv_general_dilated(x, depthwise, (1, 1), "SAME", feature_group_count=4, **layout)
        return (x**2).sum()

    fn = lambda x: jax.grad(loss, (0, 1))(normal(3, 3, 2, 4), normal(3, 3, 1, 4), x)
    check(target, tmp_path, fn, 6, 6, 2)


@pytest.mark.slow
def test_eigenvalues_gamma_functions_and_unsigned_scatters(tmp_path):
    def fn(x):
        words, places = lax.bitcast_convert_type(x[:, 0], np.uint32), np.int32([1, 1, 0])
        scattered = words.at[:, places].max(words), words.at[:, places].add(words)
        return jnp.linalg.eigvalsh(x), lax.lgamma(4 * x), lax.digamma(4 * x), *scattered

    check("tflite", tmp_path, fn, 3, 3)


@pytest.mark.parametrize("length", [5, slow(None)])
def test_tensorflows_own_converter_takes_a_scan_with_a_variable_batch(length):
    step = lambda state, x: (jnp.tanh(state @ normal(3, 3) + x),) * 2
    fn = lambda x: lax.scan(step, jnp.zeros((x.shape[0], 3)), x.swapaxes(0, 1))[1]
    converted = jax2tf.convert(fn, polymorphic_shapes=[f"b, {length or 't'}, 3"], backend="tf")
    traced = tf.function(converted, autograph=False).get_concrete_function(
        tf.TensorSpec([None, length, 3], name="x")
    )
    content = tf.lite.TFLiteConverter.from_concrete_functions([traced], tf.Module()).convert()
    run, x = Interpreter(model_content=content).get_signature_runner(), normal(4, 5, 3)
    np.testing.assert_allclose(run(x=x)["output_0"], jax.jit(fn)(x), 1e-5, 1e-6)


# `x` and `y` hold every pair of special values, and `rows` has each pair as a row.
REPAIRED = """
lax.rsqrt(x); y / jnp.sqrt(x); x**-0.5; jnp.log(x); ~(x < y); 1 / -x; rows.max(1); rows.min(1)
jnp.maximum(x, y); jnp.where(x > 0, x, y); nn.relu(rows @ normal(2, 3)); nn.relu6(x)
"""
OTHERS = """
x**0.5; jnp.log1p(x); jnp.expm1(x); jnp.arcsinh(x); jnp.arctanh(x); jnp.arctan2(x, y); lax.erfc(x)
x % y; x.astype(int); jnp.copysign(x, y); nn.softplus(x); nn.elu(x); nn.gelu(x); jnp.clip(x, -1, 2)
nn.softmax(rows); nn.logsumexp(rows, 1); nn.standardize(rows); rows.argmax(1); jnp.sort(rows)
nn.avg_pool(rows[..., None], (2,)); nn.max_pool(rows[..., None], (2,))
nn.avg_pool(jnp.stack([rows, rows], 1)[..., None], (2, 2))
lax.conv_transpose(rows[:, None, None], normal(2, 2, 2, 3), (2, 2), "SAME")
"""


@pytest.mark.parametrize("target", ["tflite", "onnx"])
@pytest.mark.parametrize("table", [REPAIRED, slow(OTHERS)], ids=["repaired", "others"])
def test_special_values(tmp_path, target, table):
    texts, names = expressions(table), {"jnp": jnp, "lax": lax, "nn": nn, "normal": normal}

    def fn(rows, x, y):
        return [eval(text, names | {"rows": rows, "x": x, "y": y}) for text in texts]

    def arguments(values):
        x, y = all_pairs(np.float32(values))
        return np.stack([x, y], 1), x, y

    inputs = [tf.TensorSpec([None, 2]), tf.TensorSpec([None]), tf.TensorSpec([None])]
    exported = Exported(target, tmp_path, fn, inputs, examples=[arguments([0.2, 0.7])])
    args = arguments([0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 0.5, -2.5, 30])
    for text, got, want in zip(texts, exported(*args), jax.jit(fn)(*args), strict=True):
        np.testing.assert_allclose(got, want, 1e-5, 1e-6, err_msg=text)
