"""How closely each output can be compared with JAX, from what it is computed from."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence

import ml_dtypes
import numpy as np
import tensorflow as tf
from jax.extend import core
from jax.interpreters import partial_eval

from jax2tf._base.graphs.effects import Kind, kind
from jax2tf._base.graphs.walk import bodies, walk
from jax2tf._base.jaxprs import CALLS, equations
from jax2tf._compat.jax.high_level import expanded
from jax2tf.primitives.ir.graph import CONTROL_FLOW

from ..capture.stage import Stage
from ..capture.traced_signature import TracedSignature
from .compare import TOLERANCES, is_inexact

# What depends on TensorFlow's random numbers cannot be compared at all.
RANDOM = math.inf
# These round nothing themselves.
_EXACT = {
    *("broadcast_in_dim", "concatenate", "dynamic_slice", "gather", "reshape", "select_n"),
    *("slice", "squeeze", "transpose", *CALLS, *CONTROL_FLOW),
}


def output_tolerances(functions: Sequence[TracedSignature]) -> dict[str, dict[str, float]]:
    """The relative error to expect in each output of each signature.

    It is that of the least precise float on the way to the output, in this call or through state.
    """
    state: dict[Hashable, float] = {}
    while True:
        before = dict(state)
        tolerances = {function.name: _of_outputs(function, state) for function in functions}
        if state == before:
            return tolerances


def _of_outputs(function: TracedSignature, state: dict[Hashable, float]) -> dict[str, float]:
    traced = function.traced
    operands = [0.0] * len(function.avals)
    if function.preprocess:
        operands = _through_stage(function.preprocess, [0.0] * len(function.inputs), state)
    inputs = [*(state.get(parameter.key, 0.0) for parameter in traced.parameters), *operands]
    written = [parameter.key for parameter in traced.written]
    if traced.tf_state:
        inputs += [state.get(id(variable), 0.0) for variable in traced.tf_state.variables]
        written += map(id, traced.tf_state.written)
        if traced.tf_state.random:
            inputs.append(RANDOM)
    with function.dtypes():
        results, *new_state = traced.split(_through_jaxpr(traced.jaxpr, inputs))
    for key, tolerance in zip(written, (t for part in new_state for t in part), strict=True):
        state[key] = max(state.get(key, 0.0), tolerance)
    if function.postprocess:
        results = _through_stage(function.postprocess, results, state)
    # An output that nothing rounds may still pass through a kernel that flushes tiny values.
    return {name: t or TOLERANCES["float64"] for name, t in zip(function.outputs, results)}


def _through_jaxpr(jaxpr: core.Jaxpr, inputs: Sequence[float]) -> list[float]:
    count = len(jaxpr.outvars)
    found = {*inputs, *_roundings(jaxpr)} - {0.0}
    if len(found) <= 1 and found <= {TOLERANCES["float32"], TOLERANCES["float64"]}:
        return [max(found, default=0.0)] * count
    jaxpr = expanded(jaxpr)
    tolerances = []
    for output in range(count):
        part, used = partial_eval.dce_jaxpr(jaxpr, [i == output for i in range(count)])
        read = [tolerance for tolerance, is_used in zip(inputs, used, strict=True) if is_used]
        tolerances.append(max([0.0, *read, *_roundings(part)]))
    return tolerances


def _roundings(jaxpr: core.Jaxpr) -> Iterator[float]:
    rounding = (eqn for eqn in equations(jaxpr) if eqn.primitive.name not in _EXACT)
    dtypes = {getattr(var.aval, "dtype", None) for eqn in rounding for var in eqn.outvars}
    return (_of_dtype(dtype) for dtype in dtypes if isinstance(dtype, np.dtype))


def _of_dtype(dtype: np.dtype) -> float:
    if not is_inexact(dtype):
        return 0.0
    return TOLERANCES.get(ml_dtypes.finfo(dtype).dtype.name, max(TOLERANCES.values()))


def _through_stage(
    stage: Stage, inputs: Sequence[float], state: dict[Hashable, float]
) -> list[float]:
    graph = stage.graph.graph
    variables = {id(variable.handle): id(variable) for variable in stage.graph.variables}
    captured = [state.get(variables.get(id(x)), 0.0) for x in stage.graph.captured_inputs]
    for variable in stage.summary.written:
        worst = max([*inputs, *captured, *_of_ops(walk(graph))])
        state[id(variable)] = max(state.get(id(variable), 0.0), worst)
        captured = [max(tolerance, worst) for tolerance in captured]
    return _through_graph(graph, [*inputs, *captured])


def _through_graph(graph: tf.Graph, inputs: Sequence[float]) -> list[float]:
    known = {tensor.ref(): tolerance for tensor, tolerance in zip(graph.inputs, inputs)}
    for op in graph.get_operations():
        operands = [known.get(tensor.ref(), 0.0) for tensor in op.inputs]
        inner = [body for body, _ in bodies(op)]
        if len(inner) == 1 and op.type.endswith("Call"):
            results = _through_graph(inner[0], operands)
        else:
            ops = [op, *(nested for body in inner for nested in walk(body))]
            results = [max([0.0, *operands, *_of_ops(ops)])] * len(op.outputs)
        for tensor, tolerance in zip(op.outputs, results):
            known.setdefault(tensor.ref(), tolerance)
    return [known[tensor.ref()] for tensor in graph.outputs]


def _of_ops(ops: Iterable[tf.Operation]) -> Iterator[float]:
    for op in ops:
        if kind(op) is Kind.RANDOM:
            yield RANDOM
        for tensor in op.outputs if op.inputs else ():
            if tensor.dtype.is_floating or tensor.dtype.is_complex:
                yield _of_dtype(tensor.dtype.as_numpy_dtype)
