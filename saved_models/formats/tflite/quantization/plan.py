"""Which weights, layers and tensors become integers.

Only layers start integer arithmetic. It carries on through the few ops below, where all of their
operands are integers already and another layer follows. So a mask, a softmax or a norm always
computes in float32, and no range has to cover its values.
"""

import dataclasses
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from ....verify.accuracy import masking_values
from ..tables import Op
from .calibration import Calibration
from .graph import Graph
from .network import Layer, Network, Place, Weight

# Each op with the versions of it that take int8 and int16. These keep their operand's scale.
MOVERS = {
    "AVERAGE_POOL_2D": (2, 3),
    "EXPAND_DIMS": (1, 1),
    "MAX_POOL_2D": (2, 3),
    "PAD": (2, 3),
    "PADV2": (2, 3),
    "RESHAPE": (1, 1),
    "RESIZE_NEAREST_NEIGHBOR": (2, 4),
    "SQUEEZE": (1, 1),
    "TRANSPOSE": (2, 5),
}
# These have a range of their own.
COMBINERS = {"ADD": (2, 4), "CONCATENATION": (2, 3), "MEAN": (2, 3), "RELU": (2, 3)}

# Kernels refuse to rescale by much more than this.
_WIDEST_RATIO = 100
# The fewer values the examples gave a tensor, the likelier other inputs are to exceed them.
_FEW_VALUES, _HEADROOM, _INT16_HEADROOM = 100_000, 1.2, 2.0


class Grid(NamedTuple):
    """A tensor's value is `scale * (integer - zero)`."""

    scale: float
    zero: int
    dtype: type[np.signedinteger]


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    rounded: Collection[Weight] = ()  # stored in int8
    halved: Collection[Weight] = ()  # stored in float16
    dynamic: Collection[Layer] = ()  # which round their inputs by the range of each call
    integer: Collection[Place] = ()  # the ops that read and write integers
    disturbed: Collection[Place] = ()  # tensors that are rounded and widened again, as a trial


def data_operands(graph: Graph, op: Op) -> list[int]:
    return op.inputs if graph.kind(op) in ("ADD", "CONCATENATION") else op.inputs[:1]


def possible_integers(network: Network) -> list[Place]:
    """The tensors that some plan may hold as integers."""
    tensors = {place for layer in network.layers.values() for place in (layer.input, layer.output)}
    for graph in network.graphs:
        for op in graph.ops:
            if _can_carry(graph, op) and _operands(graph, op) <= tensors:
                tensors.add((graph.index, op.outputs[0]))
    return sorted(tensors)


def choose_grids(
    network: Network, calibration: Calibration, dtype: type[np.signedinteger]
) -> dict[Place, Grid]:
    plentiful = set()
    for layer, rows in calibration.rows.items():
        if rows * layer.input_channels >= _FEW_VALUES:
            plentiful |= {layer.input, layer.output}
    grids = {}
    for place, (low, high) in calibration.ranges.items():
        if dtype is np.int16:  # which is symmetric, and has bits to spare
            grids[place] = Grid(_INT16_HEADROOM * max(-low, high) / 32767, 0, dtype)
        else:
            scale = (high - low) / 255 * (1 if place in plentiful else _HEADROOM)
            grids[place] = Grid(scale, round(255 * -low / (high - low)) - 128, dtype)
    return {place: grid for place, grid in grids.items() if grid.scale > 1e-20}


def can_be_integer(layer: Layer, grids: dict[Place, Grid]) -> bool:
    if layer.input not in grids or layer.output not in grids:
        return False
    bias, value = layer.bias, layer.weight.value
    if not np.isfinite(bias).all() or masking_values(bias).any():  # a mask that was folded in
        return False
    step = grids[layer.input].scale * max(value.max(), -value.min()) / 127
    return 1e-9 < max(step, abs(bias).max() / 2**30) / grids[layer.output].scale < _WIDEST_RATIO


def can_be_dynamic(layer: Layer) -> bool:
    """Whether LiteRT has a fast kernel that rounds the layer's input as it runs."""
    is_grouped = layer.input_channels != layer.weight.value.shape[-1]
    is_dense = layer.kind in ("FULLY_CONNECTED", "CONV_2D") and not is_grouped
    return is_dense and not layer.weight.is_small


def integer_ops(
    network: Network, layers: Collection[Layer], grids: dict[Place, Grid]
) -> set[Place]:
    """These layers, and the ops between them whose tensors have `grids`."""
    chosen = {(layer.graph.index, layer.position) for layer in layers}
    tensors = {place for layer in layers for place in (layer.input, layer.output)}
    for graph in network.graphs:
        between = []
        for position, op in enumerate(graph.ops):
            if (
                _can_carry(graph, op)
                and _operands(graph, op) <= tensors
                and _fits(graph, op, grids)
            ):
                between.append(position)
                tensors.add((graph.index, op.outputs[0]))
        for position in reversed(between):
            readers = graph.readers[graph.ops[position].outputs[0]]
            if any((graph.index, reader) in chosen for reader in readers):
                chosen.add((graph.index, position))
    return chosen


def rounded_tensors(network: Network, ops: Collection[Place]) -> Iterator[Place]:
    """The tensors at which these integer ops lose precision."""
    moved = set[Place]()
    for index, position in sorted(ops):
        graph, layer = network.graphs[index], network.layers.get((index, position))
        op = graph.ops[position]
        yield from sorted(({layer.input} if layer else _operands(graph, op)) - moved)
        if graph.kind(op) in MOVERS:
            moved.add((index, op.outputs[0]))
        else:
            yield index, op.outputs[0]


def last_layers(network: Network) -> set[Layer]:
    """The dense layers that follow other layers, and that none follows."""
    last = set()
    for graph in network.graphs:
        layers = [layer for layer in network.layers.values() if layer.graph is graph]
        feeding = {layer.input[1] for layer in layers}
        for op in reversed(graph.ops):
            if feeding.intersection(op.outputs):
                feeding.update(op.inputs)
        if any(layer.output[1] in feeding for layer in layers):
            last |= {layer for layer in layers if layer.output[1] not in feeding}
    return {layer for layer in last if layer.kind == "FULLY_CONNECTED"}


def _operands(graph: Graph, op: Op) -> set[Place]:
    return {(graph.index, tensor) for tensor in data_operands(graph, op)}


def _can_carry(graph: Graph, op: Op) -> bool:
    kind = graph.kind(op)
    if (kind not in MOVERS and kind not in COMBINERS) or not graph.is_float(op.outputs[0]):
        return False
    if any(len(graph.tensors[t].shape) > 4 for t in (op.inputs[0], op.outputs[0])):
        return False
    return kind != "PADV2" or _pads_for_max_pool(graph, op)


def _pads_for_max_pool(graph: Graph, op: Op) -> bool:
    """Whether the padding never wins a window, so that the least integer can stand for it."""
    widths, value = graph.value(op.inputs[1]), graph.value(op.inputs[2])
    if widths is None or value is None or value.item() > np.finfo(np.float32).min:
        return False
    pools = [graph.ops[position] for position in graph.readers[op.outputs[0]]]
    if op.outputs[0] in graph.table.outputs or {graph.kind(p) for p in pools} != {"MAX_POOL_2D"}:
        return False
    windows = [(1, p.builtinOptions.filterHeight, p.builtinOptions.filterWidth, 1) for p in pools]
    return bool((widths.max(1) < windows).all())


def _fits(graph: Graph, op: Op, grids: dict[Place, Grid]) -> bool:
    if graph.kind(op) in MOVERS:
        return True
    output = grids.get((graph.index, op.outputs[0]))
    operands = [grids.get(place) for place in _operands(graph, op)]
    return output is not None and all(
        grid is not None and 1 / _WIDEST_RATIO < grid.scale / output.scale < _WIDEST_RATIO
        for grid in operands
    )
