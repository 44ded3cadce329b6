"""Long sums are as accurate as JAX's. Equal terms are the worst case, since all round one way."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax import lax

from tests.support.agreement import assert_same
from tests.support.arrays import whole
from tests.support.plain import (
    assert_like_jax,
    op_types,
    plain_function,
    run_compiled,
    run_lite,
    run_native,
    run_plain,
)
from tests.support.sampling import slow
from tests.support.saving import reloaded

LONG = 100_003  # a prime, so that no pieces fit exactly


def tenths(*shape, dtype=np.float32):
    return np.full(shape, 0.1, dtype)


def assert_accurate(fn, *args, run=run_native, shapes=None):
    """Compares with JAX in double precision."""
    with jax.enable_x64():
        wanted = jax.jit(fn)(*(x.astype(np.result_type(x, float)) for x in args))
    for got, want in zip(run(fn, *args, shapes=shapes), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(got, want, rtol=2e-5)


def convolve(x, kernel, strides=(1, 1), padding="VALID", **options):
    numbers, groups = ("NHWC", "HWIO", "NHWC"), x.shape[-1] // kernel.shape[-2]
    return lax.conv_general_dilated(
        x,
        kernel,
        strides,
        padding,
        dimension_numbers=numbers,
        feature_group_count=groups,
        **options,
    )


def test_the_mean_of_a_large_image(tmp_path):
    model = reloaded(tmp_path, lambda x: x.mean((1, 2)), [tf.TensorSpec([None, None, None, 3])])
    assert_same(model(np.full((1, 2160, 3840, 3), 200, "f")), np.full((1, 3), 200, "f"))


@pytest.mark.parametrize(
    ("run", "shapes"),
    [
        (run_native, None),
        (run_native, ["a, n, c"]),
        (run_plain, ["a, n, c"]),
        (run_lite, ["a, n, c"]),
        slow(run_lite, None),
        slow(run_compiled, ["a, n, c"]),
    ],
)
def test_reductions_over_any_axes(run, shapes):
    def fn(x):
        rows = x.swapaxes(1, 2)
        spread = x + (jnp.arange(x.shape[1]) % 2)[:, None]
        broadcast = jax.grad(lambda bias: ((x + bias) * x).sum())(x[0, 0])
        sums = x.sum(1), x.mean((0, 1)), rows.sum((0, 2)), x.sum(), x.cumsum(1)
        return sums, spread.var(1), jax.nn.logsumexp(spread, 1), broadcast

    assert_accurate(fn, tenths(2, LONG, 2), run=run, shapes=shapes)


def test_an_input_gradient_through_a_long_broadcast(tmp_path):
    fn = lambda x, gain: (x * gain[:, None]).sum(1)
    model = reloaded(tmp_path, fn, [tf.TensorSpec([None, None, 3]), tf.TensorSpec([None, 3])])
    gain = tf.ones([1, 3])
    with tf.GradientTape() as tape:
        tape.watch(gain)
        y = model(tenths(1, LONG, 3), gain)
    np.testing.assert_allclose(tape.gradient(y, gain), 0.1 * LONG, rtol=2e-5)


@pytest.mark.parametrize(("run", "shapes"), [(run_native, ["n, 2"]), slow(run_lite, ["n, 2"])])
def test_products(run, shapes):
    x = np.full((1_000_000, 2), 1 + 2e-7, "f")
    want = x.astype(float).prod(0)
    for got in run(lambda x: (x.prod(0), x.cumprod(0)[-1]), x, shapes=shapes):
        np.testing.assert_allclose(got, want, rtol=1e-3)


@pytest.mark.parametrize("shapes", [None, ["n, 3"]])
@pytest.mark.parametrize("dtype", [np.complex64, np.float16, jnp.bfloat16])
def test_other_types(dtype, shapes):
    assert_like_jax(lambda x: x.mean(0), tenths(LONG, 3, dtype=dtype), shapes=shapes)


@pytest.mark.parametrize("portable", [True, False])
@pytest.mark.parametrize("width", [2, 4097])
def test_every_term_counts_once_at_any_length(portable, width):
    fn = lambda x: x.sum(0)
    graph = plain_function(fn, whole(1, width), shapes=["n, _"], portable=portable)
    for length in (0, 1, 255, 256, 257, 513, 65_537 if width == 2 else 771):
        x = whole(length, width)
        x[-1:, 0] = np.nan
        assert_same(graph(tf.constant(x))[0], x.sum(0), exact=True, signed_zeros=False)


@pytest.mark.parametrize("length", [257, 784, 1031])
def test_every_term_counts_once_at_a_known_length(length):
    fn = lambda x: (x.sum(1), x.sum((0, 1, 3)), x[:0].sum(1))
    assert_like_jax(fn, whole(2, length, 3, 2), exact=True, signed_zeros=False)


def test_short_sums_and_sums_of_rows_are_one_op():
    assert op_types(lambda x: x.sum((1, 2)), whole(2, 16, 16, 3)) == ["Sum"]
    assert op_types(lambda x: x.sum(1), whole(2, LONG)) == ["Sum"]


@pytest.mark.parametrize("run", [run_native, run_lite])
def test_softmax_and_layer_norm_of_long_rows(run):
    def fn(x):
        centred = x - x.mean(-1, keepdims=True)
        norm = centred * lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)
        return norm, jax.nn.log_softmax(x), jax.nn.softmax(x + 1) @ x.T

    x = tenths(2, 4 * LONG)
    x[:, ::3] += 1
    assert_accurate(fn, x, run=run)


@pytest.mark.parametrize("run", [run_native, run_lite])
def test_long_products(run):
    def fn(x):
        return x[0, 0] @ x[1, 1], x[0] @ x[1, 0], x[:, :1] @ x.mT, x[0] @ x[1].T

    assert_accurate(fn, tenths(2, 3, LONG), run=run)
    assert_accurate(jnp.dot, tenths(LONG), tenths(LONG), run=run, shapes=["n", "n"])


def test_pieces_of_a_product_line_up():
    fn = lambda a, b: (a[:, :1] @ b, b.mT @ a[:, :1].mT, a[0] @ b[0, :, 0], a[0, 0] @ b[0])
    assert_like_jax(fn, whole(2, 3, 2**15 + 5), whole(2, 2**15 + 5, 2), normwise=True)


@pytest.mark.parametrize("run", [run_native, slow(run_lite)])
def test_large_windows(run):
    def fn(x, kernel):
        pools = [
            lax.reduce_window(x, 0.0, lax.add, (1, size, size, 1), (1, step, step, 1), "VALID")
            for size, step in [(128, 128), (100, 30), (64, 11)]
        ]
        return pools, convolve(x, kernel, (40, 40))

    assert_accurate(fn, tenths(1, 130, 130, 2), tenths(90, 90, 1, 2), run=run)


@pytest.mark.parametrize("padding", ["VALID", "SAME"])
def test_parts_of_a_large_kernel_line_up(padding):
    kernel = whole(45, 47, 1, 4)
    fn = lambda x: convolve(x, kernel, (1, 1), padding, rhs_dilation=(2, 1))
    graph = plain_function(fn, whole(1, 1, 1, 2), shapes=["b, h, w, 2"])
    for x in (whole(2, 91, 50, 2), whole(1, 88, 47, 2), whole(1, 5, 3, 2)):
        assert_same(graph(tf.constant(x))[0], jax.jit(fn)(x), normwise=True)


@pytest.mark.parametrize("shapes", [None, ["b, h, w, 2", "..."]])
def test_the_gradient_of_a_depthwise_kernel(shapes):
    fn = lambda x, kernel: jax.grad(lambda k: (convolve(x, k, padding="SAME") * x).sum())(kernel)
    assert_accurate(fn, tenths(2, 200, 200, 2), tenths(3, 3, 1, 2), shapes=shapes)
