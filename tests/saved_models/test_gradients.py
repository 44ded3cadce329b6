"""A gradient through a saved model is JAX's, or an error."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax import lax

import jax2tf
from tests.support.saving import ROWS, assert_same, floats, op_types, reloaded

VECTOR = tf.TensorSpec([None])
KINKS = np.float32([0, -1.5, 1, 6, 0.3])


def taped(fn, x):
    x = tf.convert_to_tensor(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = fn(x)
        loss = tf.reduce_sum(tf.sin(y))
    return tf.convert_to_tensor(tape.gradient(loss, x))


def compiled(fn, x):
    return tf.function(lambda x: taped(fn, x), jit_compile=True, autograph=False)(x)


def slope(fn, x):
    return jax.jit(jax.grad(lambda x: jnp.sin(fn(x)).sum()))(x)


def size(variables):
    return sum(np.size(variable) for variable in variables)


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


rounded.defjvp(lambda primals, tangents: (rounded(*primals), 3 * tangents[0]))

NOT_SMOOTH = {
    "stop_gradient": lambda x: x * lax.stop_gradient(x),
    "straight_through": lambda x: x + lax.stop_gradient(jnp.round(x) - x),
    "custom_vjp": reversed_gradient,
    "custom_jvp": rounded,
    "softplus": jax.nn.softplus,
    "relu": jax.nn.relu,
    "abs": jnp.abs,
    "maximum": lambda x: jnp.maximum(x, 0),
    "leaky": lambda x: jnp.where(x > 0, x, 0.1 * x),
}


@pytest.mark.parametrize("name", NOT_SMOOTH)
def test_an_input_gradient_follows_the_rules_of_jax(tmp_path, name):
    fn = NOT_SMOOTH[name]
    assert_same(taped(reloaded(tmp_path, fn, [VECTOR]), KINKS), slope(fn, KINKS))


@pytest.mark.parametrize("backend", ["auto", "tf", "xla"])
def test_every_way_to_call_the_model(tmp_path, backend):
    fn = lambda w, x: jax.nn.relu(x @ w.T) * lax.stop_gradient(x[:, :1] + 1)
    w, x = floats(3, 4), np.concatenate([floats(2, 4), np.zeros((1, 4), np.float32)])
    model = reloaded(tmp_path, fn, [ROWS], w, backend=backend)
    want = slope(lambda x: fn(w, x), x)
    assert_same(taped(model, x), want)
    assert_same(taped(lambda x: model.signatures["serving_default"](x=x)["output_0"], x), want)
    assert_same(compiled(model, x), want)
    assert_same(slope(jax2tf.load(tmp_path), x), want)
    assert size(model.variables) == w.size


class Convolutions(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(use_running_average=True)(nn.Conv(96, (3, 3))(x)))
        return nn.Dense(64)(x.mean((1, 2)))


def test_folded_weights_are_stored_once(tmp_path):
    x, net = floats(2, 4, 4, 8), Convolutions()
    shapes = jax.eval_shape(net.init, jax.random.key(0), x)
    params = jax.tree.map(lambda s: 0.1 * floats(*s.shape), shapes)
    params["batch_stats"]["BatchNorm_0"]["var"] **= 2
    params["params"]["BatchNorm_0"]["scale"][:5] = 0
    model = reloaded(tmp_path, net.apply, [tf.TensorSpec([None, 4, 4, 8])], params)
    assert_same(taped(model, x), slope(lambda x: net.apply(params, x), x), 1e-4)
    assert size(model.variables) <= size(jax.tree.leaves(params))


def test_transposed_weights_are_stored_once(tmp_path):
    fn = lambda p, x: jax.nn.relu(x @ p[0].T) @ p[1].T
    params, x = [floats(1024, 256) / 16, floats(256, 1024) / 32], floats(1, 64, 256)
    model = reloaded(tmp_path, fn, [tf.TensorSpec([None, 64, 256])], params)
    assert_same(taped(model, x), slope(lambda x: fn(params, x), x), 1e-4)
    assert size(model.variables) == size(params)


def test_weights_that_only_the_gradient_has_a_use_for(tmp_path):
    @jax.custom_vjp
    def layer(x, w, feedback):
        return x @ jnp.sign(w)

    layer.defvjp(lambda *a: (layer(*a), a[1:]), lambda p, g: (g @ (p[0] + p[1]).T, None, None))
    params = [floats(4, 1100, seed=seed) / 30 for seed in range(3)]
    fn, x = lambda p, x: layer(x, p[0], p[1]), floats(2, 4)
    model = reloaded(tmp_path, fn, [ROWS], params)
    assert_same(taped(model, x), slope(lambda x: fn(params, x), x), 1e-4)
    assert size(model.variables) == 3 * params[0].size  # the signs, `w` and `feedback`


def test_a_rule_around_closed_over_weights(tmp_path):
    w = jnp.asarray(floats(4, 6))

    @jax.custom_vjp
    def layer(x):
        return jax.jit(lambda x: x @ w)(x)

    layer.defvjp(lambda x: (layer(x), None), lambda _, g: (-g @ w.T,))
    x = floats(2, 4)
    assert_same(taped(reloaded(tmp_path, layer, [ROWS]), x), slope(layer, x))


def test_a_smooth_model_stores_no_gradient(tmp_path):
    fn = lambda w, x: jax.nn.gelu(x @ jnp.abs(w))
    w, x = floats(4, 3), floats(2, 4)
    model = reloaded(tmp_path, fn, [ROWS], w)
    assert "IdentityN" not in op_types(tmp_path)
    assert_same(taped(model, x), slope(lambda x: fn(w, x), x))


def test_a_transformer_block_under_jit_compile(tmp_path):
    def fn(w, x):
        x = nn.LayerNorm(use_scale=False, use_bias=False).apply({}, x)
        return jax.nn.softmax(x @ w) @ w

    w, x = floats(256, 256) / 16, floats(2, 32, 256)
    model = reloaded(tmp_path, fn, [tf.TensorSpec([None, 32, 256])], w)
    assert_same(compiled(model, x), slope(lambda x: fn(w, x), x))


@pytest.mark.parametrize(
    "options", [{"precision": "bfloat16"}, {"backend": "xla", "batch_buckets": [4]}], ids=str
)
def test_options_that_change_the_graph(tmp_path, options):
    fn = lambda w, x: jax.nn.relu(x @ w)
    # These products are exact in bfloat16.
    w, x = np.sign(floats(4, 1100)) / 64, np.sign(floats(3, 4))
    model = reloaded(tmp_path, fn, [ROWS], w, **options)
    assert_same(taped(model, x), slope(lambda x: fn(w, x), x))
    assert size(model.variables) == w.size


def test_stages_unused_outputs_and_an_empty_batch(tmp_path):
    fn = lambda w, x: (jax.nn.relu(x @ w), x.argmax(1), x + 1)
    w = floats(4, 3)
    model = reloaded(tmp_path, fn, [ROWS], w, preprocess=lambda x: 2 * x)
    for x in floats(2, 4), floats(0, 4):
        assert_same(taped(lambda x: model(x)[0], x), slope(lambda x: fn(w, 2 * x)[0], x))


def test_a_scan_has_a_gradient_that_compiles(tmp_path):
    fn = lambda x: lax.scan(lambda h, _: (jnp.tanh(h) * x, None), x, length=3)[0]
    assert_same(compiled(reloaded(tmp_path, fn, [VECTOR]), KINKS), slope(fn, KINKS))


def curvature(fn, x):
    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        first = taped(fn, x)
    return tape.gradient(first, x)


def test_second_derivatives(tmp_path):
    fn = lambda w, x: jax.nn.softplus(x * w) * lax.stop_gradient(x)
    w = floats(1)
    model = reloaded(tmp_path, fn, [VECTOR], w)
    twice = lambda fn: jax.jacrev(jax.jacrev(lambda x: jnp.sin(fn(x)).sum()))(KINKS)
    want = twice(lambda x: fn(w, x))
    assert_same(curvature(model, KINKS), want.sum(0))
    assert_same(twice(jax2tf.load(tmp_path)), want)


@pytest.mark.slow
def test_a_second_derivative_that_was_not_saved_raises(tmp_path):
    def fn(x):
        for _ in range(60):
            x = jnp.sin(x)
        return jnp.abs(x)

    model = reloaded(tmp_path, fn, [VECTOR])
    assert_same(taped(model, KINKS), slope(fn, KINKS))
    with pytest.raises(LookupError, match="derivative of this order"):
        curvature(model, KINKS)


def halving(w, x):
    return lax.while_loop(lambda x: jnp.sum(x**2) > 1, lambda x: x / 2, x * w)


def test_a_function_without_a_gradient_saves_and_raises_when_asked(tmp_path):
    model = reloaded(tmp_path, halving, [VECTOR], floats(1))
    assert_same(model(KINKS), halving(floats(1), KINKS))
    for ask in taped, compiled:
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"no.gradient"):
            ask(model, KINKS)


def test_trainable_is_refused_without_a_gradient(tmp_path):
    with pytest.raises(
        jax2tf.ConversionError, match=r"trainable=True needs a gradient.*while_loop"
    ):
        jax2tf.save(tmp_path, halving, [VECTOR], floats(1), trainable=True)


def test_a_strided_convolution_over_unknown_sizes(tmp_path):
    def fn(w, x):
        y = lax.conv_general_dilated(x, w, (2, 3), [(1, 0), (2, 2)], (1, 2), (2, 1))
        return jax.nn.relu(lax.conv(y, w.swapaxes(0, 1), (2, 2), "SAME"))

    w, spec = floats(2, 1, 3, 2), tf.TensorSpec([None, 1, None, None])
    shapes = {"polymorphic_shapes": "b, 1, h, w", "polymorphic_constraints": ["h >= 8", "w >= 8"]}
    model = reloaded(tmp_path, fn, [spec], w, **shapes)
    for x in floats(2, 1, 8, 9), floats(1, 1, 11, 10):
        assert_same(taped(model, x), slope(lambda x: fn(w, x), x), 1e-4)


def test_trainable_means_that_a_gradient_exists(tmp_path):
    fn, w, x = lambda w, x: lax.conv(x, w, (2,), "SAME").sum(2), floats(2, 1, 3), floats(2, 1, 7)
    model = reloaded(tmp_path, fn, [tf.TensorSpec([None, 1, None])], w, trainable=True)
    assert_same(taped(model, x), slope(lambda x: fn(w, x), x))


@pytest.mark.slow
def test_a_long_gradient_leaves_the_model_free_of_xla(tmp_path):
    def fn(w, x):
        for _ in range(70):
            x = abs(x * w) - 0.1
        return x

    w, x = 1 + floats(4) / 50, floats(2, 4)
    report = jax2tf.save(tmp_path, fn, [ROWS], w)
    assert not report.serving_flags
    assert_same(taped(tf.saved_model.load(str(tmp_path)), x), slope(lambda x: fn(w, x), x), 1e-4)
    model = jax2tf.load(tmp_path)
    assert_same(slope(model, x), slope(lambda x: fn(w, x), x), 1e-4)
