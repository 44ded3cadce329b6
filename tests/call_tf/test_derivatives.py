"""Derivatives through `call_tf`: right, or an error."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import jax2tf
from tests.call_tf.functions import assert_close, rand

X = rand(3)


@tf.custom_gradient
def tripled_gradient(x):
    return x * x, lambda dy: dy * 3 * x


@tf.custom_gradient
def clipped_gradient(x):
    return tf.identity(x), lambda dy: tf.clip_by_value(dy, -1, 1)


def test_pytrees_with_integers_and_unused_leaves(staging):
    def model(lib, inputs):
        y = lib.sin(inputs["x"]) * inputs["y"][0]
        return {"y": y, "count": inputs["n"] + 1, "flag": y > 0, "unused": inputs["x"] * 2}

    inputs = {"x": X, "y": (2.0, 3.0), "n": 4}
    slope = lambda fn: jax.grad(lambda v: fn(v)["y"].sum() * fn(v)["count"], allow_int=True)
    got = staging(slope(jax2tf.call_tf(lambda v: model(tf, v))))(inputs)
    want = slope(lambda v: model(jnp, v))(inputs)
    assert got.pop("n").dtype == want.pop("n").dtype == jax.dtypes.float0
    assert_close(got, want)


def test_one_value_as_two_arguments(staging):
    fn = jax2tf.call_tf(lambda a, b: a * tf.sin(b))
    assert_close(staging(jax.grad(lambda x: fn(x, x)))(2.0), np.sin(2) + 2 * np.cos(2))


def test_narrow_and_wide_floats(staging):
    widened = jax2tf.call_tf(lambda x: tf.cast(x, tf.float64) ** 2)
    for dtype in (jnp.bfloat16, jnp.float16, jnp.float32):
        slope = staging(jax.grad(widened))(jnp.asarray(1.5, dtype))
        assert (slope, slope.dtype) == (3, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_second_order(outer, inner):
    got = outer(inner(jax2tf.call_tf(lambda x: tf.sin(x) * tf.reduce_sum(x * x))))(X)
    assert_close(got, outer(inner(lambda x: jnp.sin(x) * jnp.sum(x * x)))(X))


def test_fourth_order(staging):
    fn = jax2tf.call_tf(lambda x: x**5)
    assert_close(staging(jax.grad(jax.grad(jax.grad(jax.grad(fn)))))(2.0), 240)


def test_complex_values(staging):
    z, c = np.complex64([1 + 2j, -0.5j]), np.complex64(2 - 1j)

    def derivatives(fn):
        return jax.vjp(fn, z)[1](c * z), jax.jvp(fn, [z], [c * z])

    got = staging(lambda: derivatives(jax2tf.call_tf(lambda v: c * v * tf.math.conj(v * v))))()
    assert_close(got, derivatives(lambda v: c * v * jnp.conj(v * v)))


def test_custom_gradients_hold(staging):
    inside = tf.function(lambda x: tf.cond(x > 0, lambda: tripled_gradient(x), lambda: x))
    for tf_fn in (tripled_gradient, inside):
        fn = jax2tf.call_tf(tf_fn)
        slopes = lambda x, fn=fn: (jax.grad(fn)(x), jax.vmap(jax.grad(fn))(x[None])[0])
        assert_close(staging(slopes)(jnp.float32(2)), (6, 6))
    assert jax.jvp(jax2tf.call_tf(tripled_gradient), [2.0], [1.0])[1] == 6


def test_a_nonlinear_custom_gradient_has_no_forward_mode():
    fn = jax2tf.call_tf(clipped_gradient)
    assert jax.grad(lambda x: 5 * fn(x))(2.0) == 1
    with pytest.raises(jax2tf.ConversionError, match="forward mode needs a linear gradient"):
        jax.jvp(fn, [2.0], [5.0])


def test_stateless_python_code_in_a_gradient_has_no_forward_mode():
    clip = lambda dy: tf.numpy_function(np.clip, [dy, -1.0, 1.0], tf.float32, stateful=False)
    fn = jax2tf.call_tf(tf.custom_gradient(lambda x: (tf.identity(x), clip)))
    assert jax.grad(lambda x: 5 * fn(x))(2.0) == 1
    with pytest.raises(jax2tf.ConversionError, match="forward mode needs a linear gradient"):
        jax.jvp(fn, [2.0], [5.0])


def test_tapes_inside_the_function(staging):
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.recompute_grad(lambda v: v**3)(x)
        return tape.gradient(y, x)

    assert_close(staging(jax2tf.call_tf(slope))(2.0), 12)
    cube = jax2tf.call_tf(tf.recompute_grad(lambda v: v**3))
    assert_close(staging(jax.grad(cube))(2.0), 12)


@pytest.mark.parametrize(
    ("fn", "missing"),
    [
        (lambda x: tf.math.nextafter(x, 9.0) + tf.unique(x[None]).y[0], "Unique"),
        (lambda x: tf.strings.to_number(tf.as_string(x)), "StringToNumber"),
        (lambda x: tf.math.betainc(x, 2.0, 0.5), "input 0 of Betainc"),
        (lambda x: tf.pad([1.0], [[1, 0]], constant_values=x)[0], "input 2 of PadV2"),
        (lambda x: tf.cond(x > 0, lambda: tf.one_hot(0, 1, x)[0], lambda: x), "OneHot"),
        (lambda x: tf.numpy_function(np.sin, [x], tf.float32), "PyFunc|py_function"),
        (lambda x: tf.py_function(lambda v: np.sin(v), [x], tf.float32), "py_function"),
        (lambda x: tf.constant(np.sin(x.numpy())), "leave TensorFlow's ops"),
    ],
)
def test_a_missing_derivative_is_an_error(fn, missing):
    with pytest.raises(Exception, match=f"no derivative for .*({missing})"):
        jax.grad(jax2tf.call_tf(fn, output_shape_dtype=X[0]))(0.5)


def test_true_zeros_are_not_errors(staging):
    def fn(x, unused):
        steps = tf.floor(x) + tf.cast(tf.cast(x, tf.int32), tf.float32) + tf.ones_like(x)
        return x * steps + tf.stop_gradient(tf.math.betainc(x, 2.0, 0.5))

    assert_close(staging(jax.grad(jax2tf.call_tf(fn), (0, 1)))(2.5, 1.0), (5, 0))


def test_eager_gradient_of_code_that_reads_values():
    fn = jax2tf.call_tf(lambda x, n: (x * x if x.numpy() > 0 else -x, n))
    slope = jax.grad(lambda x: fn(x, 1)[0])
    assert (slope(3.0), slope(-3.0)) == (6, -1)
    assert (jax.grad(slope)(3.0), jax.grad(slope)(-3.0)) == (2, 0)
    with pytest.raises(AttributeError, match="numpy"):
        jax.jit(slope)(3.0)


def test_code_that_reads_values_runs_once_for_any_order():
    factors = iter([2.0, 5.0])
    fn = jax2tf.call_tf(lambda x: x.numpy() * 0 + x**4 * next(factors))
    assert_close(jax.grad(jax.grad(jax.grad(fn)))(3.0), 24 * 3 * 2)
    with pytest.raises(jax2tf.ConversionError, match="no derivative under jit or vmap"):
        jax.jacrev(fn)(X)


def test_forward_mode_where_the_gradient_op_has_no_gradient(staging):
    fn = jax2tf.call_tf(lambda x, y: (tf.image.resize(x * y, (3, 1)), y * y))
    reference = lambda x, y: (jax.image.resize(x * y, (3, 1, 1), "linear"), y * y)
    x, y = rand(2, 1, 1), np.float32(2)
    both = lambda f: (jax.jvp(f, (x, y), (x, y)), jax.jacfwd(f, (0, 1))(x, y))
    assert_close(staging(lambda: both(fn))(), both(reference))


def test_python_code_in_a_custom_gradient(staging):
    seen = []

    def backward(x, dy):
        seen.append(dy.item())
        return dy * np.cos(x)

    @tf.custom_gradient
    def sine(x):
        gradient = lambda dy: tf.numpy_function(backward, [x, dy], tf.float32)
        return tf.numpy_function(np.sin, [x], tf.float32), gradient

    fn = jax2tf.call_tf(sine, output_shape_dtype=X[0])
    assert_close(staging(jax.grad(fn))(2.0), np.cos(2))
    with pytest.raises(jax2tf.ConversionError, match="forward mode needs a linear gradient"):
        jax.jvp(fn, [2.0], [1.0])
    assert seen == [1]


def test_eager_gradient_with_a_shape_that_depends_on_the_data():
    positives = jax2tf.call_tf(lambda x: tf.boolean_mask(x, x > 0))
    assert_close(jax.grad(lambda x: (positives(x) ** 2).sum())(X), 2 * X * (X > 0))


def test_gradients_under_shard_map():
    mesh = jax.sharding.Mesh(jax.devices()[:2], ["x"])

    def slopes(fn):
        sharded = jax.shard_map(fn, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"))
        return jax.jit(jax.grad(lambda *args: sharded(*args).sum(), (0, 1)))(rand(4, 3), X)

    scale = tf.Variable(1.0)
    want = slopes(lambda x, w: jnp.sin(x * w))
    assert_close(slopes(jax2tf.call_tf(lambda x, w: tf.sin(x * w))), want)
    assert_close(slopes(jax2tf.call_tf(lambda x, w: tf.sin(x * w * scale))), want)


def test_gradients_with_explicit_sharding():
    mesh = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        x = jax.device_put(rand(4, 3), jax.P("x"))
        slopes = jax.jit(jax.grad(lambda v: jax2tf.call_tf(tf.sin)(v).sum()))(x)
    assert_close(slopes, np.cos(rand(4, 3)))
