"""The TFLite form gives JAX's answer, or says that it has none."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax import lax

import jax2tf
from jax2tf.saved_models.capture.traced_signature import TracedSignature
from jax2tf.saved_models.formats.lite_form import LiteForm
from jax2tf.saved_models.runtime.lite_pool import load_pools
from jax2tf.saved_models.store.engines import Choice
from tests.support.arrays import normal

TABLE = normal(5, 4)
relu = jax.nn.relu


def index(x):
    return x.astype(jnp.int32)


def in_a_loop(x):
    return lax.scan(lambda total, row: (total + relu(jnp.log(row)), total), 0.0, x[0])[0]


def unstable(x):
    """Too long to unroll."""
    last = lax.scan(lambda y, _: (y * (1 + x / 1000), None), x, length=4000)[0]
    return relu(last - 2 * last)


def backwards(x):
    def step(state, row):
        low, high = jnp.split(state * row, [1])
        return jnp.concatenate([high, jnp.tanh(low)]), state.sum()

    last, sums = lax.scan(step, x[0], TABLE, reverse=True)
    return lax.cond(x[0, 0] > 0, lambda: sums + last[0], lambda: -sums)


def masked(x):
    return relu(jax.nn.softmax(jnp.where(x > 1.5, x, -jnp.inf)) - 0.1)


# Most end in an op whose LiteRT kernel drops a NaN.
PROGRAMS = {
    "relu": relu,
    "dense": lambda x: relu(relu(x @ TABLE.T) @ TABLE),
    "pool": lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 2), (1, 2), "VALID"),
    "log": lambda x: relu(jnp.log(x)),
    "log1p": lambda x: relu(jnp.log1p(x)),
    "log of log": lambda x: jnp.log(jnp.log(x)),
    "sqrt": lambda x: relu(jnp.sqrt(x)),
    "rsqrt": lambda x: jnp.minimum(lax.rsqrt(x), 9),
    "exp": lambda x: relu(jnp.exp(x) - 2 * jnp.exp(x)),
    "exp2": lambda x: relu(jnp.exp2(x) - 2 * jnp.exp2(x)),
    "expm1": lambda x: relu(jnp.expm1(x) - 2 * jnp.expm1(x)),
    "pow": lambda x: relu(x ** (x / 2)),
    "integer_pow": lambda x: relu(x**-2 - x**-1) + relu(x**6 - x**5),
    "div": lambda x: relu(x / jnp.abs(x)),
    "sin": jnp.sin,
    "argmax": lambda x: jnp.argmax(jnp.log(x), -1),
    "comparison": lambda x: jnp.log(jnp.sqrt(x)) > 0.1,
    "take": lambda x: relu(jnp.take(TABLE, index(x), axis=0)),
    "clamped index": lambda x: jnp.asarray(TABLE)[index(x)],
    "dynamic_slice": lambda x: lax.dynamic_slice(TABLE, index(x[0, :2]), (2, 2)),
    "scatter": lambda x: jnp.zeros(5).at[index(x[0])].add(1.0),
    "integer division": lambda x: 7 // index(x),
    "unit vector": lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True),
    "mask": masked,
    "loop": in_a_loop,
    "reversed loop": backwards,
    "unstable loop": unstable,
    "branch": lambda x: lax.cond(x[0, 1] > 0, lambda: relu(jnp.log(x)), lambda: x),
}
USUAL = np.float32([[1.25, 1.125, 1.375, 1.5625]])
ODD = [np.nan, np.inf, -np.inf, 3e38, -3e38, 1e20, 1e9, 200, 7, 1e-7, 0, -0.5, -1, -3, -9]


def traced(fn, name="main"):
    function = TracedSignature(name, jax2tf.Signature(lambda x: fn(x), [tf.TensorSpec([None, 4])]))
    return function, Choice(name, {"x": [1, 4]}, "LiteRT on one thread", {})


@pytest.fixture(scope="module")
def run():
    form, choices, outputs = LiteForm(), {}, {}
    for name, fn in PROGRAMS.items():
        function, choices[name] = traced(fn, name)
        form.add(function, [choices[name]])
        outputs[name] = function.outputs
    listed = list(choices.values())
    pool = load_pools(form.convert(listed), listed, outputs)[0]
    return lambda name, x: pool.run(choices[name].key, {"x": x}, None)


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_answer_is_jaxs_whatever_the_input(run, name):
    assert run(name, USUAL) is not None
    requests = [USUAL]
    for value in ODD:
        requests += [np.full_like(USUAL, value), np.where([[1, 0, 0, 0]], np.float32(value), USUAL)]
    expected = jax.jit(PROGRAMS[name])
    for x in requests:
        if (outputs := run(name, x)) is not None:
            (got,) = outputs.values()
            np.testing.assert_allclose(got, expected(x), 1e-4, 1e-5, err_msg=f"at {x}")


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: lax.while_loop(lambda y: y.sum() < 9, lambda y: y * 2, x), "while loop"),
        (lambda x: relu(jnp.arctanh(x)), "atanh may hide a NaN"),
        (lambda x: (x.astype(jnp.float16) * 3).astype(jnp.float32), "float16"),
    ],
)
def test_a_program_that_cannot_be_checked_is_refused(fn, cause):
    function, choice = traced(fn)
    with pytest.raises(jax2tf.ConversionError, match=cause):
        LiteForm().add(function, [choice])


def test_shapes_share_the_weights():
    weights = normal(4, 20_000)
    function, one = traced(lambda x: x @ weights)
    choices = [one, Choice("main", {"x": [3, 4]}, "LiteRT", {})]
    form = LiteForm()
    form.add(function, choices)
    assert weights.nbytes < len(form.convert(choices)) < 1.5 * weights.nbytes
