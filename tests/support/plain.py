"""Running a JAX function of arrays through the interpreter alone."""

import jax
import numpy as np
import tensorflow as tf

from jax2tf._base.dtypes import tensor_spec
from jax2tf._base.sizes import Sizes
from jax2tf.primitives.ir import profiles
from jax2tf.primitives.program import Program
from tests.support.agreement import assert_same, to_numpy


def plain_function(fn, *args, shapes=None, lite=False, portable=True, jit_compile=False):
    """A concrete function that returns the flat results of `fn`; `shapes` may be symbolic."""
    specs = [jax.ShapeDtypeStruct(np.shape(a), a.dtype) for a in args]
    if shapes:
        specs = jax.export.symbolic_args_specs(specs, list(shapes))
    jaxpr = jax.make_jaxpr(fn)(*specs)
    for_tensorflow = profiles.PORTABLE if portable else profiles.EXECUTOR
    program = Program(jaxpr, profiles.LITE if lite else for_tensorflow)

    @tf.function(autograph=False)
    def run(*tensors):
        return program.emit(tensors, Sizes.solve(jaxpr.in_avals, tensors))

    specs = list(map(tensor_spec, jaxpr.in_avals))
    graph = run.get_concrete_function(*specs)
    if not jit_compile:
        return graph
    # As with a loaded model, the graph was built without knowing that XLA would compile it.
    compiled = tf.function(lambda *tensors: graph(*tensors), autograph=False, jit_compile=True)
    return compiled.get_concrete_function(*specs)


def run_plain(fn, *args, **options):
    return [t.numpy() for t in plain_function(fn, *args, **options)(*map(tf.constant, args))]


def run_native(fn, *args, shapes=None):
    """As a default save would, with what only TensorFlow has."""
    return run_plain(fn, *args, shapes=shapes, portable=False)


def run_compiled(fn, *args, shapes=None):
    """As a default save would under `jit_compile=True`."""
    return run_plain(fn, *args, shapes=shapes, portable=False, jit_compile=True)


def run_lite(fn, *args, shapes=None):
    """The flat results of `fn` from LiteRT, which has the builtin ops alone."""
    from ai_edge_litert.interpreter import Interpreter

    function = plain_function(fn, *args, shapes=shapes, lite=True)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module())
    converter.canonicalizing_inf_as_min_max_float = False
    model = converter.convert()
    run = Interpreter(model_content=model).get_signature_runner()
    names = [spec.name for spec in function.structured_input_signature[0]]
    results = run(**{name: np.asarray(arg) for name, arg in zip(names, args)})
    return [results[f"output_{index}"] for index in range(len(results))]


def op_types(fn, *args, **options):
    """The ops that compute something in the graph of `fn`, in order."""
    ops = plain_function(fn, *args, **options).graph.get_operations()
    return [op.type for op in ops if op.type not in ("Placeholder", "Const", "Identity", "NoOp")]


def assert_like_jax(fn, *args, run=run_plain, shapes=None, **options):
    """Compares the results of `fn` with those of `jax.jit`, by `assert_same`."""
    wanted = jax.tree.leaves_with_path(jax.jit(fn)(*args))
    for got, (path, want) in zip(run(fn, *args, shapes=shapes), wanted, strict=True):
        assert_same(got, to_numpy(want), label=f"result{jax.tree_util.keystr(path)}", **options)
