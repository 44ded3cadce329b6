"""The model that a plan describes. Inputs, outputs and state stay float32."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..flatbuffer import Model, schema
from ..tables import ABSENT, Op
from .graph import Graph, drop_unused, editable, graphs, options
from .network import Layer, Network, Place, Weight
from .plan import COMBINERS, MOVERS, Grid, Plan, can_be_integer, data_operands
from .rounding import Rounded, as_float16, corrected_bias, round_weight

# The versions of each layer that take int8, int16, and floats with int8 weights.
_VERSIONS = {
    "CONV_2D": (3, 4, 5),
    "DEPTHWISE_CONV_2D": (3, 5, 6),
    "FULLY_CONNECTED": (5, 7, 12),
    "TRANSPOSE_CONV": (3, 3, 3),
}
_LOOKUPS = {"GATHER": 2, "GATHER_ND": 1, "SLICE": 2}  # and their versions for int8
_PER_CHANNEL_DEQUANTIZE, _FLOAT16_DEQUANTIZE = 5, 3


class Rewriter:
    """Rounds each weight once, however many plans are tried."""

    def __init__(
        self, network: Network, grids: dict[Place, Grid], means: Mapping[Layer, np.ndarray]
    ) -> None:
        self.network, self.grids, self._means = network, grids, means
        self.rounded = functools.cache(self._rounded)
        self.bias = functools.cache(self._bias)
        self.halves = functools.cache(as_float16)

    def rewrite(self, plan: Plan) -> Model:
        model = editable(self.network.model)
        for graph in graphs(model):
            _GraphRewriter(self, plan, graph).run()
        drop_unused(model)
        return model

    def _rounded(self, weight: Weight) -> Rounded:
        """The bias has the scale of the products, and must fit in an int32 beside them."""
        least = np.zeros(math.prod(weight.scale_shape))
        for place in weight.readers:
            layer = self.network.layers.get(place)
            if layer and layer.weight is weight and can_be_integer(layer, self.grids):
                least = np.maximum(least, abs(layer.bias) / self.grids[layer.input].scale / 2**30)
        return round_weight(weight, least)

    def _bias(self, layer: Layer) -> np.ndarray:
        return corrected_bias(layer, self.rounded(layer.weight), self._means.get(layer))


class _GraphRewriter:
    """Goes through the ops in order, and converts a tensor when an op needs its other form."""

    def __init__(self, rewriter: Rewriter, plan: Plan, graph: Graph) -> None:
        self._rewriter, self._plan, self._graph = rewriter, plan, graph
        self._integers: dict[int, tuple[int, Grid]] = {}  # by the float tensor
        self._floats: dict[int, int] = {}  # what stands for a float tensor
        self._only_integer: set[int] = set()

    def run(self) -> None:
        graph, ops = self._graph, list(self._graph.ops)
        graph.ops.clear()
        for position, op in enumerate(ops):
            layer = self._rewriter.network.layers.get((graph.index, position))
            if (graph.index, position) in self._plan.integer:
                if layer:
                    self._integer_layer(layer, op)
                else:
                    self._integer_op(op)
            elif layer and layer.weight in self._plan.rounded:
                self._float_layer(layer, op)
            elif not self._looks_up_integers(op):
                op.inputs = list(map(self._float, op.inputs))
                graph.ops.append(op)
        outputs = {tensor: self._float(tensor) for tensor in graph.table.outputs}
        graph.table.outputs = [outputs[tensor] for tensor in graph.table.outputs]
        for signature in graph.model.signatureDefs:
            if signature.subgraphIndex == graph.index:
                for entry in signature.outputs or ():
                    entry.tensorIndex = outputs[entry.tensorIndex]

    def _float(self, tensor: int) -> int:
        if tensor not in self._floats:
            self._floats[tensor] = self._widen(tensor)
        return self._floats[tensor]

    def _widen(self, tensor: int) -> int:
        graph, place = self._graph, (self._graph.index, tensor)
        weight = self._rewriter.network.constants.get(place)
        if weight and (weight in self._plan.rounded or weight in self._plan.halved):
            return self._widen_weight(weight, tensor)
        if tensor not in self._only_integer and place not in self._plan.disturbed:
            return tensor
        integers, grid = self._integer(tensor)
        output = graph.add_like(tensor, np.float32)
        return graph.add_op("DEQUANTIZE", [integers], output, version=2 + (grid.dtype is np.int16))

    def _widen_weight(self, weight: Weight, tensor: int) -> int:
        """LiteRT does this once, when it loads the model."""
        graph = self._graph
        shape = list(graph.tensors[tensor].shape)
        halves = self._rewriter.halves(weight) if weight in self._plan.halved else None
        if halves is None:
            stored, version = self._integer_weight(weight), _PER_CHANNEL_DEQUANTIZE
        else:
            stored, version = graph.add_constant(halves), _FLOAT16_DEQUANTIZE
            graph.tensors[stored].shape = shape
        floats = graph.add_tensor(np.float32, graph.tensors[stored].shape)
        graph.add_op("DEQUANTIZE", [stored], floats, version=version)
        if list(graph.tensors[stored].shape) == shape:
            return floats
        return graph.add_reshape(floats, shape)

    def _integer_weight(self, weight: Weight) -> int:
        integers, scales = self._rewriter.rounded(weight)
        axis = 3 if weight.kind == "DEPTHWISE_CONV_2D" else 0
        tensor = self._graph.add_constant(integers, _quantization(scales.ravel(), axis=axis))
        if not weight.kind:  # The file has scales along one axis only.
            self._graph.tensors[tensor].shape = [scales.size, integers.shape[-1]]
        return tensor

    def _looks_up_integers(self, op: Op) -> bool:
        """Takes rows of a table and of its scales, so that only those rows are widened."""
        graph, kind = self._graph, self._graph.kind(op)
        if kind not in _LOOKUPS:
            return False
        table, *indices = op.inputs
        weight = self._rewriter.network.constants.get((graph.index, table))
        if not weight or weight not in self._plan.rounded:
            return False
        integers, scales = self._rewriter.rounded(weight)
        shape = tuple(graph.tensors[table].shape)
        if (*shape[:-1], 1) != scales.shape or not _takes_whole_rows(graph, op):
            return False
        (output,) = op.outputs
        rows, row_scales = graph.add_like(output, np.int8), graph.add_like(output, np.float32)
        entry = graph.tensors[row_scales]
        entry.shape = _with_last_of_one(entry.shape)
        if entry.shapeSignature is not None:
            entry.shapeSignature = _with_last_of_one(entry.shapeSignature)
        graph.add_like_op(op, [graph.add_constant(integers), *indices], rows, _LOOKUPS[kind])
        if kind == "SLICE":
            indices[1] = graph.add_constant(_with_last_of_one(graph.value(indices[1])))
        graph.add_like_op(op, [graph.add_constant(scales), *indices], row_scales)
        floats = graph.add_op("CAST", [rows], graph.add_like(output, np.float32))
        graph.add_op("MUL", [floats, row_scales], output, options("MulOptions"))
        return True

    def _float_layer(self, layer: Layer, op: Op) -> None:
        graph, is_dynamic = self._graph, layer in self._plan.dynamic
        data = self._float(layer.input[1])
        weight = self._integer_weight(layer.weight) if is_dynamic else self._float(op.inputs[1])
        bias = self._rewriter.bias(layer)
        has_bias = bias.any() or layer.kind != "FULLY_CONNECTED"  # the others need one
        inputs = layer.operands(data, weight, graph.add_constant(bias) if has_bias else ABSENT)
        version = _VERSIONS[layer.kind][2] if is_dynamic else 1
        added = graph.add_like_op(op, inputs, op.outputs[0], version)
        if is_dynamic and layer.kind == "FULLY_CONNECTED":
            added.builtinOptions.asymmetricQuantizeInputs = True

    def _integer(self, tensor: int) -> tuple[int, Grid]:
        if tensor not in self._integers:
            grid = self._rewriter.grids[self._graph.index, tensor]
            self._integers[tensor] = self._quantize(tensor, grid), grid
        return self._integers[tensor]

    def _quantize(self, tensor: int, grid: Grid) -> int:
        output = self._graph.add_like(tensor, grid.dtype, _quantization([grid.scale], grid.zero))
        return self._graph.add_op(
            "QUANTIZE", [tensor], output, version=1 + (grid.dtype is np.int16)
        )

    def _integer_output(self, op: Op, grid: Grid) -> int:
        (tensor,) = op.outputs
        output = self._graph.add_like(tensor, grid.dtype, _quantization([grid.scale], grid.zero))
        self._integers[tensor] = output, grid
        self._only_integer.add(tensor)
        return output

    def _integer_layer(self, layer: Layer, op: Op) -> None:
        graph = self._graph
        data, grid = self._integer(layer.input[1])
        is_wide = grid.dtype is np.int16
        scales = self._rewriter.rounded(layer.weight).scales.ravel() * np.float32(grid.scale)
        bias = np.rint(self._rewriter.bias(layer) / scales.astype(np.float64))
        if is_wide:
            bias = bias.astype(np.int64)
        else:
            bias = np.clip(bias, 1 - 2**31, 2**31 - 1).astype(np.int32)
        weight = self._integer_weight(layer.weight)
        inputs = layer.operands(data, weight, graph.add_constant(bias, _quantization(scales)))
        output = self._integer_output(op, self._rewriter.grids[layer.output])
        graph.add_like_op(op, inputs, output, _VERSIONS[layer.kind][is_wide])

    def _integer_op(self, op: Op) -> None:
        graph, kind = self._graph, self._graph.kind(op)
        operands = list(map(self._integer, data_operands(graph, op)))
        if kind in MOVERS:
            grid = operands[0][1]
        else:
            grid = self._rewriter.grids[graph.index, op.outputs[0]]
        inputs = [tensor for tensor, _ in operands] + op.inputs[len(operands) :]
        if kind == "CONCATENATION":
            inputs = [t if own == grid else self._quantize(t, grid) for t, own in operands]
        if kind == "PADV2":
            least = np.array(np.iinfo(grid.dtype).min, grid.dtype)
            inputs[2] = graph.add_constant(least, _quantization([grid.scale], grid.zero))
        version = (MOVERS | COMBINERS)[kind][grid.dtype is np.int16]
        added = graph.add_like_op(op, inputs, self._integer_output(op, grid), version)
        if kind == "ADD":
            added.builtinOptions.potScaleInt16 = False


def _takes_whole_rows(graph: Graph, op: Op) -> bool:
    kind, shape = graph.kind(op), graph.tensors[op.inputs[0]].shape
    if kind == "GATHER":
        return op.builtinOptions.axis % len(shape) < len(shape) - 1
    if kind == "GATHER_ND":
        return graph.tensors[op.inputs[1]].shape[-1] < len(shape)
    sizes = graph.value(op.inputs[2])
    return sizes is not None and sizes[-1] == shape[-1]


def _with_last_of_one(sizes: Any) -> np.ndarray:
    return np.array([*sizes[:-1], 1], np.int32)


def _quantization(scales: Any, zero: int = 0, axis: int = 0) -> Any:
    parameters = schema().QuantizationParametersT()
    parameters.scale = np.asarray(scales, np.float32)
    parameters.zeroPoint = np.full(len(scales), zero, np.int64)
    parameters.quantizedDimension = axis
    return parameters
