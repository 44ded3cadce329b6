"""How long a graph takes as plain ops and in XLA, from its shapes alone.

The figures are those of a nominal CPU. Only their ratios matter, and they choose between two right
forms of a program, so a poor estimate can cost time and nothing else.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ...ir import Dim, Graph, Node, Value, is_elementwise
from ...ir.cost import size_given
from . import matrix_vector, winograd


class Runtime(NamedTuple):
    """Each cost is in seconds."""

    call: float
    op: float
    step: float  # of a loop
    product: float  # to start a product or a convolution
    fusible_element: float
    other_element: float


PLAIN = Runtime(0, 1e-6, 3e-6, 8e-6, 0.4e-9, 0.5e-9)
XLA = Runtime(25e-6, 0.02e-6, 0.1e-6, 1e-6, 0.1e-9, 0.5e-9)

_MULTIPLY_ADD = 13e-12
_DEPTHWISE_MULTIPLY_ADD = 130e-12
_PACKING, _WIDENING = 0.05e-9, 0.1e-9  # for each int8 weight
_UNKNOWN_STEPS = 20
# TensorFlow has a library kernel for each of these, where XLA runs a loop of small steps.
_FACTORIZATIONS = ("cholesky", "eigh", "qr", "svd")
# Both forms run these as loops. The figure is the number of ops for each column.
_LOOPS = {"lu": 50, "lu_pivots_to_permutation": 20, "geqrf": 50, "eig": 500}


def seconds(graph: Graph, runtime: Runtime, variables: Mapping[str, int]) -> float:
    """`variables` has the value of each dimension variable."""
    return runtime.call + _Estimate(runtime, variables).of_graph(graph)


class _Estimate:
    def __init__(self, runtime: Runtime, variables: Mapping[str, int]) -> None:
        self._runtime, self._variables = runtime, variables

    def of_graph(self, graph: Graph) -> float:
        return sum(self._runtime.op + self._of_node(node) for node in graph.nodes)

    def _of_node(self, node: Node) -> float:
        runtime = self._runtime
        bodies = list(map(self.of_graph, node.bodies))
        if node.op == "cond":
            return runtime.step + sum(bodies) / len(bodies)
        if bodies:
            return self._size(node.params.get("length", _UNKNOWN_STEPS)) * (
                runtime.step + sum(bodies)
            )
        if node.op == "reshape" or not node.outputs:
            return 0
        if (multiplying := self._multiplying(node)) is not None:
            return runtime.product + multiplying
        if node.op in (*_FACTORIZATIONS, *_LOOPS, "triangular_solve"):
            return self._by_columns(node)
        fusible = is_elementwise(node.op) or node.op == "fused.bias_add"
        cost = runtime.fusible_element if fusible else runtime.other_element
        return self._elements(node.outputs[0]) * cost

    def _by_columns(self, node: Node) -> float:
        runtime, columns = self._runtime, self._size(node.inputs[0].shape[-1])
        terms = self._elements(node.inputs[0]) * columns
        if ops := _LOOPS.get(node.op):
            steps = columns * (runtime.step + ops * runtime.op)
            return steps + terms * runtime.other_element * ops / 10  # most ops are on one row
        if node.op == "triangular_solve":
            if runtime is XLA:
                return columns * 1e-6 + terms * 0.2e-9
            return 5e-6 + terms * 0.1e-9
        return (5e-6 + terms * 1e-9) * (30 if runtime is XLA else 1)

    def _multiplying(self, node: Node) -> float | None:
        """The time for a product or a convolution, or None if the node is neither."""
        results, is_xla = self._elements(node.outputs[0]), self._runtime is XLA
        if node.op in ("xla.matrix_vector", "dot_general"):
            x, w = node.inputs
            summed = node.params["dimension_numbers"][0][0] if node.primitive else [1]
            time = results * self._size(*(x.shape[axis] for axis in summed)) * _MULTIPLY_ADD
            reading = self._elements(w) * 0.1e-9
            if is_xla and node.primitive and matrix_vector.reads_transposed_at_one_row(node):
                reading *= 8
            return max(time, reading)
        if node.op == "fused.int8_dot":
            x, w, _ = node.inputs
            time = results * self._size(x.shape[1]) * _MULTIPLY_ADD
            if is_xla:
                return time + self._elements(w) * _PACKING
            # Plain ops widen the weights, and make several passes over the rows and the sums.
            passes = 4 * self._elements(x) + 2 * results
            return time + self._elements(w) * _WIDENING + passes * PLAIN.fusible_element
        if node.op == "conv_general_dilated":
            kernel, params = node.inputs[1], node.params
            outputs = self._size(kernel.shape[params["dimension_numbers"].rhs_spec[0]])
            terms = results * self._elements(kernel) / max(outputs, 1)
            if params["feature_group_count"] > 1:
                return terms * _DEPTHWISE_MULTIPLY_ADD * (10 if is_xla else 1)
            # XLA multiplies the zeros that a transposed convolution puts between its inputs too.
            return terms * _MULTIPLY_ADD / (1 if is_xla else math.prod(params["lhs_dilation"]))
        if node.op == "xla.phases":
            x, kernel = node.inputs
            return self._size(*x.shape[:-1]) * self._elements(kernel) * _MULTIPLY_ADD
        if node.op in ("xla.depthwise", "xla.winograd"):
            terms = results * self._size(*node.inputs[1].shape[:-1])
            if node.op == "xla.depthwise":
                return terms * _DEPTHWISE_MULTIPLY_ADD
            is_tiled = self._size(*node.output.shape[:-1]) >= 4 * winograd.fewest_tiles(
                node.inputs[1]
            )
            return terms * _MULTIPLY_ADD * (0.7 if is_tiled else 1)
        return None

    def _elements(self, value: Value) -> int:
        return self._size(*getattr(value.aval, "shape", ()))

    def _size(self, *dims: Dim) -> int:
        return math.prod(max(0, size_given(dim, self._variables)) for dim in dims)
