"""Printing and callbacks run in this process, and nowhere else."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import jax2tf
from tests.jax2tf.helpers import Spec, assert_close, gradient, save, staged
from tests.support.arrays import normal


@pytest.mark.parametrize("run", [lambda fn: fn, staged], ids=["eager", "graph"])
def test_ordered_effects_run_in_order_on_every_call(run, backend, capsys):
    def count(n):
        jax.debug.print("start {}", n, ordered=True)
        lax.fori_loop(0, n, lambda i, _: jax.debug.print("step {}", i, ordered=True), None)
        io_callback(lambda: print("end"), None, ordered=True)

    fn = run(jax2tf.convert(count, backend=backend))
    fn(np.int32(2))
    fn(np.int32(1))
    assert capsys.readouterr().out == "start 2\nstep 0\nstep 1\nend\nstart 1\nstep 0\nend\n"


def test_a_gradient_does_not_print_again(capsys):
    def loud(x):
        jax.debug.print("forward")
        return lax.cond(x > 0, lambda: jax.debug.print("branch") or jnp.sin(x), lambda: x)

    assert_close(gradient(jax2tf.convert(loud))(1.0), np.float32(np.cos(1)))
    assert sorted(capsys.readouterr().out.split()) == ["branch", "forward"]


def test_a_pure_callback_with_an_unknown_batch():
    fn = lambda x: jax.pure_callback(np.sort, jax.ShapeDtypeStruct(x.shape, x.dtype), x) * 2
    assert_close(staged(jax2tf.convert(fn), Spec([None]))(normal(5)), np.sort(normal(5)) * 2)


def test_a_save_and_xla_refuse_and_name_the_line(backend, tmp_path):
    line = inspect.currentframe().f_lineno + 1
    fn = jax2tf.convert(lambda x: jax.pure_callback(abs, x, x), backend=backend)
    with pytest.raises(jax2tf.ConversionError, match=f"test_effects.py:{line}.*a SavedModel"):
        save(tmp_path, fn, Spec([]))
    with pytest.raises(jax2tf.ConversionError, match=f"test_effects.py:{line}.*jit_compile"):
        staged(fn, jit_compile=True)(1.0)


def test_refs_inside_the_function(backend):
    def accumulate(x):
        total = jax.new_ref(jnp.zeros_like(x))
        total[...] += x
        total[0] = total[1] * 2
        return total[...]

    assert_close(jax2tf.convert(accumulate, backend=backend)(normal(3)), accumulate(normal(3)))
