"""Every function of the table under every transformation, against eager TensorFlow."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax import lax

import jax2tf
from tests.call_tf.functions import FUNCTIONS, SHAPE, assert_close, rand

X, OTHER, DIRECTION = (rand(*SHAPE, seed=seed) for seed in (3, 4, 5))
BATCH = np.stack([X, OTHER])


class Case:
    """A function through `call_tf`, and what TensorFlow alone says about it."""

    def __init__(self, name):
        self.tf_fn = FUNCTIONS[name]
        self.fn = jax2tf.call_tf(self.tf_fn)
        self.value = self.tf_fn(tf.constant(X)).numpy()
        self.values = np.stack([self.value, self.tf_fn(tf.constant(OTHER))])
        self.weights = rand(*self.value.shape, seed=6)

    def loss(self, x):
        return jnp.sum(self.fn(x) * self.weights)

    def gradient(self, x, cotangent=None):
        x = tf.constant(x)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = self.tf_fn(x)
        cotangent = tf.constant(self.weights if cotangent is None else cotangent)
        return tf.convert_to_tensor(tape.gradient(y, x, cotangent)).numpy()

    @functools.cached_property
    def jacobian(self):
        basis = np.eye(self.value.size, dtype=np.float32).reshape(-1, *self.value.shape)
        return np.reshape([self.gradient(X, row) for row in basis], (*self.value.shape, *SHAPE))


case_of = functools.cache(Case)


def eager(case):
    assert_close(case.fn(X), case.value)


def jit(case):
    assert_close(jax.jit(case.fn)(X), case.value)


def grad(case):
    assert_close(jax.grad(case.loss)(X), case.gradient(X))


def jit_of_grad(case):
    assert_close(jax.jit(jax.grad(case.loss))(X), case.gradient(X))


def jvp(case):
    expected = (case.value, np.tensordot(case.jacobian, DIRECTION, 2))
    assert_close(jax.jvp(case.fn, [X], [DIRECTION]), expected)


def vmap(case):
    assert_close(jax.vmap(case.fn, in_axes=1)(BATCH.swapaxes(0, 1)), case.values)


def vmap_of_grad(case):
    expected = np.stack([case.gradient(x) for x in BATCH])
    assert_close(jax.jit(jax.vmap(jax.grad(case.loss)))(BATCH), expected)


def jacfwd(case):
    assert_close(jax.jacfwd(case.fn)(X), case.jacobian)


def jacrev(case):
    assert_close(jax.jacrev(case.fn)(X), case.jacobian)


def hessian(case):
    # Eager TensorFlow gives some second derivatives as None, so differences are the reference.
    step = 1e-3
    expected = (
        (case.gradient(X + step * DIRECTION) - case.gradient(X - step * DIRECTION)) / 2 / step
    )
    assert_close(np.tensordot(jax.hessian(case.loss)(X), DIRECTION, 2), expected, 5e-3)


def remat(case):
    assert_close(jax.jit(jax.grad(jax.checkpoint(case.loss)))(X), case.gradient(X))


def scan(case):
    total = lambda xs: lax.scan(lambda carry, x: (carry + case.loss(x), None), 0.0, xs)[0]
    expected = np.sum(case.values * case.weights), np.stack([case.gradient(x) for x in BATCH])
    assert_close(jax.value_and_grad(total)(BATCH), expected)


def cond(case):
    either = lambda x, flag: lax.cond(flag, case.loss, jnp.sum, x)
    assert_close(jax.grad(either)(X, True), case.gradient(X))


def while_loop(case):
    step = lambda carry: (carry[0] + 1, carry[1] + case.fn(jnp.asarray(BATCH)[carry[0]]))
    _, total = lax.while_loop(lambda carry: carry[0] < 2, step, (0, jnp.zeros_like(case.value)))
    assert_close(total, case.values.sum(0))


def shard_map(case):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ["rows"])
    by_shard = jax.shard_map(
        jax.vmap(case.fn), mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows")
    )
    assert_close(jax.jit(by_shard)(BATCH), case.values)


def export(case):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 4"), np.float32)
    exported = jax.export.export(jax.jit(jax.vmap(case.fn)))(spec)
    assert_close(jax.export.deserialize(exported.serialize()).call(BATCH), case.values)


def convert(case, backend="xla"):
    x = tf.Variable(X)
    with tf.GradientTape() as tape:
        y = jax2tf.convert(case.fn, backend=backend)(x)
    expected = (case.value, case.gradient(X))
    assert_close((y, tape.gradient(y, x, tf.constant(case.weights))), expected)


def convert_to_plain_ops(case):
    convert(case, "tf")


TRANSFORMATIONS = [
    *(eager, jit, grad, jit_of_grad, jvp, vmap, vmap_of_grad, jacfwd, jacrev, hessian, remat),
    *(scan, cond, while_loop, shard_map, export, convert, convert_to_plain_ops),
]


# These need TensorFlow's own kernels, which an exported JAX program cannot reach.
NOT_EXPORTABLE = ("image/png", "strings/", "tables/", "python/", "control/assert")


def cases():
    """By default each function meets two transformations, in turns; the slow run has the rest."""
    for row, name in enumerate(FUNCTIONS):
        for column, transformation in enumerate(TRANSFORMATIONS):
            marks = [pytest.mark.slow] if (row + column) % 9 else []
            yield pytest.param(name, transformation, marks=marks)


@pytest.mark.parametrize(("name", "transformation"), list(cases()))
def test_function(name, transformation):
    expectation = contextlib.nullcontext()
    if name == "image/resize" and transformation is hessian:
        expectation = pytest.raises(LookupError, match="no derivative for ResizeBilinearGrad")
    if name.startswith(NOT_EXPORTABLE) and transformation is export:
        expectation = pytest.raises(jax2tf.ConversionError, match="needs TensorFlow at run time")
    if name.startswith("python/") and transformation in (convert, convert_to_plain_ops):
        expectation = pytest.raises(jax2tf.ConversionError, match="would run the Python code")
    with expectation:
        transformation(case_of(name))


def test_empty_arrays_under_vmap_and_grad():
    product = jax2tf.call_tf(lambda x: tf.matmul(x, rand(128, 256)))
    assert jax.vmap(product)(np.zeros((2, 0, 128), np.float32)).shape == (2, 0, 256)
    convolve = jax2tf.call_tf(lambda x, kernel: tf.nn.conv2d(x, kernel, 1, "SAME"))
    loss = lambda kernel: convolve(np.zeros((0, 5, 5, 4), np.float32), kernel).sum()
    np.testing.assert_array_equal(jax.grad(loss)(rand(3, 3, 4, 4)), np.zeros((3, 3, 4, 4)))
