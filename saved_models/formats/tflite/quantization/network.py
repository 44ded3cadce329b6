"""The weights of a float model, and the layers that multiply by them.

A constant is a weight only if it reaches a product or is looked up by row. So an added or selected
mask, a pool's padding and an epsilon are never rounded, whatever their values.
"""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from ....verify.accuracy import masking_values
from ..flatbuffer import Model
from ..tables import ABSENT, Op
from .graph import Graph, editable, graphs

type Place = tuple[int, int]  # a subgraph, and a tensor or an op in it

# A smaller weight is rounded only so that its layer can compute in integers.
FEWEST_ELEMENTS = 1024
_SHORTEST_ROW = 8  # since each has a scale of its own

# Where each kind of layer takes its data and its bias. The weight is always at 1.
_LAYERS = {
    "CONV_2D": (0, 2),
    "DEPTHWISE_CONV_2D": (0, 2),
    "FULLY_CONNECTED": (0, 2),
    "TRANSPOSE_CONV": (2, 3),
}
_PRODUCTS = {*_LAYERS, "BATCH_MATMUL", "CONV_3D", "CONV_3D_TRANSPOSE"}
_LOOKUPS = {"GATHER", "GATHER_ND", "EMBEDDING_LOOKUP"}
_REARRANGEMENTS = {
    *("BROADCAST_TO", "CONCATENATION", "EXPAND_DIMS", "RESHAPE", "REVERSE_V2", "SLICE", "SPLIT"),
    *("SPLIT_V", "SQUEEZE", "STRIDED_SLICE", "TRANSPOSE", "UNPACK"),
}


@dataclasses.dataclass(eq=False)
class Weight:
    """One buffer, which tensors of several subgraphs may read."""

    value: np.ndarray
    readers: list[Place]  # ops
    kind: str = ""  # of its layers, if it has any

    @property
    def scale_shape(self) -> tuple[int, ...]:
        """A layer has a scale for each output channel, and any other weight for each row."""
        *leading, last = self.value.shape
        if self.kind == "DEPTHWISE_CONV_2D":
            return (*[1] * len(leading), last)
        if self.kind:
            return (leading[0], *[1] * len(leading))
        return (*leading, 1)

    @property
    def is_small(self) -> bool:
        return self.value.size < FEWEST_ELEMENTS


@dataclasses.dataclass(eq=False)
class Layer:
    """A convolution or a dense layer whose weight and bias are constants."""

    graph: Graph
    position: int
    weight: Weight

    @property
    def op(self) -> Op:
        return self.graph.ops[self.position]

    @property
    def kind(self) -> str:
        return self.weight.kind

    @property
    def input(self) -> Place:
        return self.graph.index, self.op.inputs[_LAYERS[self.kind][0]]

    @property
    def output(self) -> Place:
        return self.graph.index, self.op.outputs[0]

    @property
    def bias(self) -> np.ndarray:
        bias = self.graph.value(_bias(self.kind, self.op))
        return np.zeros(math.prod(self.weight.scale_shape), np.float32) if bias is None else bias

    @property
    def input_channels(self) -> int:
        if self.kind == "FULLY_CONNECTED":  # which flattens its input by itself
            return self.weight.value.shape[-1]
        return int(self.graph.tensors[self.input[1]].shape[-1])

    def operands(self, data: int, weight: int, bias: int) -> list[int]:
        if self.kind == "TRANSPOSE_CONV":
            return [self.op.inputs[0], weight, data, bias]
        return [data, weight, bias]


class Network:
    """`any_constant` counts large constants as weights wherever they are used."""

    def __init__(self, model: Model, any_constant: bool = False) -> None:
        self.model = editable(model)
        self.graphs = graphs(self.model)
        self.weights: list[Weight] = []
        self.layers: dict[Place, Layer] = {}  # by op
        self.constants: dict[Place, Weight] = {}  # by tensor
        by_buffer: dict[int, list[tuple[Graph, int]]] = {}
        for graph in self.graphs:
            for tensor in list(graph.readers):
                if graph.is_float(tensor) and graph.value(tensor) is not None:
                    by_buffer.setdefault(graph.tensors[tensor].buffer, []).append((graph, tensor))
        for tensors in by_buffer.values():
            self._add(tensors, any_constant)
        self.layers = dict(sorted(self.layers.items()))

    def _add(self, tensors: list[tuple[Graph, int]], any_constant: bool) -> None:
        ops = [(g, position, t) for g, t in tensors for position in g.readers[t]]
        kinds = {kind for graph, tensor in tensors for kind in self._destinations(graph, tensor)}
        if "ASSIGN_VARIABLE" in kinds or any(t in g.table.outputs for g, t in tensors):
            return
        layers = [(g, position, t) for g, position, t in ops if _is_layer(g, g.ops[position], t)]
        graph, position, tensor = (layers or ops)[0]
        value = graph.value(tensor)
        assert value is not None
        is_matrix = value.ndim > 1 and value.shape[-1] >= _SHORTEST_ROW
        is_used = (is_matrix and kinds & (_PRODUCTS | _LOOKUPS)) or any_constant
        if not layers and not (is_used and value.size >= FEWEST_ELEMENTS):
            return
        if _has_masks(value):
            return
        weight = Weight(value, [(g.index, position) for g, position, _ in ops])
        if layers:
            weight.kind = graph.kind(graph.ops[position])
        self.weights.append(weight)
        self.constants |= {(g.index, t): weight for g, t in tensors}
        for g, position, t in layers:  # Any other reads the weight as floats.
            if (g.kind(g.ops[position]), tuple(g.tensors[t].shape)) == (weight.kind, value.shape):
                self.layers[g.index, position] = Layer(g, position, weight)

    def _destinations(self, graph: Graph, tensor: int) -> Iterator[str]:
        """The kinds of op that read a tensor, past rearrangements and into loops and branches."""
        for position in graph.readers[tensor]:
            op = graph.ops[position]
            kind, operand = graph.kind(op), op.inputs.index(tensor)
            if kind in _REARRANGEMENTS:
                for output in op.outputs:
                    yield from self._destinations(graph, output)
            elif kind == "WHILE":
                body = self.graphs[op.builtinOptions.bodySubgraphIndex]
                yield from self._destinations(body, body.table.inputs[operand])
            elif kind == "IF":
                choice = op.builtinOptions
                for index in (choice.thenSubgraphIndex, choice.elseSubgraphIndex):
                    branch = self.graphs[index]
                    yield from self._destinations(branch, branch.table.inputs[operand - 1])
            else:
                yield kind


def _has_masks(value: np.ndarray) -> bool:
    extremes = np.array([value.min(), value.max()])
    return not np.isfinite(extremes).all() or bool(masking_values(value).any())


def _bias(kind: str, op: Op) -> int:
    position = _LAYERS[kind][1]
    return op.inputs[position] if position < len(op.inputs) else ABSENT


def _is_layer(graph: Graph, op: Op, weight: int) -> bool:
    kind = graph.kind(op)
    if kind not in _LAYERS or op.inputs[1] != weight:
        return False
    data, bias = op.inputs[_LAYERS[kind][0]], _bias(kind, op)
    has_fixed_bias = bias == ABSENT or graph.value(bias) is not None
    return has_fixed_bias and graph.is_float(data) and graph.value(data) is None
