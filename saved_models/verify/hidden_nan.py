"""Finding the outputs that are computed from nothing but NaN, though they hold none.

The `argmax` of such scores is 0 whatever the program before it does, so it verifies nothing.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax.extend import core

from jax2tf._base.dtypes import is_differentiable
from jax2tf._base.jaxprs import CALLS

from ..capture.traced_model import TracedModel
from ..capture.traced_signature import TracedSignature
from .compare import is_inexact

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class _Followed(NamedTuple):
    value: Any
    from_nan: Any  # None if no input has a part in the value


def may_hide(array: np.ndarray) -> bool:
    """Floats that differ from each other were not all made of NaN."""
    if not is_inexact(array.dtype):
        return array.size > 0
    return array.size > 1 and bool((array == array.flat[0]).all())


def outputs(
    function: TracedSignature, traced: TracedModel, args: Sequence[np.ndarray]
) -> list[str]:
    """The names of those outputs, for these arguments of `traced`."""

    @jax.jit
    def run(consts: Sequence[Any], args: Sequence[Any]) -> list[Any]:
        inputs = range(len(traced.parameters), len(traced.parameters) + len(function.avals))
        given = [_Followed(x, False if i in inputs else None) for i, x in enumerate(args)]
        return [_looked_at(result) for result in _follow(traced.jaxpr, consts, given)]

    results = traced.split(list(map(bool, run(traced.jaxpr.consts, args))))[0]
    if function.postprocess:
        results = _through_graph(function.postprocess.graph.graph, results)
    return [name for name, from_nan in zip(function.outputs, results) if from_nan]


def _follow(jaxpr: core.Jaxpr, consts: Sequence[Any], args: Sequence[_Followed]) -> list[_Followed]:
    """Evaluates `jaxpr`. A value is from NaN if all that it has of the inputs came through NaN."""
    known = dict(zip(jaxpr.all_invars, [*(_Followed(x, None) for x in consts), *args]))

    def read(atom: Any) -> _Followed:
        is_literal: bool = isinstance(atom, core.Literal)
        return _Followed(atom.val, None) if is_literal else known[atom]

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, list(map(read, eqn.invars))
        if CALLS.get(name) in eqn.params:
            body = eqn.params[CALLS[name]]
            known.update(zip(eqn.outvars, _follow(body, body.consts, operands)))
            continue
        with eqn.ctx.manager:
            params = eqn.primitive.get_bind_params(eqn.params)
            results = eqn.primitive.bind(*(operand.value for operand in operands), **params)
        # Arithmetic passes NaN on, so only what leads to discrete values needs a look.
        may_drop_nan = name == "select_n" or not all(_is_float(var.aval) for var in eqn.outvars)
        varying = [operand for operand in operands if operand.from_nan is not None]
        flags = [_looked_at(x) if may_drop_nan else x.from_nan for x in varying]
        combine = operator.or_ if name in _COMPARISONS else operator.and_
        from_nan = functools.reduce(combine, flags) if flags else None
        for var, value in zip(eqn.outvars, jax.tree.leaves(results)):
            known[var] = _Followed(value, from_nan)
    return list(map(read, jaxpr.outvars))


def _looked_at(followed: _Followed) -> Any:
    value, from_nan = followed
    if from_nan is None or not _is_float(jax.typeof(value)) or not np.size(value):
        return from_nan
    return from_nan | jnp.isnan(value).all()


def _is_float(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and is_differentiable(aval.dtype)


def _through_graph(graph: tf.Graph, inputs: Sequence[bool]) -> list[bool]:
    known = {tensor.name: from_nan for tensor, from_nan in zip(graph.inputs, inputs)}
    for op in graph.get_operations():
        if flags := [known[tensor.name] for tensor in op.inputs if tensor.name in known]:
            known |= {tensor.name: all(flags) for tensor in op.outputs}
    return [known.get(tensor.name, False) for tensor in graph.outputs]
