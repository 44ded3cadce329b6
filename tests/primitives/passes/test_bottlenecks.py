"""Perceptrons and inverted bottlenecks, which run in two lanes as attention does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax import lax

import jax2tf
from tests.support.optimized import assert_close, check, needs_onednn, rand, run_optimized

NARROW, WIDE = 32, 192
X, IMAGES = rand(2, 200, NARROW), rand(2, 28, 28, NARROW)
PARAMS = {
    **{name: rand(NARROW, WIDE, seed=i) / 6 for i, name in enumerate(("up", "gate"))},
    "down": rand(WIDE, NARROW) / 14,
    "depthwise": rand(3, 3, 1, WIDE) / 3,
    "pairs": rand(3, 3, 2, WIDE) / 4,
    "wide": rand(WIDE),
    "scale": rand(WIDE, seed=1),
    "narrow": rand(NARROW),
}


def perceptron(hidden):
    return lambda p, x: x + (hidden(p, x, x @ p["up"] + p["wide"]) @ p["down"] + p["narrow"])


SEPARABLE = {
    "relu": lambda p, x, h: jax.nn.relu(h),
    "gelu": lambda p, x, h: jax.nn.gelu(h, approximate=False),
    "gated": lambda p, x, h: jax.nn.silu(x @ p["gate"]) * h,
    "scaled": lambda p, x, h: jnp.sin(h) * p["scale"] * x[..., :1],
}
ENTANGLED = {
    "normalized": lambda p, x, h: jax.nn.standardize(h),
    "softmax": lambda p, x, h: jax.nn.softmax(h),
    "shifted": lambda p, x, h: jnp.pad(h, ((0, 0), (0, 0), (1, 0)))[..., :-1],
    "accumulated": lambda p, x, h: jnp.cumsum(h, -1),
}


@pytest.mark.parametrize("name", SEPARABLE)
@pytest.mark.parametrize("batched", [True, False])
def test_a_perceptron_runs_in_two_lanes(name, batched):
    assert check(perceptron(SEPARABLE[name]), PARAMS, X, batched=batched)["AddN"] == 1


@pytest.mark.parametrize("name", ENTANGLED)
def test_features_that_depend_on_each_other_stay_together(name):
    assert check(perceptron(ENTANGLED[name]), PARAMS, X)["AddN"] == 0


def test_a_small_perceptron_has_one_lane():
    assert check(perceptron(SEPARABLE["relu"]), PARAMS, X[:, :8])["AddN"] == 0


def test_neither_lane_waits_for_the_other():
    fn = lambda p, x: jnp.tanh(x @ p["up"]) @ p["down"] + p["narrow"]
    assert not any(kernel.endswith("+Add") for kernel in check(fn, PARAMS, X))


def conv(x, kernel, stride=1, padding="SAME", **options):
    kernel = kernel[None, None] if kernel.ndim == 2 else kernel
    return lax.conv_general_dilated(
        x,
        kernel,
        (stride, stride),
        padding,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[-1] // kernel.shape[2],
        **options,
    )


def bottleneck(middle, **options):
    def fn(p, x):
        h = jax.nn.relu6(conv(x, p["up"], **options) * p["scale"] + 1)
        return conv(jax.nn.relu6(middle(p, h) + p["wide"]), p["down"]) + p["narrow"]

    return fn


MARGINS = ((0, 0), (0, 1), (0, 1), (0, 0))
DEPTHWISE = {
    "same": lambda p, h: conv(h, p["depthwise"]),
    "strided": lambda p, h: conv(h, p["depthwise"], 2, [(1, 1), (1, 1)]),
    "padded first": lambda p, h: conv(jnp.pad(h, MARGINS), p["depthwise"], 2, "VALID"),
    "dilated": lambda p, h: conv(h, p["depthwise"], rhs_dilation=(2, 2)),
}
MIXING = {
    "pairs of channels": lambda p, h: conv(h, p["pairs"]),
    "squeezed": lambda p, h: h * jax.nn.sigmoid(h.mean((1, 2))[:, None, None, ::-1]),
}


def depthwise_count(kernels):
    return sum(count for name, count in kernels.items() if name.startswith("Depthwise"))


@pytest.mark.parametrize("name", DEPTHWISE)
@pytest.mark.parametrize("batched", [True, False])
def test_an_inverted_bottleneck_runs_in_two_lanes(name, batched):
    kernels = check(bottleneck(DEPTHWISE[name]), PARAMS, IMAGES, batched=batched)
    assert depthwise_count(kernels) == 2
    assert not any(kernel.startswith(("Conv2D", "Transpose")) for kernel in kernels)


@pytest.mark.parametrize("name", MIXING)
def test_a_bottleneck_that_mixes_channels_keeps_its_convolutions(name):
    kernels = check(bottleneck(MIXING[name]), PARAMS, IMAGES)
    assert not any(kernel.startswith(("MatMul", "AddN")) for kernel in kernels)


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 2},
        {"padding": [(1, 0), (0, 0)]},
        {"padding": [(0, 0)] * 2, "lhs_dilation": (2, 1)},
    ],
)
def test_a_1x1_convolution_that_moves_pixels(options):
    check(bottleneck(DEPTHWISE["same"], **options), PARAMS, IMAGES)


def test_a_1x1_convolution_of_one_pixel_is_a_product():
    assert check(lambda w, x: conv(x, w), PARAMS["up"], IMAGES[:, :1, :1])["MatMul"] == 1


def test_special_values_an_empty_batch_and_bfloat16():
    fn, images = bottleneck(DEPTHWISE["strided"]), IMAGES.copy()
    images[0, 3, 5, 1], images[1, 9, 9, 0] = np.nan, np.inf
    check(fn, PARAMS, images)
    check(fn, PARAMS, IMAGES[:0])
    assert depthwise_count(check(fn, PARAMS, IMAGES, tolerance=0.03, precision="bfloat16")) == 2


def test_images_of_any_size(tmp_path):
    fn = bottleneck(DEPTHWISE["strided"])
    jax2tf.save(tmp_path, fn, [tf.TensorSpec([None, None, None, NARROW])], params=PARAMS)
    model = tf.saved_model.load(str(tmp_path))
    for x in (IMAGES, IMAGES[:1, :1, :1], IMAGES[:, :7, :4], IMAGES[:0]):
        assert_close([model(x).numpy()], jax.jit(fn)(PARAMS, x), 1e-5)


def test_halves_share_the_variable_of_their_weight(tmp_path):
    fn = perceptron(SEPARABLE["relu"])
    jax2tf.save(tmp_path, fn, [tf.TensorSpec([None, *X.shape[1:]])], params=PARAMS)
    weights = tf.saved_model.load(str(tmp_path)).weights
    assert sorted(weights) == ["down", "narrow", "up", "wide"]
    np.testing.assert_array_equal(weights["up"], np.split(PARAMS["up"], 2, axis=1))
    np.testing.assert_array_equal(weights["down"], np.split(PARAMS["down"], 2))


@pytest.mark.parametrize("options", [{"backend": "tf"}, {"trainable": True}])
def test_portable_and_trainable_models_keep_whole_weights(options, tmp_path):
    save = functools.partial(jax2tf.save, params=PARAMS, **options)
    save(tmp_path, perceptron(SEPARABLE["relu"]), [tf.TensorSpec([None, *X.shape[1:]])])
    np.testing.assert_array_equal(tf.saved_model.load(str(tmp_path)).weights["up"], PARAMS["up"])


@needs_onednn
def test_a_long_sum_is_a_bare_product_unless_a_residual_joins_it():
    params, x = (rand(400, 400) / 20, rand(400)), rand(2, 5, 400)
    assert check(lambda p, x: x @ p[0] + p[1], params, x)["MatMul"] == 1
    fused = run_optimized(lambda p, x: x @ p[0] + p[1] + x, params, x, batched=False)
    assert fused.kernels["MatMul+BiasAdd+Add"] == 1


def test_a_convolution_ignores_the_default_dot_algorithm():
    with jax.default_matmul_precision("BF16_BF16_F32"):
        check(bottleneck(DEPTHWISE["same"]), PARAMS, IMAGES)
        check(lambda w, x: lax.conv_general_dilated(x, w, (), []), PARAMS["down"], X[0])


def test_a_1x1_convolution_keeps_its_precision():
    fn = bottleneck(DEPTHWISE["same"], precision="highest")
    weights = run_optimized(fn, PARAMS, IMAGES, precision="bfloat16").program.weights
    assert sum(w.value.size for w in weights if w.value.ndim == 2 and w.value.itemsize == 4) == (
        NARROW * WIDE
    )


def test_a_shared_1x1_kernel_is_stored_once():
    fn = lambda w, x: conv(x, w) * conv(x.mean((1, 2), keepdims=True), w)
    run = run_optimized(fn, PARAMS["up"][None, None], IMAGES, precision="bfloat16")
    assert [weight.value.nbytes for weight in run.program.weights] == [PARAMS["up"].nbytes // 2]


def test_halves_of_a_type_that_cannot_be_unstacked(tmp_path):
    def fn(w, x):
        return (x @ w[:, :64].astype(np.float32)) * (x @ w[:, 64:].astype(np.float32))

    weights, x = rand(64, 128).astype(jnp.int4), rand(2, 64)
    jax2tf.save(tmp_path, fn, [tf.TensorSpec([None, 64])], params=weights)
    assert_close([tf.saved_model.load(str(tmp_path))(x).numpy()], jax.jit(fn)(weights, x), 1e-5)


def test_a_long_and_a_short_signature_share_their_halves(tmp_path):
    fn = lambda p, x: jnp.tanh(x @ p["up"]) @ p["down"]
    params = {"up": rand(128, 512) / 11, "down": rand(512, 128) / 22}
    lengths = {"long": 64, "short": 1}
    signatures = {
        name: jax2tf.Signature(fn, [tf.TensorSpec([None, length, 128])])
        for name, length in lengths.items()
    }
    jax2tf.save(tmp_path, signatures, params=params)
    weights = tf.saved_model.load(str(tmp_path)).weights
    assert {k: v.shape for k, v in weights.items()} == {"up": (2, 128, 256), "down": (2, 256, 128)}
