"""Adds a result that says whether every float in a run stayed finite.

LiteRT's kernels agree with JAX on finite numbers only: its relu, maximum and logarithm turn a NaN
into a number. Checking every value would undo its fusions, so this pass keeps a bound on the
magnitude of each value, and checks only where no finite bound follows from the operands:

    y = log(x)    ->    y = log(x);  in_range &= sum(abs(y)) <= LIMIT

The first value of a run that is not finite comes from finite operands, so the kernel that makes it
is still exact, and the check sees it.
"""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax2tf._base.errors import ConversionError

from ...ir import Graph, Node, Value, constant, inline, trace

# A product of three such values is still finite.
LIMIT = 2.0**40
# Beyond this, XNNPACK's sine loses digits.
_LARGEST_ANGLE = 2.0**20
# The largest float32, and what rounds to it.
_LARGEST = float(np.finfo(np.float32).max) + 2.0**102

# These copy elements, whether finite or not.
_MOVES = frozenset(
    """
    broadcast_in_dim concatenate copy dynamic_slice dynamic_update_slice gather pad reshape rev
    select_n slice split squeeze stack stop_gradient tile transpose unstack
    """.split()  # noqa: SIM905
)
_NO_LARGER = frozenset(
    """
    abs clamp cummax cummin max min neg reduce_max reduce_min reduce_window_max reduce_window_min
    scatter sort top_k fused.elu fused.gelu fused.tanh_gelu
    """.split()  # noqa: SIM905
)
_AT_MOST_TWO = frozenset({"cos", "erf", "erfc", "logistic", "sign", "sin", "tanh", "fused.softmax"})
_SUMS = frozenset({"cumsum", "reduce_sum", "reduce_window_sum", "fused.log_softmax", "fused.mean"})
# Where JAX's result is not finite, neither is LiteRT's.
_UNBOUNDED = frozenset({"exp", "exp2", "expm1", "log", "log1p", "pow", "rsqrt", "sqrt"})


def add_range_check(
    graph: Graph, weights: Mapping[Value, np.ndarray], largest_size: Callable[[Any], int]
) -> None:
    """Appends the boolean to the graph's outputs. `largest_size` bounds a symbolic size.

    Raises:
      ConversionError: the graph has an op that may hide a NaN from the check.
    """
    scope = _Scope(graph, collections.ChainMap(), largest_size)
    scope.bounds.update({value: _magnitude(array) for value, array in weights.items()})
    for value in graph.inputs:
        if value not in weights:
            scope.limit(value)
    scope.visit()
    graph.outputs = [*graph.outputs, scope.in_range]


class _Scope:
    """A graph or a body that is being rebuilt. A bound holds as long as `in_range` is true."""

    def __init__(
        self, graph: Graph, outer: collections.ChainMap[Value, float], size: Callable[[Any], int]
    ) -> None:
        self._graph, self._size = graph, size
        self._pending, graph.nodes = graph.nodes, []
        self.bounds = outer.new_child()
        self.in_range = constant(np.array(True))

    def visit(self) -> None:
        for node in self._pending:
            if node.op == "while":
                raise ConversionError("it has a while loop, which LiteRT could not interrupt")
            if node.has_effects or node.op == "call_tf":
                raise ConversionError(f"only TensorFlow runs its {node.op}")
            if node.op == "scan":
                self._scan(node)
            elif node.op == "cond":
                self._cond(node)
            else:
                self._equation(node)

    def bound(self, value: Value) -> float:
        if value.constant is not None:
            return _magnitude(value.constant)
        return self.bounds.get(value, math.inf) if _is_float(value) else 0.0

    def limit(self, value: Value) -> None:
        if _is_float(value) and self.bound(value) > LIMIT:
            self._require(lambda x: jnp.abs(x).ravel().sum() <= LIMIT, value)
            self.bounds[value] = LIMIT

    def _require(self, test: Callable[[jax.Array], jax.Array], value: Value) -> None:
        jaxpr, _ = trace(lambda ok, x: ok & test(x), [self.in_range.aval, value.aval])
        (self.in_range,) = inline(jaxpr, [self.in_range, value], self._graph.nodes)

    def _equation(self, node: Node) -> None:
        floats = [value for value in (*node.inputs, *node.outputs) if _is_float(value)]
        if other := next((value.dtype for value in floats if value.dtype != np.float32), None):
            raise ConversionError(f"it computes in {other}, and not only in float32")
        if node.op in _MOVES:
            self._append(node, self._moved(node))
            return
        variables = [value for value in node.inputs if value.constant is None]
        # A softmax takes a mask's -inf as JAX does, and answers anything else with NaN.
        is_masked = node.op == "fused.softmax" and self.bound(node.inputs[0]) == math.inf
        for value in variables:
            if self.bound(value) == math.inf and not is_masked:
                self.limit(value)
        if not any(map(_is_float, node.outputs)):
            self._graph.nodes.append(node)
            return
        if node.op in ("sin", "cos"):
            self._require(lambda x: jnp.abs(x).max(initial=0) <= _LARGEST_ANGLE, node.inputs[0])
        bound = self._computed(node)
        if not bound <= _LARGEST and node.op not in _UNBOUNDED:
            # An operand is often an activation, whose check splits no fused kernel.
            for value in variables:
                self.limit(value)
            bound = self._computed(node)
        self._append(node, bound if bound <= _LARGEST and not is_masked else math.inf)
        for value in node.outputs:
            if self.bound(value) == math.inf:
                self.limit(value)

    def _append(self, node: Node, bound: float) -> None:
        self._graph.nodes.append(node)
        self.bounds.update(dict.fromkeys(node.outputs, bound))

    def _moved(self, node: Node) -> float:
        bounds = [self.bound(value) for value in node.inputs if _is_float(value)]
        if node.op == "gather" and node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            bounds.append(_magnitude(np.asarray(node.params["fill_value"], np.float64)))
        return max(bounds, default=0.0)

    def _computed(self, node: Node) -> float:
        """A bound on the results, and on what the kernel holds on the way to them."""
        bounds, params = [self.bound(x) for x in node.inputs if _is_float(x)], node.params
        match node.op:
            case op if op in _UNBOUNDED:
                return math.inf
            case op if op in _AT_MOST_TWO:
                return 2
            case op if op in _NO_LARGER:
                return max(bounds)
            case op if op in _SUMS:
                return 2 * (bounds[0] + 1) * self._count(node.inputs[0].shape)
            case "add" | "add_any" | "sub" | "fused.bias_add":
                return sum(bounds)
            case "ceil" | "floor" | "round":
                return bounds[0] + 1
            case "mul":
                return math.prod(bounds)
            case "square":
                return math.prod(bounds * 2)
            case "integer_pow":
                return math.prod(bounds * params["y"]) if params["y"] >= 0 else math.inf
            case "div":
                return bounds[0] * self._reciprocal(node.inputs[1])
            case "dot_general" if len(bounds) == 2:
                axes = params["dimension_numbers"][0][0]
                return 2 * math.prod(bounds) * self._count([node.inputs[0].shape[a] for a in axes])
            case "conv_general_dilated":
                kernel = list(node.inputs[1].shape)
                del kernel[params["dimension_numbers"].rhs_spec[0]]
                return 2 * math.prod(bounds) * self._count(kernel)
            case "scatter-add":
                return 2 * sum(bounds) * (1 + self._count(node.inputs[2].shape))
            case "fused.clip":
                ends = [abs(params["low"]), abs(params["high"])]
                return max(ends) if max(ends) < math.inf else max(bounds[0], min(ends))
            case "fused.hard_swish":
                return 6 * bounds[0]
            case "fused.leaky_relu":
                return bounds[0] * max(1, abs(params["slope"]))
            case "convert_element_type" if not bounds:
                dtype = node.inputs[0].dtype
                return 1 if dtype == np.bool_ else 2.0 ** (8 * dtype.itemsize)
            case "convert_element_type":
                return bounds[0]
            case "iota":
                return self._count(node.output.shape)
            case "bitcast_convert_type":
                return math.inf
        raise ConversionError(f"LiteRT's form of {node.op} may hide a NaN")

    def _reciprocal(self, divisor: Value) -> float:
        """A bound on 1 / divisor. A divisor is often far smaller than the quotient."""
        if divisor.constant is not None:
            with np.errstate(all="ignore"):
                return _magnitude(1 / divisor.constant)
        self._require(lambda x: jnp.abs(x).min(initial=1) >= 1 / LIMIT, divisor)
        return LIMIT

    def _count(self, shape: Sequence[Any]) -> int:
        return math.prod(map(self._size, shape))

    def _scan(self, node: Node) -> None:
        (body,), carried = node.bodies, node.params["carried"]
        for value in node.inputs[:carried]:
            self.limit(value)
        inner = _Scope(body, self.bounds, self._size)
        starts = [LIMIT] * carried + [self.bound(value) for value in node.inputs[carried:]]
        inner.bounds.update(zip(body.inputs, starts, strict=True))
        inner.in_range = before = Value(self.in_range.aval)
        inner.visit()
        for value in body.outputs[:carried]:
            inner.limit(value)
        ends = [LIMIT] * carried + [inner.bound(value) for value in body.outputs[carried:]]
        self._graph.nodes.append(node)
        self.bounds.update(zip(node.outputs, ends, strict=True))
        if inner.in_range is not before:
            node.params = node.params | {"carried": carried + 1}
            body.inputs, body.outputs = [before, *body.inputs], [inner.in_range, *body.outputs]
            node.inputs = [self.in_range, *node.inputs]
            self.in_range = Value(before.aval, node)
            node.outputs = [self.in_range, *node.outputs]

    def _cond(self, node: Node) -> None:
        bounds = []
        for body in node.bodies:
            inner = _Scope(body, self.bounds, self._size)
            inner.in_range = self.in_range
            inner.visit()
            bounds.append([inner.bound(value) for value in body.outputs])
            body.outputs = [*body.outputs, inner.in_range]
        self._graph.nodes.append(node)
        self.bounds.update(zip(node.outputs, map(max, zip(*bounds)), strict=True))
        self.in_range = Value(self.in_range.aval, node)
        node.outputs = [*node.outputs, self.in_range]


def _is_float(value: Value) -> bool:
    return jax.dtypes.issubdtype(value.dtype, jnp.inexact)


def _magnitude(array: np.ndarray) -> float:
    """The largest absolute value, with NaN as infinity. Only floats count."""
    if not jax.dtypes.issubdtype(array.dtype, jnp.inexact):
        return 0.0
    largest = float(np.abs(array).max(initial=0))
    return math.inf if math.isnan(largest) else largest
