"""Proving that a program has one derivative, so that TensorFlow's gradient of it is JAX's.

That holds for a chain of smooth operations. It does not hold at a kink, such as that of `max` or
`abs`, nor for `stop_gradient` or a rule of the author's own.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend import core

from jax2tf._base.jaxprs import CUSTOM_RULES, equations
from jax2tf._compat.jax.high_level import expanded
from jax2tf.primitives.ir.graph import Graph, Node, Value, from_jaxpr

_SMOOTH = frozenset(
    {"add", "add_any", "sub", "mul", "div", "neg", "square", "integer_pow", "sqrt", "rsqrt"}
    | {"exp", "log", "tanh", "logistic", "sin", "cos", "erf", "erfc"}
    | {"dot_general", "reduce_sum", "convert_element_type", "copy", "select_n"}
    | {"broadcast_in_dim", "reshape", "squeeze", "transpose", "concatenate", "slice", "split"}
)


def is_smooth(jaxpr: core.Jaxpr, varied: Sequence[int]) -> bool:
    """Whether the results are smooth in the arguments at the positions `varied`."""
    if expanded(jaxpr) is not jaxpr:
        return False
    if any(eqn.primitive.name in CUSTOM_RULES for eqn in equations(jaxpr)):
        return False
    graph = from_jaxpr(jaxpr)
    moving = _moving_with(graph, [graph.inputs[index] for index in varied])
    relevant = {value for value in graph.outputs if jax.dtypes.issubdtype(value.dtype, jnp.inexact)}
    for node in reversed(graph.nodes):
        if relevant.isdisjoint(node.outputs) or moving.isdisjoint(node.outputs):
            continue
        if not _is_smooth(node):
            return False
        relevant.update(node.inputs)
    return True


def _moving_with(graph: Graph, sources: Sequence[Value]) -> set[Value]:
    moving = set(sources)
    for node in graph.nodes:
        if not moving.isdisjoint(node.reads()):
            moving.update(node.outputs)
    return moving


def _is_smooth(node: Node) -> bool:
    if not all(jax.dtypes.issubdtype(value.dtype, jnp.floating) for value in node.outputs):
        return False
    if node.op == "conv_general_dilated":
        # TensorFlow's CPU kernels lack the gradients of grouped and dilated convolutions.
        params = node.params
        counts = params["feature_group_count"], params["batch_group_count"]
        return {*counts, *params["lhs_dilation"], *params["rhs_dilation"]} == {1}
    return node.op in _SMOOTH
