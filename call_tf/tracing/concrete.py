"""Tracing Python code into a TensorFlow graph of its own."""

from collections.abc import Callable, Sequence

import jax
import tensorflow as tf

from jax2tf._base.embedded import bind_refs
from jax2tf._compat.tensorflow.graphs import recording

type Concrete = tf.types.experimental.ConcreteFunction


def trace(fn: Callable[..., object], specs: Sequence[tf.TensorSpec]) -> Concrete:
    """The concrete function of `fn`, apart from any graph or jaxpr that is being built."""
    with tf.init_scope(), recording(), jax.core.eval_context(), bind_refs(None):
        return tf.function(lambda *args: fn(*args), autograph=False).get_concrete_function(*specs)
