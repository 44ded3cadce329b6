"""The XLA form of a program, and what the passes do for `convert`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax import lax

import jax2tf
from jax2tf.primitives.passes.xla import winograd
from jax2tf.primitives.xla_program import faster_on_cpu
from tests.primitives.passes import test_attention, test_bottlenecks
from tests.primitives.passes.test_bottlenecks import conv
from tests.primitives.passes.test_random_layouts import random_block
from tests.support.optimized import assert_close, check_xla, rand

CONV = "conv_general_dilated"
IMAGES = rand(2, 9, 8, 8)
WIDE_IMAGES, WIDE_KERNEL = rand(2, 9, 10, 64), rand(3, 3, 64, 64) / 24


@pytest.fixture(autouse=True)
def winograd_for_small_images(monkeypatch):
    monkeypatch.setattr(winograd, "fewest_tiles", lambda kernel: 32)


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ((3, 3, 1, 8), {}),
        ((5, 2, 1, 16), {"stride": 2}),
        ((3, 3, 1, 8), {"rhs_dilation": (2, 1), "padding": [(3, -1), (0, 2)]}),
        ((3, 3, 1, 8), {"lhs_dilation": (2, 2), "padding": [(1, 1), (2, 0)]}),
    ],
)
def test_a_depthwise_convolution_is_shifted_sums(kernel, options):
    x = IMAGES.copy()
    x[0, 4, 4, 1], x[1, 0, 0, 2] = np.nan, np.inf
    assert not check_xla(lambda w, x: conv(x, w, **options), rand(*kernel), x)[CONV]


def test_groups_of_several_channels_stay_a_convolution():
    assert check_xla(lambda w, x: conv(x, w), rand(3, 3, 2, 8), IMAGES)[CONV] == 1


@pytest.mark.parametrize(("combine", "neutral"), [(lax.max, -np.inf), (lax.add, 0.0)])
def test_a_pool_is_shifted_slices(combine, neutral):
    x = IMAGES.copy()
    x[0, 4, 4, 1], x[1, 0, 0, 2] = np.nan, -np.inf
    pool = lambda _, x: lax.reduce_window(x, neutral, combine, (1, 3, 2, 1), (1, 2, 1, 1), "SAME")
    assert not any(name.startswith("reduce_window") for name in check_xla(pool, (), x))


@pytest.mark.parametrize("padding", ["SAME", "VALID", [(2, 0), (-1, 3)]])
def test_winograd(padding):
    fn = lambda w, x: conv(x, w, padding=padding)
    assert check_xla(fn, WIDE_KERNEL, WIDE_IMAGES)["dot_general"]


@pytest.mark.parametrize("special", [np.nan, np.inf, 3e38])
def test_winograd_leaves_extreme_values_to_the_convolution(special):
    x = WIDE_IMAGES.copy()
    x[0, 4, 4:6, 0] = special
    check_xla(lambda w, x: conv(x, w), WIDE_KERNEL, x)


def test_winograd_keeps_an_outlier_to_its_own_window():
    x = WIDE_IMAGES.copy()
    x[:, 3, 3] = 1e9
    outside = np.ones((1, 9, 10, 1), np.float32)
    outside[:, 2:5, 2:5] = 0
    check_xla(lambda w, x: conv(x, w) * outside, WIDE_KERNEL, x)


@pytest.mark.parametrize(
    ("size", "stride", "padding"),
    [(2, 2, "VALID"), (3, 2, "SAME"), (4, 2, "SAME"), (2, 3, "VALID"), (5, 3, [(7, 0), (-1, 6)])],
)
def test_a_transposed_convolution(size, stride, padding):
    fn = lambda w, x: lax.conv_transpose(x, w, (stride, stride), padding)
    check_xla(fn, rand(size, size, 8, 4), IMAGES)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_tied_matrix_is_not_transposed_for_one_row(rows):
    fn = lambda w, x: jnp.tanh(x @ w) @ w.T
    assert check_xla(fn, rand(128, 160) / 11, rand(rows, 128))["optimization_barrier"]


@pytest.mark.parametrize("name", ["masked", "rotary", "normalized"])
def test_an_attention_layer(name):
    fn = test_attention.layer(test_attention.USUAL[name])
    check_xla(fn, test_attention.PARAMS, test_attention.X)


@pytest.mark.parametrize(
    "activation", [jax.nn.gelu, jax.nn.hard_swish, jax.nn.leaky_relu, jax.nn.relu6]
)
def test_activations(activation):
    fn = test_bottlenecks.perceptron(lambda p, x, h: activation(h))
    check_xla(fn, test_bottlenecks.PARAMS, test_bottlenecks.X)


def test_loops_branches_and_random_numbers():
    def fn(w, x):
        shrink = lambda row: lax.while_loop(lambda v: abs(v).sum() > 1, lambda v: v / 2, row)
        step = lambda h, row: (jnp.tanh(h + row @ w), h)
        last, steps = lax.scan(step, x[:, 0], x.swapaxes(0, 1), reverse=True)
        noise = jax.random.uniform(key, last.shape, minval=0.3, maxval=2)
        return jax.vmap(shrink)(x), lax.cond(x.sum() > 0, jnp.sin, jnp.cos, steps), last + noise

    key = jax.random.key(7)
    check_xla(fn, rand(4, 4), rand(3, 5, 4))


@pytest.mark.parametrize("seed", range(8))
def test_random_blocks(seed):
    check_xla(random_block(seed), (), rand(2, 7, seed=seed), tolerance=5e-5, batched=seed % 2 == 0)


def depthwise(kernel, x):
    return jax.nn.relu(conv(x, kernel)).mean((1, 2))


@pytest.mark.parametrize("platforms", [["cpu"], ["cuda", "cpu"]])
def test_convert_gains_from_the_passes_and_keeps_its_gradient(platforms):
    kernel, x = rand(3, 3, 1, 32), rand(2, 20, 20, 32)
    shapes = [None, "b, ..."]
    converted = jax2tf.convert(
        depthwise, polymorphic_shapes=shapes, native_serialization_platforms=platforms
    )
    variable = tf.Variable(kernel)
    with tf.GradientTape() as tape:
        y = tf.function(converted, autograph=False)(variable, x)
    expected = depthwise(kernel, x), jax.grad(lambda k: depthwise(k, x).sum())(kernel)
    assert_close([y.numpy(), tape.gradient(y, variable).numpy()], expected, 1e-5)


@pytest.mark.parametrize(("platform", "convolutions"), [("cpu", 0), ("cuda", 1), ("tpu", 1)])
def test_accelerators_keep_the_program_of_jax(platform, convolutions):
    args = rand(3, 3, 1, 32), rand(2, 20, 20, 32)
    faster = jax.extend.core.jaxpr_as_fun(faster_on_cpu(jax.make_jaxpr(depthwise)(*args)))
    text = jax.export.export(jax.jit(faster), platforms=[platform])(*args).mlir_module()
    assert text.count("stablehlo.convolution") == convolutions


def test_a_program_that_gains_nothing_is_left_alone():
    mlp = functools.partial(lambda w, x: jnp.tanh(x @ w), rand(64, 64))
    assert faster_on_cpu(jax.make_jaxpr(mlp)(rand(8, 64))) is None


def test_convert_takes_a_scan_of_any_length():
    def fn(w, x):
        return lax.scan(lambda h, row: (jnp.tanh(h + row @ w.T), h), x[0], x)[1]

    w, x = rand(128, 128) / 11, rand(5, 1, 128)
    specs = jax.export.symbolic_args_specs((w, x), (None, "t, ..."))
    assert faster_on_cpu(jax.make_jaxpr(fn)(*specs))
    converted = jax2tf.convert(fn, polymorphic_shapes=[None, "t, ..."])
    assert_close([tf.function(converted, autograph=False)(w, x).numpy()], fn(w, x), 1e-5)
