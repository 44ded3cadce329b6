"""Variables, tables, random numbers and other effects inside `call_tf`."""

import gc
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax import lax

import jax2tf
from jax2tf._call_tf.state import tickets
from tests.call_tf.functions import assert_close, rand, runs_on_host

X = rand(3)


def effects_of(fn, **options):
    return jax.make_jaxpr(jax2tf.call_tf(fn, **options))(X).effects


def logger(log):
    return lambda x: tf.numpy_function(lambda v: log.append(v.tolist()), [x], [])


def test_effects_are_inferred():
    variable = tf.Variable(1.0)
    nested = tf.function(lambda x: tf.cond(x[0] > 0, lambda: tf.print(x), tf.no_op))
    assert not effects_of(tf.sin)
    assert not effects_of(lambda x: tf.map_fn(tf.sin, x))
    for fn in (nested, lambda x: x * variable, lambda x: tf.random.shuffle(x)):
        assert effects_of(fn)


def test_declared_effects_are_honoured():
    assert effects_of(tf.sin, has_side_effects=True)
    assert effects_of(tf.sin, ordered=True)
    assert not effects_of(tf.print, has_side_effects=False)


@pytest.mark.parametrize(("declared", "calls"), [(None, 1), (True, 1), (False, 0)])
def test_unused_calls(declared, calls):
    log = []
    note = jax2tf.call_tf(lambda x: [logger(log)(x), x][1], has_side_effects=declared)
    jax.jit(lambda x: [note(x), x][1])(X)
    jax.effects_barrier()
    assert len(log) == calls


def test_ordered_calls_keep_their_order():
    log = []
    note = jax2tf.call_tf(logger(log), ordered=True)
    sine = jax2tf.call_tf(tf.sin, ordered=True)

    @jax.jit
    def program(x):
        note(sine(x).astype(int))
        lax.fori_loop(1, 4, lambda i, _: [note(i), None][1], None)
        jax.vmap(note)(jnp.arange(4, 6))
        note(6)

    program(0.0)
    jax.effects_barrier()
    assert log == list(range(7))


def test_later_assignments_are_seen(staging):
    weight = tf.Variable(2.0)
    fn = jax2tf.call_tf(lambda x: tf.reduce_sum(x * weight))
    both = staging(jax.value_and_grad(fn))
    for value in (2.0, 5.0):
        weight.assign(value)
        assert_close(both(X), (X.sum() * value, np.full(3, value)))


def test_assignments_happen_once_and_in_order(staging):
    total = tf.Variable(1.0)
    double = jax2tf.call_tf(lambda: total.assign(total * 2))
    add = jax2tf.call_tf(total.assign_add)
    read = jax2tf.call_tf(total.read_value)

    def program():
        before = read()
        add(1.0), double()
        lax.scan(lambda _, x: (None, add(x)), None, jnp.ones(3))
        jax.vmap(add)(jnp.ones(2))
        return before, read()

    assert_close(staging(program)(), (1.0, 9.0))


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.checkpoint], ids=["plain", "remat"])
def test_the_backward_pass_sees_the_forward_state_and_has_no_effects(staging, wrap):
    scale, log = tf.Variable(3.0), []

    def fn(x):
        y = tf.reduce_sum(x * x * scale)
        logger(log)(y)
        scale.assign_add(1.0)
        return y

    assert_close(staging(jax.grad(wrap(jax2tf.call_tf(fn))))(X), 6 * X)
    jax.effects_barrier()
    assert (scale.numpy(), len(log)) == (4, 1)


def test_an_assignment_between_the_passes_does_not_reach_the_gradient():
    weight = tf.Variable(X)
    _, pull = jax.vjp(jax2tf.call_tf(lambda x: x * weight), X)
    weight.assign(tf.zeros(3))
    assert_close(pull(jnp.ones(3)), X)


def test_variables_in_control_flow_and_scatters(staging):
    rows, count = tf.Variable(tf.ones([3, 2])), tf.Variable(0.0)

    def fn(x):
        rows.scatter_add(tf.IndexedSlices(tf.ones([1, 2]), [1]))
        tf.cond(x[0] > 0, lambda: count.assign_add(10.0), lambda: count.assign_sub(10.0))
        step = lambda i, y: (i + 1, y * count.assign_add(1.0))
        y = tf.while_loop(lambda i, _: i < 2, step, (0, x))[1]
        return tf.reduce_sum(y) * tf.reduce_sum(tf.gather(rows, [1]))

    assert_close(staging(jax.grad(jax2tf.call_tf(fn)))(jnp.ones(2)), np.full(2, 11 * 12 * 4))
    jax.effects_barrier()
    assert_close((rows, count), (np.float32([[1, 1], [2, 2], [1, 1]]), 12))


def test_variables_of_text_and_of_open_shape(staging):
    text, weights = tf.Variable("ab"), tf.Variable(X, shape=[None])
    fn = lambda x: tf.reduce_sum(x * weights) * tf.cast(tf.strings.length(text), tf.float32)
    slope = staging(jax.grad(jax2tf.call_tf(fn)))
    assert_close(slope(X), 2 * X)
    text.assign("abc")
    assert_close(slope(X), 3 * X)


def test_a_derivative_sees_64_bit_variables_in_full(staging):
    clock = tf.Variable(np.float64(2**40 + 3))
    fn = jax2tf.call_tf(lambda x: x * tf.cast(clock - 2**40, tf.float32))
    assert_close(staging(jax.value_and_grad(fn))(2.0), (6, 3))


def test_a_layer_that_builds_itself_on_its_first_call(staging):
    layer = tf.keras.layers.Dense(2)
    got = staging(jax2tf.call_tf(layer))(X[None])
    assert_close(got, layer(X[None]))


def test_a_mutable_table(staging):
    table = tf.lookup.experimental.MutableHashTable(tf.int32, tf.float32, 1.0)

    def fn(x):
        scale = table.lookup(0)
        table.insert(0, scale + 1)
        return x * scale

    slope = staging(jax.grad(jax2tf.call_tf(fn)))
    assert [slope(1.0), slope(1.0)] == [1, 2]


def test_an_iterator_advances_once_for_each_call(staging):
    numbers = iter(tf.data.Dataset.range(1, 100, output_type=tf.float32))
    both = staging(jax.value_and_grad(jax2tf.call_tf(lambda x: x * numbers.get_next())))
    assert_close([both(2.0), both(2.0)], [(2, 1), (4, 2)])


def test_python_code_runs_once_for_a_gradient(staging):
    calls = []

    def square(x):
        calls.append(1)
        return x * x * len(calls)

    fn = jax2tf.call_tf(lambda x: tf.py_function(square, [x], tf.float32), output_shape_dtype=X[0])
    assert_close(staging(jax.value_and_grad(fn))(3.0), (9, 6))
    assert len(calls) == 1


def random_python(calls):
    rng = np.random.default_rng(0)

    def drop(x):
        calls.append(1)
        return x * (rng.random(x.shape) < 0.8).astype(np.float32)

    return jax2tf.call_tf(lambda x: tf.ensure_shape(tf.py_function(drop, [x], x.dtype), x.shape))


def by_shard(fn):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ["x"])
    return jax.shard_map(fn, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))


FORWARD_PASSES = {
    "eager": lambda fn, x: jax.vjp(fn, x),
    "of jit": lambda fn, x: jax.vjp(jax.jit(fn), x),
    "in jit": lambda fn, x: jax.jit(lambda v: jax.vjp(fn, v))(x),
    "of vmap": lambda fn, x: jax.vjp(jax.vmap(fn), x),
    "of remat": lambda fn, x: jax.vjp(jax.checkpoint(fn), x),
    "of shard_map": lambda fn, x: jax.vjp(by_shard(fn), x),
    "copied": lambda fn, x: jax.tree.map(jnp.copy, jax.vjp(fn, x)),
}


@pytest.mark.parametrize("name", FORWARD_PASSES)
def test_a_gradient_never_reruns_random_python(name, monkeypatch):
    monkeypatch.setattr(tickets, "_MAX_UNOWNED_BYTES", 0)
    calls, ones, before = [], jnp.ones((2, 32)), set(tickets._lockers)
    layer = random_python(calls)
    fn = lambda x: layer(layer(x))
    passes = [FORWARD_PASSES[name](fn, ones) for _ in range(2)]
    count = len(calls)
    for y, pull in passes * 2:
        assert_close(pull(y)[0], y)
    assert len(calls) == count
    del passes, y, pull
    gc.collect()
    assert set(tickets._lockers) <= before


def test_a_jitted_gradient_keeps_nothing_afterwards():
    layer, before = random_python([]), set(tickets._lockers)
    both = jax.jit(jax.value_and_grad(lambda x: layer(x).sum()))
    for _ in range(3):
        total, slopes = both(jnp.ones(64))
        assert total == slopes.sum() and set(tickets._lockers) <= before


def test_higher_derivatives_do_not_rerun_python(staging):
    factors = iter([2.0, 5.0])
    fn = lambda x: tf.py_function(lambda v: v**4 * next(factors), [x], tf.float32)
    fn = jax2tf.call_tf(fn, output_shape_dtype=X[0])
    assert_close(staging(jax.grad(jax.hessian(fn)))(3.0), 24 * 3 * 2)


def test_a_converted_gradient_is_right_or_an_error(monkeypatch):
    layer = random_python([])
    both = lambda: jax2tf.convert(jax.value_and_grad(lambda x: layer(layer(x)).sum()))(tf.ones(64))
    total, slopes = both()
    assert total == np.sum(slopes)
    monkeypatch.setattr(tickets, "_MAX_UNOWNED_BYTES", 0)
    with pytest.raises(tf.errors.OpError, match="no longer held"):
        both()


def test_a_gradient_through_a_check(staging):
    fn = jax2tf.call_tf(lambda x: tf.debugging.check_numerics(x * x, "not finite") * x)
    assert staging(jax.grad(fn))(2.0) == 12


_GENERATOR = tf.random.Generator.from_seed(0)
NOISE = {
    "dropout": lambda x: tf.nn.dropout(x, 0.5),
    "normal": lambda x: x * tf.random.normal([64]),
    "half": lambda x: x * tf.cast(tf.random.uniform([64], dtype=tf.half), tf.float32),
    "integers": lambda x: x * tf.cast(tf.random.uniform([64], 0, 9, tf.int32), tf.float32),
    "truncated": lambda x: x * tf.random.truncated_normal([64]),
    "gamma": lambda x: x * tf.random.gamma([64], 2.0) * tf.random.poisson([64], 9.0),
    "categorical": lambda x: x * tf.cast(tf.random.categorical([[0.0] * 9], 64)[0], tf.float32),
    "shuffle": lambda x: x * tf.random.shuffle(tf.range(64.0)),
    "loop": lambda x: tf.map_fn(lambda v: v * tf.random.uniform([]), x),
    "generator": lambda x: x * _GENERATOR.normal([64]),
}


@pytest.mark.parametrize("name", NOISE)
def test_draws_are_fresh_and_the_gradient_uses_them(name):
    @jax.jit
    def value_and_slope(x):
        y, pull = jax.vjp(jax2tf.call_tf(NOISE[name]), x)
        return y, pull(x)[0]

    (first, slope), (second, _) = value_and_slope(jnp.ones(64)), value_and_slope(jnp.ones(64))
    assert_close(slope, first)  # each function is linear, so at 1 its slope is its value
    assert len(np.unique(first)) > 1 and not np.array_equal(first, second)


def test_each_call_and_each_row_has_its_own_draw(staging):
    tf.random.set_seed(0)
    noise = jax2tf.call_tf(lambda x: x * tf.random.uniform([]))
    pair = lambda x: noise(x) + 0 * noise(x)
    draws = staging(lambda xs: [jax.vmap(noise)(xs), jax.vmap(jax.grad(pair))(xs)])(jnp.ones(4))
    tf.random.set_seed(None)
    assert len(np.unique(draws)) == 8


def test_remat_and_forward_mode_use_the_same_draw(staging):
    drop = jax2tf.call_tf(NOISE["dropout"])
    assert_close(*staging(lambda x: jax.jvp(drop, [x], [x]))(jnp.ones(64)))
    y, pull = jax.vjp(staging(jax.checkpoint(drop)), jnp.ones(64))
    assert_close(pull(jnp.ones(64)), y)


@pytest.mark.parametrize(
    ("draw", "on_host"),
    [
        (lambda seed: tf.random.stateless_uniform([3, 5], seed), False),
        (lambda seed: tf.random.stateless_normal([3, 5], seed), False),
        (lambda seed: tf.random.split(seed, 3), False),
        (lambda seed: tf.random.stateless_uniform([9], seed, 0, 99, tf.int32), True),
        (lambda seed: tf.random.stateless_uniform([9], seed, dtype=tf.float64), True),
        (lambda seed: tf.random.stateless_truncated_normal([9], seed), True),
    ],
)
def test_seeded_draws_are_tensorflows_own(draw, on_host):
    seed = np.int32([5, -7])
    assert_close(jax.jit(jax2tf.call_tf(draw))(seed), draw(seed), 1e-5)
    assert runs_on_host(draw, seed) == on_host


def test_live_weights_are_not_copied():
    weights = tf.Variable(tf.ones([25_000, 1000]))  # 100 MB
    fn = jax2tf.call_tf(lambda x: tf.reduce_sum(x @ weights, 1))
    x = jnp.ones((1, 25_000))
    compiled = jax.jit(fn).lower(x).compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes + memory.argument_size_in_bytes < 1e6
    assert len(compiled.as_text()) < 1e5
    tracemalloc.start()
    result = compiled(x).block_until_ready()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6
    assert_close(result, np.float32([25e6]))
