"""f(transpose(x)) -> transpose(f'(x)), so that a transpose travels until it meets its inverse.

f' is f with its axes relabelled: its other operands, and each parameter that lists or names axes,
are put in the order that x had before the transpose.
"""

from collections.abc import Sequence
from typing import Any

from ...ir import (
    REDUCTIONS,
    UPDATES,
    Editor,
    Node,
    Value,
    axis_groups,
    free_axes,
    inverse,
    is_elementwise,
    matches,
    producer,
)

_WINDOW = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
# Parameters with one entry for each axis.
_PER_AXIS = {
    "pad": ("padding_config",),
    "slice": ("start_indices", "limit_indices", "strides"),
    "reduce_window_max": _WINDOW,
    "reduce_window_min": _WINDOW,
    "reduce_window_sum": _WINDOW,
}
# Parameters that name axes.
_NAMING_AXES = {"concatenate": "dimension", "rev": "dimensions", "fused.mean": "axes"}


def _order_of(edit: Editor, value: Value) -> Sequence[int] | None:
    view = producer(value, "transpose")
    if not view or edit.is_fixed(value) or edit.is_settled(value):
        return None
    return view.params["permutation"]


def through_same_rank(edit: Editor, node: Node) -> Value | None:
    elementwise = is_elementwise(node.op) and len(node.outputs) == 1
    if not (elementwise or node.op in _PER_AXIS or node.op in _NAMING_AXES):
        return None
    large = [v for v in node.inputs if v.ndim and (not elementwise or v.shape == node.output.shape)]
    orders = [_order_of(edit, value) for value in large if not edit.is_fixed(value)]
    order = next(filter(None, orders), None)
    # Operands that are not in that order need a transpose of their own; allow one.
    if not order or any(o not in (order, None) for o in orders) or orders.count(None) > 1:
        return None
    back = inverse(order)
    operands = [edit.transpose(value, back) if value.ndim else value for value in node.inputs]
    params: dict[str, Any] = {
        key: tuple(node.params[key][i] for i in back)
        for key in _PER_AXIS.get(node.op, ())
        if node.params[key] is not None
    }
    if key := _NAMING_AXES.get(node.op):
        axes = node.params[key]
        params[key] = order[axes] if key == "dimension" else tuple(sorted(order[i] for i in axes))
    with edit.settled(operands):
        result = edit.copy(node, operands, [node.output.shape[i] for i in back], **params)
    return edit.transpose(result, order)


@matches(*REDUCTIONS)
def through_reduction(edit: Editor, node: Node) -> Value | None:
    if not (order := _order_of(edit, node.inputs[0])):
        return None
    x = edit.transpose(node.inputs[0], inverse(order))
    axes = tuple(sorted(order[i] for i in node.params["axes"]))
    kept = [axis for axis in order if axis not in axes]
    result = edit.copy(node, [x], [x.shape[i] for i in sorted(kept)], axes=axes)
    return edit.transpose(result, [sorted(kept).index(axis) for axis in kept])


@matches("reshape")
def through_reshape(edit: Editor, node: Node) -> Value | None:
    """Sound when the axes that the reshape merges are neighbours before the transpose too."""
    if not (order := _order_of(edit, node.inputs[0])):
        return None
    shape = node.output.shape
    groups = axis_groups(node.inputs[0].shape, shape)
    if groups is None:
        return None
    groups.sort(key=lambda group: order[group[0][0]])
    sources = [order[i] for old, _ in groups for i in old]
    if sources != sorted(sources):
        return None
    # Unit axes can go anywhere; leaving them in place keeps a batch of one in front.
    moved = iter([i for _, new in groups for i in new])
    back = [i if size == 1 else next(moved) for i, size in enumerate(shape)]
    x = edit.transpose(node.inputs[0], inverse(order))
    return edit.transpose(edit.reshape(x, [shape[i] for i in back]), inverse(back))


@matches(*UPDATES)
def through_update(edit: Editor, node: Node) -> Value | None:
    if not (order := _order_of(edit, node.inputs[0])):
        return None
    back = inverse(order)
    x = edit.transpose(node.inputs[0], back)
    if node.op == "dynamic_update_slice":
        update, *starts = node.inputs[1:]
        operands = [x, edit.transpose(update, back), *(starts[i] for i in back)]
        return edit.transpose(edit.copy(node, operands, x.shape), order)

    indices, updates = node.inputs[1:]
    numbers = node.params["dimension_numbers"]
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    # The updates' window axes follow the operand's order, so they are shuffled with it.
    windows = zip((order[i] for i in free_axes(x.ndim, dropped)), numbers.update_window_dims)
    shuffled = dict(zip(numbers.update_window_dims, (axis for _, axis in sorted(windows))))
    updates = edit.transpose(updates, [shuffled.get(i, i) for i in range(updates.ndim)])
    moved = [order[i] for i in numbers.operand_batching_dims]
    batching = sorted(zip(moved, numbers.scatter_indices_batching_dims))
    numbers = numbers._replace(
        inserted_window_dims=tuple(sorted(order[i] for i in numbers.inserted_window_dims)),
        scatter_dims_to_operand_dims=tuple(order[i] for i in numbers.scatter_dims_to_operand_dims),
        operand_batching_dims=tuple(axis for axis, _ in batching),
        scatter_indices_batching_dims=tuple(axis for _, axis in batching),
    )
    result = edit.copy(node, [x, indices, updates], x.shape, dimension_numbers=numbers)
    return edit.transpose(result, order)


PATTERNS = (through_same_rank, through_update, through_reduction, through_reshape)
