"""A request that is refused changes no state, and holds up no other request."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from flax import linen as nn

import jax2tf
from jax2tf.saved_models.verify.replay import loaded
from tests.support.saving import assert_same, floats, reloaded

SPECS = [tf.TensorSpec([None], tf.int64), tf.TensorSpec([None])]
GOOD = {"n": np.int64([1]), "x": np.float32([0])}
REFUSED = [
    GOOD | {"n": np.int64([1, 1])},  # by the check of shapes
    GOOD | {"n": np.int64([2**40])},  # by narrowing
    GOOD | {"n": np.int64([-101])},  # by preprocess
    GOOD | {"n": np.int64([-102])},  # by the program
    GOOD | {"n": np.int64([-103])},  # by an assertion in postprocess
    GOOD | {"x": np.float32([np.nan])},  # by an op of postprocess
]


def refuse(n, value):
    tf.debugging.assert_none_equal(n, tf.cast(value, n.dtype))


@pytest.mark.parametrize("in_stages", [False, True])
def test_a_refused_request_leaves_the_state_alone(tmp_path, in_stages):
    calls = jax.new_ref(jnp.zeros(()))
    before, within, after = (tf.Variable(0.0) for _ in range(3))

    def preprocess(n, x):
        if in_stages:
            x += 10 * before.assign_add(1)
        refuse(n, -101)
        return n, x

    def count(n):
        refuse(n, -102)
        return within.assign_add(1) + 0

    def fn(n, x):
        calls[...] += 1
        return n, x + calls[...] + 100 * jax2tf.call_tf(count)(n)

    def postprocess(result):
        n, y = result
        if in_stages:
            y += 1000 * after.assign_add(1) + 10000 * within
        refuse(n, -103)
        return {"y": tf.debugging.check_numerics(y, "no NaN")}

    model = reloaded(tmp_path, fn, SPECS, preprocess=preprocess, postprocess=postprocess)
    step = 11111 if in_stages else 101
    signature, count_so_far = model.signatures["serving_default"], 0
    for call in model, signature:
        for request in REFUSED:
            with pytest.raises(tf.errors.InvalidArgumentError):
                call(**jax.tree.map(tf.constant, request))
            count_so_far += 1
            assert call(**jax.tree.map(tf.constant, GOOD))["y"] == step * count_so_far
    with loaded(tmp_path) as predict:
        for number, request in enumerate(REFUSED, 1):
            with pytest.raises(jax2tf.VerificationError):
                predict("serving_default", request)
            assert predict("serving_default", GOOD)["y"] == step * number


def test_a_model_whose_preprocess_counts_loads_into_jax(tmp_path):
    calls = tf.Variable(0.0)
    jax2tf.save(tmp_path, jnp.sin, SPECS[1:], preprocess=lambda x: x + calls.assign_add(1))
    model, x = jax2tf.load(tmp_path), np.float32([1, 2])
    y, state = jax.jit(model.apply)(model.params, model.state, x)
    assert_same([y, state], [np.sin(x + 1), np.float32(1)])


def with_reversed_slope(kind, body):
    if kind == "jvp":
        fn = jax.custom_jvp(body)
        fn.defjvp(lambda primals, tangents: (body(*primals), -tangents[0]))
    else:
        fn = jax.custom_vjp(body)
        fn.defvjp(lambda x: (body(x), None), lambda _, slope: (-slope,))
    return fn


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_a_custom_derivative_that_reads_state_answers_and_refuses_its_gradient(tmp_path, kind):
    ref, variable, x = jax.new_ref(jnp.float32(3)), tf.Variable(3.0), tf.constant([1.0, 2.0])
    with_ref = lambda x: with_reversed_slope(kind, lambda x: jnp.round(x) * ref[...])(x)
    with_variable = with_reversed_slope(kind, jax2tf.call_tf(lambda x: x * variable))
    refusal = r"test_state.py:\d+ uses a jax.Ref or a TensorFlow variable itself"
    for run, error in [
        (reloaded(tmp_path, with_ref, SPECS[1:]), tf.errors.InvalidArgumentError),
        (jax2tf.convert(lambda x: with_variable(x)), jax2tf.ConversionError),
    ]:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = run(x)
        assert_same(y, np.float32([3, 6]))
        with pytest.raises(error, match=refusal):
            tape.gradient(y, x)


def test_a_variable_within_a_solver_saves_and_does_not_convert(tmp_path):
    variable = tf.Variable(3.0)
    solve = lambda residual, guess: jax2tf.call_tf(lambda x: x * variable)(guess)
    fn = lambda x: jax.lax.custom_root(lambda y: y - 3 * x, x, solve, lambda _, y: y)
    x = np.float32([1, 2])
    assert_same(reloaded(tmp_path, fn, [tf.TensorSpec([2])])(x), jax.jit(fn)(x))
    with pytest.raises(jax2tf.ConversionError, match="where convert cannot follow"):
        jax2tf.convert(fn)(x)


def test_convert_refuses_a_ref_that_its_function_closes_over():
    ref = jax.new_ref(jnp.float32(3))
    with pytest.raises(jax2tf.ConversionError, match=r"closes over a jax\.Ref"):
        jax2tf.convert(lambda x: x * ref[...])(1.0)


def test_a_gradient_sees_the_state_of_its_own_call(tmp_path):
    calls = jax.new_ref(jnp.zeros(()))

    def fn(x):
        calls[...] += 1
        return jnp.abs(x) * calls[...]

    model, x = reloaded(tmp_path, fn, SPECS[1:]), tf.constant([0.0, -2.0])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = model(x)
    model(x)
    assert_same(tape.gradient(y, x), jax.grad(lambda x: jnp.abs(x).sum())(x.numpy()))


def edits(params, x):
    params["w"] = params["w"] / 2
    params["a"] = params["w"].T
    return x @ params["a"] + params.pop("b")


def test_editing_the_dict_of_params_is_not_state(tmp_path):
    params, x = {"b": floats(2, 2, seed=1), "w": floats(2, 2)}, floats(2, 2, seed=2)
    model = reloaded(tmp_path, edits, [x], params)
    assert_same([model(x), model(x)], [jax.jit(edits)(params, x)] * 2)


def test_a_linen_collection_is_mutable_only_if_the_call_needs_that(tmp_path):
    class Centre(nn.Module):
        @nn.compact
        def __call__(self, x):
            mean = self.variable("stats", "mean", jnp.zeros, (2,))
            calls = self.variable("counters", "calls", jnp.zeros, ())
            calls.value += 1
            if self.is_mutable_collection("stats"):
                mean.value = mean.value + x.mean(0)
            return x - mean.value + calls.value

    x = floats(3, 2)
    variables = Centre().init(jax.random.key(0), x)
    model = reloaded(tmp_path, Centre().apply, [x], variables)
    for _ in range(2):
        want, state = Centre().apply(variables, x, mutable="counters")
        variables |= state
        assert_same(model(x), want)
