"""Proving that a program has one derivative, so that TensorFlow's gradient of it is JAX's.

That holds for a chain of smooth operations. It does not hold at a kink, such as that of `max` or
`abs`, nor for `stop_gradient` or a rule of the author's own. Nor may TensorFlow's gradient
hold a long sum, such as that of a broadcast, since it adds one term at a time and so drifts.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from jax2tf._base.jaxprs import CUSTOM_RULES, equations
from jax2tf._compat.jax.high_level import expanded
from jax2tf.primitives.emit.sums import MAX_IN_TURN
from jax2tf.primitives.ir import is_static
from jax2tf.primitives.ir.graph import Graph, Node, Value, from_jaxpr

_REARRANGE = {"reshape", "squeeze", "transpose", "concatenate", "slice", "split"}
_SMOOTH = frozenset(
    {"add", "add_any", "sub", "mul", "div", "neg", "square", "integer_pow", "sqrt", "rsqrt"}
    | {"exp", "log", "tanh", "logistic", "sin", "cos", "erf", "erfc"}
    | {"dot_general", "reduce_sum", "convert_element_type", "copy", "select_n"}
    | {"broadcast_in_dim", *_REARRANGE}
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
    return not _has_long_sum(graph, moving & relevant)


def _has_long_sum(graph: Graph, path: set[Value]) -> bool:
    """Whether a value on the gradient's path is repeated many times, in one step or in several."""
    copies: dict[Value, int] = {}
    for node in graph.nodes:
        if path.isdisjoint(node.outputs):
            continue
        counts = [
            copies.get(operand, 1) * _repeats(node, position)
            for position, operand in enumerate(node.inputs)
            if operand in path
        ]
        if not all(is_static(count) and count <= MAX_IN_TURN for count in counts):
            return True
        if node.op not in ("reduce_sum", "dot_general", "conv_general_dilated"):
            copies |= dict.fromkeys(node.outputs, max(counts, default=1))
    return False


def _repeats(node: Node, position: int) -> Any:
    """How many terms a plain sum in the gradient of this operand has."""
    shape, result = node.inputs[position].shape, node.outputs[0].shape
    if node.op == "conv_general_dilated":
        features = node.params["dimension_numbers"].out_spec[1]
        return math.prod((*result[:features], *result[features + 1 :])) if position else 1
    if node.op == "dot_general":
        contracted, paired = node.params["dimension_numbers"]
        own, other = (
            math.prod(
                size
                for axis, size in enumerate(node.inputs[side].shape)
                if axis not in (*contracted[side], *paired[side])
            )
            for side in (position, 1 - position)
        )
        is_matrix_product = own != 1 and any(shape[axis] != 1 for axis in contracted[position])
        return 1 if is_matrix_product and is_static(other) else other
    if node.op in _REARRANGE or node.op == "reduce_sum":
        return 1
    axes = node.params.get("broadcast_dimensions", range(len(shape)))
    own_axes = {axis for axis, size in zip(axes, shape) if size != 1}
    return math.prod(size for axis, size in enumerate(result) if axis not in own_axes)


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
