"""Perceptrons and inverted bottlenecks."""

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
    "wide": rand(WIDE),
    "scale": rand(WIDE, seed=1),
    "narrow": rand(NARROW),
}


def perceptron(hidden):
    return lambda p, x: x + (hidden(p, x, x @ p["up"] + p["wide"]) @ p["down"] + p["narrow"])


HIDDEN = {
    "relu": lambda p, x, h: jax.nn.relu(h),
    "gelu": lambda p, x, h: jax.nn.gelu(h, approximate=False),
    "gated": lambda p, x, h: jax.nn.silu(x @ p["gate"]) * h,
    "scaled": lambda p, x, h: jnp.sin(h) * p["scale"] * x[..., :1],
    "normalized": lambda p, x, h: jax.nn.standardize(h),
    "softmax": lambda p, x, h: jax.nn.softmax(h),
    "shifted": lambda p, x, h: jnp.pad(h, ((0, 0), (0, 0), (1, 0)))[..., :-1],
    "accumulated": lambda p, x, h: jnp.cumsum(h, -1),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_perceptron(name):
    check(perceptron(HIDDEN[name]), PARAMS, X)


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


def depthwise_count(kernels):
    return sum(count for name, count in kernels.items() if name.startswith("Depthwise"))


@pytest.mark.parametrize("name", DEPTHWISE)
def test_an_inverted_bottleneck(name):
    kernels = check(bottleneck(DEPTHWISE[name]), PARAMS, IMAGES)
    assert depthwise_count(kernels) == 1
    assert "Transpose" not in kernels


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


def test_special_values_an_empty_batch_and_bfloat16():
    fn, images = bottleneck(DEPTHWISE["strided"]), IMAGES.copy()
    images[0, 3, 5, 1], images[1, 9, 9, 0] = np.nan, np.inf
    check(fn, PARAMS, images)
    check(fn, PARAMS, IMAGES[:0])
    assert depthwise_count(check(fn, PARAMS, IMAGES, tolerance=0.03, precision="bfloat16")) == 1


def test_images_of_any_size(tmp_path):
    fn = bottleneck(DEPTHWISE["strided"])
    jax2tf.save(tmp_path, fn, [tf.TensorSpec([None, None, None, NARROW])], params=PARAMS)
    model = tf.saved_model.load(str(tmp_path))
    for x in (IMAGES, IMAGES[:1, :1, :1], IMAGES[:, :7, :4], IMAGES[:0]):
        assert_close([model(x).numpy()], jax.jit(fn)(PARAMS, x), 1e-5)


@pytest.mark.parametrize("options", [{"backend": "tf"}, {"trainable": True}])
def test_portable_and_trainable_models_keep_whole_weights(options, tmp_path):
    save = functools.partial(jax2tf.save, params=PARAMS, **options)
    save(tmp_path, perceptron(HIDDEN["relu"]), [tf.TensorSpec([None, *X.shape[1:]])])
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
    assert sum(w.value.size for w in weights if w.value.ndim > 1 and w.value.itemsize == 4) == (
        NARROW * WIDE
    )


def test_a_shared_1x1_kernel_is_stored_once():
    fn = lambda w, x: conv(x, w) * conv(x.mean((1, 2), keepdims=True), w)
    run = run_optimized(fn, PARAMS["up"][None, None], IMAGES, precision="bfloat16")
    assert [weight.value.nbytes for weight in run.program.weights] == [PARAMS["up"].nbytes // 2]
