"""A function is traced when `jax.jit` would trace it, and what is kept for it is bounded."""

import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import jax2tf
from benchmarks.harness import in_fresh_process
from jax2tf._convert import plans
from tests.jax2tf.helpers import assert_close, gradient, staged
from tests.support.arrays import normal


def test_one_trace_for_each_kind_of_arguments():
    traced = []
    fn = lambda x, flag=False: traced.append(x.shape) or x * 2
    for _ in range(2):
        jax2tf.convert(fn)(normal(2))
        staged(jax2tf.convert(fn))(normal(2, seed=1))
        jax2tf.convert(fn)(normal(2), flag=True)
        for rows in 3, 4:
            jax2tf.convert(fn, polymorphic_shapes="n")(normal(rows))
    assert list(map(str, traced)) == ["(2,)", "(2,)", "(n,)"]


def test_a_changed_closure_follows_jit():
    factor = 2.0
    fn = lambda x: x * factor
    converted, jitted = jax2tf.convert(fn), jax.jit(fn)
    assert converted(1.0) == jitted(1.0) == 2
    factor = 3.0
    assert converted(1.0) == jitted(1.0) == 2
    assert converted(np.ones(1)) == jitted(np.ones(1)) == 3
    jax.clear_caches()
    assert converted(1.0) == jitted(1.0) == 3


def test_a_changed_configuration_is_seen():
    draw = lambda seed: jax.random.uniform(jax.random.key(seed), (3,))
    converted = jax2tf.convert(draw)
    assert_close(converted(1), draw(1))
    for changed in (
        jax.threefry_partitionable(False),
        jax.default_prng_impl("rbg"),
        jax.enable_x64(),
    ):
        with changed:
            assert_close(converted(1), draw(1))


def test_arguments_are_read_on_every_call():
    variable, array = tf.Variable(1.0), np.ones(64, np.float32)
    fn = jax2tf.convert(lambda v, a: (v, a))
    first = fn(variable, array)
    variable.assign(5)
    array[:] = 7
    assert_close(fn(variable, array), (np.float32(5), array))
    assert_close(first, (np.float32(1), np.ones(64, np.float32)))


def test_a_dropped_function_frees_what_it_closed_over():
    weights = jnp.arange(1000.0)
    fn = lambda x, weights=weights: x * weights
    gradient(jax2tf.convert(fn))(1.0)
    alive = weakref.ref(fn)
    del fn
    gc.collect()
    assert alive() is None


def test_a_dropped_graph_frees_what_its_function_closed_over(backend):
    weights = jnp.arange(1000.0)
    converted = jax2tf.convert(lambda x, weights=weights: x * weights, backend=backend)
    staged(converted)(tf.ones(1000))
    alive = weakref.ref(weights)
    del converted, weights
    for _ in range(3):  # TensorFlow's functions go in steps
        gc.collect()
    assert alive() is None


def test_a_gradient_outlives_the_converted_function():
    looped = lambda x: tf.while_loop(
        lambda x: x < 10, lambda x: [jax2tf.convert(lambda x: x * x)(x)], [x]
    )[0]
    function = tf.function(looped, autograph=False).get_concrete_function(tf.constant(2.0))
    gc.collect()
    assert gradient(function)(tf.constant(2.0)) == 4 * 2**3


def test_tensorflow_compiles_for_few_dead_functions(monkeypatch):
    monkeypatch.setattr(plans, "MAX_DEAD_FUNCTIONS", 2)
    for factor in range(4):
        assert jax2tf.convert(lambda x, factor=factor: x * factor)(2.0) == 2 * factor
        gc.collect()
    assert len(plans._given_to_tensorflow) == 2


def test_sixteen_threads(backend):
    fn = jax2tf.convert(lambda x: jnp.sin(x) * x.shape[0], backend=backend)
    in_graph, start = staged(fn, tf.TensorSpec([None])), threading.Barrier(16)

    def work(thread):
        start.wait()
        for call in range(5):
            x = normal(1 + (thread + call) % 2, seed=thread)
            assert_close((fn(x), in_graph(x)), (np.sin(x) * len(x),) * 2)
            assert_close(gradient(fn)(x), np.cos(x) * len(x))

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(16)))


def test_jax_runs_the_eager_shapes_past_the_limit(monkeypatch):
    monkeypatch.setattr(plans, "MAX_EAGER_COMPILATIONS", 1)
    fn = jax2tf.convert(lambda x: (jnp.sin(x), x.shape[0]), polymorphic_shapes="n")
    for rows in 1, 2, 3:
        x = normal(rows)
        assert_close(fn(x), (np.sin(x), np.int32(rows)))
        assert_close(gradient(fn)(x), np.cos(x))
    with pytest.raises(jax2tf.ShapeError):
        fn(normal(2, 2))


def resident_megabytes():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


def growth_over_the_second_500_shapes(backend):
    fn = jax2tf.convert(lambda x: x * 2 + 1, backend=backend)
    for rows in range(1, 1001):
        x = normal(rows)
        assert_close(fn(x), x * 2 + 1)
        if rows == 500:
            halfway = resident_megabytes()
    return resident_megabytes() - halfway


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux's /proc")
def test_memory_levels_off_over_a_thousand_shapes(backend):
    # In a process of its own, so that the heap of earlier tests does not move the figure.
    growth = in_fresh_process(growth_over_the_second_500_shapes, backend)
    assert growth < 50  # a compilation that is kept takes a megabyte or more
