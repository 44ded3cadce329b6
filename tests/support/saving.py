"""Saving small models, and asking them as a client would."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import jax2tf
from jax2tf.primitives.emit.registry import Rule
from jax2tf.primitives.rules import RULES, Declined

ROWS = tf.TensorSpec([None, 4])


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


PARAMS = {"dense": {"kernel": floats(4, 6, seed=1), "bias": floats(6, seed=2)}}
X = floats(5, 4)


def dense(params, x):
    return {"y": jnp.tanh(x @ params["dense"]["kernel"] + params["dense"]["bias"])}


def reloaded(path, *args, **options):
    return tf.saved_model.load(jax2tf.save(path, *args, **options).path)


def assert_same(got, want, tolerance=1e-5):
    for one, other in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(np.asarray(one), other, tolerance, tolerance, strict=True)


def names(variables):
    return sorted(variable.name.removesuffix(":0") for variable in variables)


def nodes(path):
    """The nodes of a saved graph, with those of its functions."""
    graph = SavedModel.FromString((path / "saved_model.pb").read_bytes()).meta_graphs[0].graph_def
    return [*graph.node, *(node for f in graph.library.function for node in f.node_def)]


def op_types(path):
    return {node.op for node in nodes(path)}


def without_jax(script, *args, python=sys.executable):
    """Starts a script in a process where JAX cannot be imported."""
    guard = "import sys; sys.modules.update(jax=None, jaxlib=None, keras=None)\n"
    return subprocess.Popen([python, "-P", "-c", guard + script, *map(str, args)])


def decline(monkeypatch, name):
    """Leaves a primitive without plain ops for one test."""

    def declining(ctx, *operands, **params):
        raise Declined("it has no rule")

    monkeypatch.setitem(RULES, name, Rule(declining, False, None, None))
