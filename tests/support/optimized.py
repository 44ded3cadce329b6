"""Looking at the graph that TensorFlow really runs, after our rewrites and Grappler's."""

import collections
import dataclasses

import jax
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

from jax2tf._base.dtypes import tensor_spec
from jax2tf._base.jaxprs import equations
from jax2tf._base.sizes import Sizes
from jax2tf._xla import Module, Target
from jax2tf.primitives.ir import profiles
from jax2tf.primitives.program import Program, Weight

v1 = tf.compat.v1


@dataclasses.dataclass
class Run:
    program: Program
    outputs: list
    # How many times each kernel ran, named without its variant: "Conv2D+BiasAdd".
    kernels: collections.Counter


def _program(fn, params, args, batched, precision):
    leaves, tree = jax.tree.flatten(params)
    specs = jax.export.symbolic_args_specs(args, "b, ...") if batched else args
    jaxpr = jax.make_jaxpr(lambda ws, *xs: fn(tree.unflatten(ws), *xs))(leaves, *specs)
    frozen = {i: Weight(f"w{i}", np.asarray(leaf)) for i, leaf in enumerate(leaves)}
    program = Program(jaxpr, profiles.EXECUTOR, frozen=frozen, precision=precision)
    avals = jaxpr.in_avals[len(leaves) :]
    return program, avals


def run_optimized(fn, params, *args, batched=True, precision=None):
    """Runs `fn(params, *args)` with frozen weights in variables, and a symbolic first size."""
    program, avals = _program(fn, params, args, batched, precision)
    with tf.Graph().as_default(), v1.Session() as session:
        inputs = [v1.placeholder(s.dtype, s.shape) for s in map(tensor_spec, avals)]
        variables = [tf.Variable(weight.value) for weight in program.weights]
        outputs = program.emit(inputs, Sizes.solve(avals, inputs), variables)
        session.run([variable.initializer for variable in variables])
        options = v1.RunOptions(trace_level=1, output_partition_graphs=True)
        trace = v1.RunMetadata()
        values = session.run(outputs, dict(zip(inputs, args)), options, trace)

    names = {node.name: _kernel(node) for graph in trace.partition_graphs for node in graph.node}
    ran = (node.node_name for device in trace.step_stats.dev_stats for node in device.node_stats)
    return Run(program, values, collections.Counter(names.get(name, name) for name in ran))


def _kernel(node):
    name = node.op.removeprefix("_").removeprefix("Mkl").removeprefix("Native")
    fused = [op.decode() for op in node.attr["fused_ops"].list.s]
    return "+".join([name.removeprefix("Fused") if fused else name, *fused])


def check(fn, params, *args, tolerance=1e-5, **options):
    """Asserts JAX's values, NaN for NaN, and returns the kernels that ran."""
    run = run_optimized(fn, params, *args, **options)
    assert_close(run.outputs, jax.jit(fn)(params, *args), tolerance)
    return run.kernels


def check_xla(fn, params, *args, tolerance=1e-5, batched=True, precision=None):
    """Asserts JAX's values of the XLA form, run by TensorFlow, and counts its equations."""
    program, _ = _program(fn, params, args, batched, precision)
    operands = [tf.constant(x) for x in (*(weight.value for weight in program.weights), *args)]
    outputs = Module(program.for_xla.jaxpr, Target(platforms=["cpu"])).executor()(operands)
    assert_close([x.numpy() for x in outputs], jax.jit(fn)(params, *args), tolerance)
    return collections.Counter(eqn.primitive.name for eqn in equations(program.for_xla.jaxpr))


def assert_close(outputs, expected, tolerance):
    for got, want in zip(outputs, jax.tree.leaves(expected), strict=True):
        want = np.asarray(want)
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        scale = np.abs(want[np.isfinite(want)]).max(initial=1)
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * scale)


# TensorFlow uses oneDNN on recent x86 CPUs only, and some fusions exist only there.
needs_onednn = pytest.mark.skipif(not IsMklEnabled(), reason="this fusion is oneDNN's")


def rand(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
