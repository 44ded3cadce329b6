import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax import lax

from tests.support.arrays import whole
from tests.support.plain import assert_like_jax, op_types, plain_function, run_lite, run_plain
from tests.support.sampling import slow

check = functools.partial(assert_like_jax, signed_zeros=False)


def conv(x, kernel, stride=1, padding="SAME", **options):
    space = "DHW"[5 - x.ndim :]
    numbers = (f"N{space}C", f"{space}IO", f"N{space}C")
    groups = x.shape[-1] // kernel.shape[-2]
    options |= {"dimension_numbers": numbers, "feature_group_count": groups}
    return lax.conv_general_dilated(x, kernel, [stride] * len(space), padding, **options)


def transposed(x, kernel, stride=2, padding="SAME"):
    return lax.conv_transpose(x, kernel, [stride] * (x.ndim - 2), padding)


FORMS = {
    "same": (functools.partial(conv, stride=2), (3, 3, 4, 2)),
    "explicit": (functools.partial(conv, stride=2, padding=[(1, 2), (0, 1)]), (3, 2, 4, 2)),
    "cropped": (functools.partial(conv, padding=[(-1, 2), (0, -1)]), (1, 1, 4, 2)),
    "dilated": (functools.partial(conv, stride=2, rhs_dilation=(2, 3)), (3, 2, 4, 2)),
    "grouped": (conv, (3, 3, 2, 6)),
    "depthwise": (functools.partial(conv, stride=2, padding=[(1, 1)] * 2), (3, 3, 1, 8)),
    "dilated depthwise": (functools.partial(conv, rhs_dilation=(2, 2)), (3, 3, 1, 4)),
    "strided dilated depthwise": (
        functools.partial(conv, stride=2, rhs_dilation=(2, 2)),
        (3, 3, 1, 4),
    ),
    "transposed": (transposed, (3, 3, 4, 2)),
    "transposed valid": (functools.partial(transposed, stride=3, padding="VALID"), (2, 4, 4, 2)),
    "transposed cropped": (functools.partial(transposed, padding=[(1, 2), (0, 4)]), (3, 3, 4, 2)),
}


def layers(x):
    """Every form, each followed by a bias for Grappler to fuse."""
    return {
        name: form(x, whole(*shape)) + whole(shape[-1], seed=1)
        for name, (form, shape) in FORMS.items()
    }


@pytest.mark.parametrize("shapes", [None, ["b, h + 5, w + 5, 4"]])
def test_every_form(shapes):
    check(layers, whole(2, 7, 6, 4), shapes=shapes)


@pytest.mark.parametrize("total", [False, True])
def test_an_empty_batch(total):
    def fn(x):
        results = layers(x) | {"3-D": conv(x[:, None], whole(1, 3, 3, 4, 2), 2)}
        return jax.tree.map(lambda y: y.sum(0), results) if total else results

    check(fn, whole(0, 7, 6, 4), shapes=["b, 7, 6, 4"])


def test_an_image_without_pixels_is_refused_if_the_result_is_not_empty():
    fn = lambda x: conv(x, whole(3, 3, 4, 2)).sum((1, 2))
    with pytest.raises(tf.errors.InvalidArgumentError, match="no pixels"):
        run_plain(fn, whole(2, 0, 6, 4), shapes=["b, h, w, 4"])


def test_every_form_in_tflite_with_a_variable_batch():
    check(layers, whole(2, 7, 6, 4), shapes=["b, 7, 6, 4"], run=run_lite)


@pytest.mark.slow
def test_every_form_without_onednn():
    test = f"{__file__}::test_every_form"
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "0"}
    subprocess.run([sys.executable, "-m", "pytest", "-q", test], env=environment, check=True)


@pytest.mark.parametrize("shapes", [slow(None), ["b, 7, 6, 4", None]])
def test_gradients(shapes):
    def gradients(x, kernels):
        def loss(x, kernel, form):
            return jnp.square(form(x, kernel)).sum()

        return [
            jax.grad(loss, (0, 1))(x, kernels[: np.prod(shape)].reshape(shape), form)
            for form, shape in FORMS.values()
        ]

    check(gradients, whole(2, 7, 6, 4), whole(200), shapes=shapes)


@pytest.mark.parametrize(
    ("form", "shape", "ops"),
    [
        (conv, (3, 3, 4, 2), ["Conv2D"]),
        (FORMS["explicit"][0], (3, 3, 4, 2), ["Conv2D"]),
        (conv, (3, 3, 1, 4), ["Reshape", "DepthwiseConv2dNative"]),
        (transposed, (3, 3, 4, 2), ["ReverseV2", "Transpose", "Conv2DBackpropInput"]),
    ],
)
def test_only_the_kernel_is_rearranged(form, shape, ops):
    assert op_types(form, whole(2, 7, 6, 4), whole(*shape)) == ops


@pytest.mark.parametrize("seed", range(16))
def test_random_convolutions(seed):
    rng = np.random.default_rng(seed)
    rank = seed % 4 + (seed > 7)
    dtype = rng.choice([np.float32] * 4 + [np.int32, np.complex64])
    features, batches = [(1, 1), (1, 1), (2, 1), (1, 2)][rng.integers(4)]

    def draw(low, high):
        return rng.integers(low, high + 1, rank).tolist()

    x = whole(4, 2, *draw(3, 5), dtype=dtype)
    kernel = whole(4, 2 // features, *draw(1, 3), dtype=dtype)
    options = {
        "window_strides": draw(1, rng.integers(1, 3)),
        "padding": list(zip(draw(-1, 2), draw(0, 2))),
        "lhs_dilation": draw(1, rng.integers(1, 3)),
        "rhs_dilation": draw(1, rng.integers(1, 3)),
        "feature_group_count": features,
        "batch_group_count": batches,
    }
    shapes = [f"{batches} * b, ...", None]
    check(functools.partial(lax.conv_general_dilated, **options), x, kernel, shapes=shapes)


@pytest.mark.parametrize("space", [(5,), (3, 4, 3)])
def test_one_and_three_dimensions(space):
    def both(x, kernel):
        return conv(x, kernel), conv(x, kernel[..., :1, :], 2), transposed(x, kernel)

    check(both, whole(2, *space, 2), whole(*[3] * len(space), 2, 4), shapes=["b, n, ...", None])


def test_the_depthwise_kernel_gradient_of_an_empty_batch_is_zero():
    """TensorFlow's op returns whatever its memory held, which here is the previous gradient."""

    def gradient(x):
        numbers = ("NHWC", "HWIO", "NHWC")
        convolve = lambda kernel: lax.conv_general_dilated(
            x, kernel, (1, 1), "SAME", dimension_numbers=numbers, feature_group_count=8
        ).sum()
        return jax.grad(convolve)(np.ones((3, 3, 1, 8), np.float32))

    x = np.ones((2, 5, 5, 8), np.float32)
    graph = plain_function(gradient, x, shapes=["b, ..."])
    for images in [x, x[:0]] * 10:
        np.testing.assert_array_equal(graph(tf.constant(images))[0], jax.jit(gradient)(images))
