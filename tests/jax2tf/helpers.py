"""Short forms of what the tests of `convert` do most."""

import jax
import numpy as np
import tensorflow as tf

from jax2tf._base.dtypes import is_key

Spec = tf.TensorSpec


def staged(fn, *specs, **options):
    return tf.function(fn, specs or None, autograph=False, **options)


MODES = {
    "eager": lambda fn: fn,
    "graph": staged,
    "compiled": lambda fn: staged(fn, jit_compile=True),
}


def assert_close(got, want, tolerance=1e-5):
    """The same structure, shapes and dtypes, and values within `tolerance`."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for actual, expected in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        if isinstance(expected, jax.Array) and is_key(expected.dtype):
            expected = jax.random.key_data(expected)
        actual, expected = (
            np.asarray(x.numpy() if tf.is_tensor(x) else x) for x in (actual, expected)
        )
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if actual.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, expected)
        else:
            wide = [x.astype(complex if x.dtype.kind == "c" else float) for x in (actual, expected)]
            np.testing.assert_allclose(*wide, rtol=tolerance, atol=tolerance)


def gradient(fn, **options):
    """The TensorFlow function that gives the gradient of the sum of `fn`'s results."""

    def differentiated(*args):
        args = [tf.convert_to_tensor(arg) for arg in args]
        with tf.GradientTape() as tape:
            tape.watch([arg for arg in args if not arg.dtype.is_integer])
            results = fn(*args)
        found = tape.gradient(results, args, **options)
        return found[0] if len(args) == 1 else tuple(found)

    return differentiated


def jax_gradient(fn, argnums=0):
    total = lambda *args: sum(x.sum() for x in jax.tree.leaves(fn(*args)))
    return jax.jit(jax.grad(total, argnums))


def save(path, fn, *specs, **options):
    module = tf.Module()
    module.f = staged(fn, *specs)
    tf.saved_model.save(module, str(path), options=tf.saved_model.SaveOptions(**options))


def reloaded(path, fn, *specs, **options):
    save(path, fn, *specs, **options)
    return tf.saved_model.load(str(path)).f


def operations(fn, *args, of_type=None):
    graph = staged(fn).get_concrete_function(*args).graph
    return [op for op in graph.get_operations() if of_type in (None, op.type)]


def hlo(fn, *args):
    return staged(fn, jit_compile=True).experimental_get_compiler_ir(*map(tf.constant, args))("hlo")
