"""Computing half of an array from halves of its operands."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax2tf._base.types import Shape

from ...ir import (
    REDUCTIONS,
    Dim,
    Editor,
    Node,
    Value,
    axis_groups,
    free_axes,
    is_elementwise,
    is_plain,
    is_static,
    plain_slice,
)
from ...ir.cost import size_per_example
from ..layout.lazy_broadcast import unstretched

_ALONG_ROWS = ("fused.softmax", "fused.layer_norm")
_WORTH_HALVING = 2**20  # products for each example; below this, twice the ops cost too much
_PIECES = ("slice", "split", "unstack")


class Cut(NamedTuple):
    """Deals the elements along an axis to two halves in turn, `run` at a time."""

    axis: int
    run: int

    def fits(self, shape: Sequence[Dim]) -> bool:
        return shape[self.axis] % (2 * self.run) == 0

    def halve(self, shape: Sequence[Dim]) -> Shape:
        return tuple(size // 2 if i == self.axis else size for i, size in enumerate(shape))

    def on(self, axis: int) -> Cut:
        return Cut(int(axis), self.run)


def take_half(edit: Editor, x: Value, cut: Cut, half: int) -> Value:
    outer, inner = x.shape[: cut.axis], x.shape[cut.axis + 1 :]
    turns = x.shape[cut.axis] // (2 * cut.run)
    dealt = edit.reshape(x, (math.prod(outer) * turns, 2, cut.run * math.prod(inner)))
    taken = edit.slice(dealt, (0, half, 0), (dealt.shape[0], 1, dealt.shape[2]))
    return edit.reshape(taken, cut.halve(x.shape))


def operand_cuts(y: Value, cut: Cut) -> list[Cut | None] | None:
    """The cuts of y's operands that give this cut of y, if any. None stands for a whole operand."""
    node, axis = y.node, cut.axis
    if node is None or not is_plain(node) or not node.inputs:
        return None
    x, params = node.inputs[0], node.params
    if node.op in _PIECES:
        if not (box := _box(y)):
            return None
        source = cut.on(axis + (node.op == "unstack" and axis >= params["axis"]))
        return [source] if source.fits(box[0]) and source.fits(x.shape) else None
    if len(node.outputs) > 1:
        return None
    if is_elementwise(node.op) or unstretched(y) is not y:
        return [cut if v.ndim and v.shape[axis] != 1 else None for v in node.inputs]
    if node.op in _ALONG_ROWS and axis != y.ndim - 1:
        return [cut, *(None for _ in node.inputs[1:])]
    if node.op in REDUCTIONS:
        return [cut.on(free_axes(x.ndim, params["axes"])[axis])]
    match node.op:
        case "fused.mean":
            return [cut]
        case "fused.bias_add":
            return [cut, cut.on(0) if axis == y.ndim - 1 else None]
        case "concatenate" if all(cut.fits(v.shape) for v in node.inputs):
            return [cut for _ in node.inputs]
        case "transpose":
            return [cut.on(params["permutation"][axis])]
        case "reshape" if regrouped := _before_reshape(cut, x.shape, y.shape):
            return [regrouped]
        case "dot_general":
            return _before_product(cut, node)
        case "conv_general_dilated" if axis == y.ndim - 1 and is_depthwise(node):
            return [cut, cut]
        case "pad" if tuple(params["padding_config"][axis]) == (0, 0, 0):
            return [cut, None]
    return None


def compute_half(edit: Editor, y: Value, cut: Cut, operands: Sequence[Value]) -> Value:
    """Half of y, from operands that are cut as `operand_cuts` says."""
    assert y.node
    shape = cut.halve(y.shape)
    if y.op == "reshape":
        return edit.reshape(operands[0], shape)
    if y.op == "broadcast_in_dim":
        return edit.broadcast(operands[0], shape)
    if y.op in _PIECES:
        box, cuts = _box(y), operand_cuts(y, cut)
        assert box and cuts and cuts[0]
        return edit.reshape(edit.slice(operands[0], *map(cuts[0].halve, box)), shape)
    if y.op == "conv_general_dilated":
        return edit.copy(y.node, operands, shape, feature_group_count=shape[-1])
    return edit.copy(y.node, operands, shape)


def is_worth_halving(input_shape: Sequence[Dim], outputs: int) -> bool:
    """For a layer that maps the last axis of its input to this many outputs."""
    return size_per_example((*input_shape, outputs)) >= _WORTH_HALVING


def is_depthwise(node: Node) -> bool:
    """Whether the node convolves each channel on its own. Expects channels last."""
    if node.op != "conv_general_dilated":
        return False
    return node.params["feature_group_count"] == node.inputs[0].shape[-1] == node.output.shape[-1]


def _box(piece: Value) -> tuple[Sequence[Dim], Sequence[Dim]] | None:
    """Where a piece starts in its source, and its sizes there."""
    assert piece.node
    params, sizes = piece.node.params, list(piece.shape)
    if piece.op == "slice":
        return (params["start_indices"], sizes) if plain_slice(piece) else None
    axis, index = params["axis"], piece.node.outputs.index(piece)
    if piece.op == "unstack":
        sizes.insert(axis, 1)
    start = index if piece.op == "unstack" else sum(params["sizes"][:index])
    return [start if i == axis else 0 for i in range(len(sizes))], sizes


def _before_reshape(cut: Cut, before: Sequence[Dim], after: Sequence[Dim]) -> Cut | None:
    for old, new in axis_groups(before, after) or ():
        run = cut.run * math.prod(after[i] for i in new if i > cut.axis)
        for axis in old if cut.axis in new else ():
            stride = math.prod(before[i] for i in old if i > axis)
            whole_steps = is_static(run, stride) and run % stride == 0
            if whole_steps and (source := Cut(axis, run // stride)).fits(before):
                return source
    return None


def _before_product(cut: Cut, node: Node) -> list[Cut | None]:
    (a, b), (summed, batch) = node.inputs, node.params["dimension_numbers"]
    sources = [
        *zip(*batch),
        *((axis, None) for axis in free_axes(a.ndim, summed[0], batch[0])),
        *((None, axis) for axis in free_axes(b.ndim, summed[1], batch[1])),
    ]
    return [None if axis is None else cut.on(axis) for axis in sources[cut.axis]]
