"""What the tensors of a float model hold while it answers the examples.

The model is given ops that keep running totals in variables. So every step of a loop counts, and
no tensor is held longer than it would be anyway.
"""

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from ....runtime.litert import LiteRtEngine
from ....store.records import Case
from ..flatbuffer import Model, write_model
from .graph import Graph, add_output, editable, graphs, options
from .network import Layer, Network, Place

_START, _READ = "start calibration", "read calibration"


@dataclasses.dataclass
class Calibration:
    """A tensor that no example reached, or that held an infinity, has no range."""

    ranges: dict[Place, tuple[float, float]]  # each includes zero
    means: dict[Layer, np.ndarray]  # of each input channel
    rows: dict[Layer, float]  # how many vectors of channels it read

    def products(self, layer: Layer) -> float:
        """About how many multiplications the layer did."""
        rows = self.rows[layer]
        if layer.kind in ("CONV_2D", "DEPTHWISE_CONV_2D"):
            rows /= layer.op.builtinOptions.strideH * layer.op.builtinOptions.strideW
        return rows * layer.weight.value.size


def calibrate(network: Network, tensors: Iterable[Place], cases: Iterable[Case]) -> Calibration:
    """Measures the ranges of `tensors`, and the inputs of every layer."""
    model = editable(network.model)
    edited, starts = graphs(model), dict[str, np.ndarray]()
    ranged = {f"range {place}": place for place in tensors}
    summed = {f"sums {place}": layer for place, layer in network.layers.items()}
    watchers: dict[Place, list[str]] = {}
    for name, place in ranged.items():
        starts[name] = np.zeros(2, np.float32)
        watchers.setdefault(place, []).append(name)
    for name, layer in summed.items():
        starts[name] = np.zeros(layer.input_channels + 2, np.float32)
        watchers.setdefault(layer.input, []).append(name)
    for graph in edited:
        for tensor in _as_they_appear(graph):
            for name in watchers.get((graph.index, tensor), ()):
                if name in ranged:
                    _accumulate(graph, name, "MAXIMUM", _extremes(graph, tensor))
                else:
                    channels = summed[name].input_channels
                    _accumulate(graph, name, "ADD", _sums(graph, tensor, channels))
    _add_signatures(model, starts)

    engine = LiteRtEngine(write_model(model))
    engine(_START, {})
    for case in cases:
        engine(case.signature, case.inputs)
    totals = engine(_READ, {})

    calibration = Calibration({}, {}, {})
    for name, place in ranged.items():
        below, above = map(float, totals[name])
        if 0 < below + above < np.finfo(np.float32).max:
            calibration.ranges[place] = -below, above
    for name, layer in summed.items():
        sums, rows = totals[name][:-2], float(totals[name][-2])
        calibration.rows[layer] = rows
        if rows and np.isfinite(sums).all():
            calibration.means[layer] = sums / rows
    return calibration


def _as_they_appear(graph: Graph) -> Iterator[int]:
    """Each tensor, at the moment when an op that is appended would run right after it is made."""
    ops = list(graph.ops)
    graph.ops.clear()
    yield from graph.table.inputs
    for op in ops:
        graph.ops.append(op)
        yield from op.outputs


def _extremes(graph: Graph, tensor: int) -> int:
    """[-min, max]"""
    flat = graph.add_reshape(tensor, [-1])
    least, most = (_reduce(graph, kind, flat, [1]) for kind in ("REDUCE_MIN", "REDUCE_MAX"))
    below = graph.add_op("NEG", [least], graph.add_tensor(np.float32, [1]))
    return _join(graph, below, most)


def _sums(graph: Graph, tensor: int, channels: int) -> int:
    """[the sum of each channel..., rows, channels]"""
    rows = graph.add_reshape(tensor, [-1, channels])
    shape, as_int32 = graph.add_tensor(np.int32, [2]), options("ShapeOptions")
    as_int32.outType = graph.tensors[shape].type
    graph.add_op("SHAPE", [rows], shape, as_int32)
    sizes = graph.add_op("CAST", [shape], graph.add_tensor(np.float32, [2]))
    return _join(graph, _reduce(graph, "SUM", rows, [channels]), sizes)


def _reduce(graph: Graph, kind: str, tensor: int, shape: list[int]) -> int:
    """Along the first axis, to a vector."""
    axes = graph.add_constant(np.zeros(1, np.int32))
    settings = options("ReducerOptions", keepDims=len(graph.tensors[tensor].shape) == 1)
    return graph.add_op(kind, [tensor, axes], graph.add_tensor(np.float32, shape), settings)


def _join(graph: Graph, *vectors: int) -> int:
    joined = graph.add_tensor(np.float32, [sum(graph.tensors[v].shape[0] for v in vectors)])
    return graph.add_op("CONCATENATION", vectors, joined, options("ConcatenationOptions"))


def _handle(graph: Graph, name: str) -> int:
    settings = options("VarHandleOptions", container="calibration", sharedName=name)
    return graph.add_op("VAR_HANDLE", [], graph.add_tensor("RESOURCE"), settings)


def _accumulate(graph: Graph, name: str, kind: str, vector: int) -> None:
    handle = _handle(graph, name)
    before = graph.add_op("READ_VARIABLE", [handle], graph.add_like(vector, np.float32))
    settings = options("AddOptions") if kind == "ADD" else None
    after = graph.add_op(kind, [before, vector], graph.add_like(vector, np.float32), settings)
    graph.add_op("ASSIGN_VARIABLE", [handle, after], None)


def _add_signatures(model: Model, starts: dict[str, np.ndarray]) -> None:
    for key in (_START, _READ):
        index = len(model.subgraphs)
        signature = options("SignatureDef", signatureKey=key, subgraphIndex=index, inputs=[])
        table = options("SubGraph", name=key, tensors=[], operators=[], inputs=[], outputs=[])
        model.signatureDefs.append(signature)
        model.subgraphs.append(table)
        graph = Graph(model, index)
        for name, start in starts.items():
            handle = _handle(graph, name)
            if key == _START:
                graph.add_op("ASSIGN_VARIABLE", [handle, graph.add_constant(start)], None)
            total = graph.add_tensor(np.float32, start.shape)
            add_output(model, signature, name, graph.add_op("READ_VARIABLE", [handle], total))
