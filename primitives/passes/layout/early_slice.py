"""f(x)[:, i] -> f(x[:, i]), as far back as nothing else reads the other positions.

A classifier reads one token of its last layer, and a decoder the logits of its last position. The
layer's perceptron, norms and queries are then computed for that token alone. This is sound for
each op that treats the positions along the axis separately, which `_operand_axes` lists.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax import lax

from ...ir import (
    REDUCTIONS,
    Dim,
    Editor,
    Graph,
    Node,
    Value,
    axis_groups,
    free_axes,
    is_elementwise,
    is_plain,
    is_static,
    sweep,
)


class _Demand(NamedTuple):
    """That a value is read only by way of one slice, which cuts this axis of it."""

    cut: Node
    axis: int


@dataclasses.dataclass
class _Plan:
    axis: int  # of the slice's operand
    size: int
    # The nodes to compute narrowly, the last first, each with the axis of its result that is cut.
    steps: list[tuple[Node, int]] = dataclasses.field(default_factory=list)


def slice_early(graph: Graph) -> None:
    plans = {cut: plan for body in graph.nested() for cut, plan in _plans(body).items()}
    plans = {
        cut: plan
        for cut, plan in plans.items()
        if any(node.op == "dot_general" for node, _ in plan.steps)
    }
    if plans:
        sweep(
            graph,
            [lambda edit, node: _narrowed(edit, node, plans[node]) if node in plans else None],
        )


def _plans(graph: Graph) -> dict[Node, _Plan]:
    plans: dict[Node, _Plan] = {}
    demands: dict[Value, _Demand | None] = dict.fromkeys(graph.outputs)

    def ask(value: Value, demand: _Demand | None) -> None:
        demands[value] = demand if demands.get(value, demand) == demand else None

    for node in reversed(graph.nodes):
        wanted: list[_Demand | None] = []
        demand = demands.get(node.output) if len(node.outputs) == 1 and is_plain(node) else None
        if demand and (axes := _operand_axes(node, demand.axis)):
            plans[demand.cut].steps.append((node, demand.axis))
            wanted = [None if axis is None else _Demand(demand.cut, axis) for axis in axes]
        elif plan := _plan_for(node):
            plans[node] = plan
            wanted = [_Demand(node, plan.axis)]
        for position, value in enumerate(node.reads()):
            ask(value, wanted[position] if position < len(wanted) else None)
    return plans


def _plan_for(node: Node) -> _Plan | None:
    """An empty plan, if the node keeps a small part of one axis and all of the others."""
    if node.op not in ("slice", "dynamic_slice", "gather") or not is_plain(node):
        return None
    shape, params = node.inputs[0].shape, node.params
    sizes = params.get("slice_sizes", node.output.shape)
    axes = [axis for axis, size in enumerate(shape) if sizes[axis] != size]
    if len(axes) != 1 or set(params.get("strides") or [1]) != {1}:
        return None
    (axis,) = axes
    if node.op == "gather":
        numbers = params["dimension_numbers"]
        fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        if fills or node.inputs[1].shape != (1,) or tuple(numbers.start_index_map) != (axis,):
            return None
    size = sizes[axis]
    is_small = is_static(size) and 0 < 2 * size <= (shape[axis] if is_static(shape[axis]) else 2)
    return _Plan(axis, size) if is_small else None


def _operand_axes(node: Node, axis: int) -> Sequence[int | None] | None:
    """For each operand, its axis that becomes this one of the result, if it has one."""
    if not node.inputs:
        return None
    x, params, length = node.inputs[0], node.params, node.output.shape[axis]

    def own(value: Value, axis: int) -> int | None:
        return axis if value.ndim and value.shape[axis] == length else None

    if is_elementwise(node.op):
        return [own(value, axis) for value in node.inputs]
    if node.op == "concatenate" and params["dimension"] != axis:
        return [axis] * len(node.inputs)
    if node.op == "transpose":
        return [params["permutation"][axis]]
    if node.op in REDUCTIONS:
        return [free_axes(x.ndim, params["axes"])[axis]]
    if node.op == "broadcast_in_dim":
        placed = list(params["broadcast_dimensions"])
        return [own(x, placed.index(axis)) if axis in placed else None]
    if node.op == "reshape" and params["dimensions"] is None:
        groups = axis_groups(x.shape, node.output.shape) or []
        return next((old for old, new in groups if new == [axis] and len(old) == 1), None)
    if node.op == "dot_general":
        contracted, batch = params["dimension_numbers"]
        left, right = (
            free_axes(value.ndim, contracted[side], batch[side])
            for side, value in enumerate(node.inputs)
        )
        return [*zip(*batch), *((i, None) for i in left), *((None, i) for i in right)][axis]
    return None


def _narrowed(edit: Editor, cut: Node, plan: _Plan) -> Value:
    narrow: dict[Value, Value] = {}

    def part(value: Value, axis: int | None) -> Value:
        if axis is None:
            return value
        return narrow.get(value) or edit.apply(_cutter(cut, plan, axis), value, *cut.inputs[1:])

    for node, axis in reversed(plan.steps):
        operands = list(map(part, node.inputs, _operand_axes(node, axis) or ()))
        shape: list[Dim] = list(node.output.shape)
        shape[axis] = plan.size
        resized = {key: tuple(shape) for key in ("new_sizes", "shape") if key in node.params}
        narrow[node.output] = edit.copy(node, operands, shape, **resized)
    return edit.reshape(part(cut.inputs[0], plan.axis), cut.output.shape)


def _cutter(cut: Node, plan: _Plan, axis: int) -> Callable[..., jax.Array]:
    """Takes the same positions as `cut`, along this axis of another array."""

    def take(x: jax.Array, *indices: jax.Array) -> jax.Array:
        if cut.op == "slice":
            start = cut.params["start_indices"][plan.axis]
            return lax.slice_in_dim(x, start, start + plan.size, axis=axis)
        start = indices[0].reshape(()) if cut.op == "gather" else indices[plan.axis]
        return lax.dynamic_slice_in_dim(x, start, plan.size, axis, allow_negative_indices=False)

    return take
