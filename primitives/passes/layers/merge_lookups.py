"""concatenate([a[i], b[j], ...]) -> concatenate([a, b, ...])[stack([i, j, ...]) + offsets].

A ranker looks up each of its fields in a table of its own, and each lookup takes ten small ops to
wrap and check its index. Merged, all the fields share those ten.

Each index is clamped to its own table before its offset is added, so none reaches a neighbour's
rows. Where JAX would fill, it goes to one extra row that holds the fill value.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...ir import (
    Dim,
    Editor,
    Node,
    Value,
    behind,
    broadcast_shape,
    constant,
    is_elementwise,
    matches,
    producer,
)

_MAX_TABLE = 2**24  # elements; the merged table is a second copy while the model is exported


@matches("concatenate", "stack")
def merge(edit: Editor, node: Node) -> Value | None:
    axis, shape = node.params["axis" if node.op == "stack" else "dimension"], node.output.shape
    kind = functools.partial(_kind, edit, examples=math.prod(shape[:axis]))
    runs = [list(run) for _, run in itertools.groupby(node.inputs, kind)]
    if len(runs) == 1 and _is_lookups(runs[0]):
        return edit.reshape(_look_up_all(edit, runs[0]), shape)
    if node.op == "stack":
        return None
    pieces = []
    for run in runs:
        if _is_lookups(run):
            size = sum(value.shape[axis] for value in run)
            piece_shape = (*shape[:axis], size, *shape[axis + 1 :])
            pieces.append(edit.reshape(_look_up_all(edit, run), piece_shape))
        else:
            pieces += run
    return edit.copy(node, pieces, shape) if len(pieces) < len(node.inputs) else None


def _is_lookups(run: Sequence[Value]) -> bool:
    return len(set(run)) > 1


def _gather_behind(value: Value) -> Node | None:
    return producer(behind(value, "reshape"), "gather")


def _kind(edit: Editor, value: Value, examples: Dim) -> Hashable:
    """Equal for lookups that can be merged; for anything else, the value itself."""
    gather = _gather_behind(value)
    if not gather or edit.is_shared(value) or edit.is_shared(gather.output):
        return value
    (table, index), params = gather.inputs, gather.params
    rows = lax.GatherDimensionNumbers((index.ndim - 1,), (0,), (0,))
    if (
        params["dimension_numbers"] != rows
        or tuple(params["slice_sizes"]) != (1, table.shape[-1])
        or index.dtype != "int32"
        or math.prod(index.shape) != examples
        or not edit.can_rearrange(table)
        or not 0 < table.known_size <= _MAX_TABLE
    ):
        return value
    return table.shape[1], index.shape, params["mode"], repr(params["fill_value"])


def _look_up_all(edit: Editor, results: Sequence[Value]) -> Value:
    gathers = [gather for gather in map(_gather_behind, results) if gather]
    tables, indices = zip(*(gather.inputs for gather in gathers))
    heights = np.array([table.shape[0] for table in tables], np.int32)
    params = gathers[0].params

    def look_up(index: jax.Array, *tables: jax.Array | np.ndarray) -> jax.Array:
        last, offsets = (
            lax.expand_dims(row, range(index.ndim - 1))
            for row in (heights - 1, heights.cumsum(dtype=np.int32) - heights)
        )
        clamped = lax.min(lax.max(index, np.int32(0)), last)
        rows = clamped + offsets
        if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            rows = jnp.where(clamped == index, rows, heights.sum(dtype=np.int32))
            tables += (np.full((1, tables[0].shape[1]), params["fill_value"], tables[0].dtype),)
        return jnp.take(lax.concatenate(tables, 0), rows, axis=0, mode="clip")

    return edit.apply(look_up, _side_by_side(edit, indices, indices[0].shape[:-1]), *tables)


def _side_by_side(edit: Editor, values: Sequence[Value], batch: tuple[int, ...]) -> Value:
    """The values stacked on a last axis. Arithmetic that they all share is done on the stack."""
    shape = (*batch, len(values))

    @functools.cache
    def stack(*values: Value) -> Value:
        if all(value.constant is not None and not value.ndim for value in values):
            row = np.stack([np.asarray(value.constant) for value in values])
            return constant(row.reshape(*[1] * len(batch), -1))
        first = values[0].node
        if first and all(_is_like(value.node, first) for value in values):
            operands = list(zip(*(value.node.inputs for value in values if value.node)))
            if first.op == "reshape" and all(_keeps_order(v, batch) for v in operands[0]):
                return stack(*operands[0])
            if is_elementwise(first.op) and all(
                _keeps_order(v, batch) or not v.ndim for v in first.inputs
            ):
                stacks = [stack(*group) for group in operands]
                return edit.copy(first, stacks, broadcast_shape(stacks))
        if (start := _adjacent_columns(values, batch)) is not None:
            assert first
            return edit.slice(first.inputs[0], [*[0] * len(batch), start], shape)
        columns = [
            edit.reshape(v, (*batch, 1)) if v.ndim else edit.broadcast(v, (*batch, 1))
            for v in values
        ]
        return edit.concatenate(columns, len(batch))

    return edit.broadcast(stack(*values), shape)


def _keeps_order(value: Value, batch: tuple[int, ...]) -> bool:
    return value.shape in (batch, (*batch, 1))


def _is_like(node: Node | None, first: Node) -> bool:
    return (
        node is not None
        and (node.op, len(node.outputs)) == (first.op, 1)
        and (node.op == "reshape" or (is_elementwise(node.op) and node.params == first.params))
        and [(v.shape, v.dtype) for v in node.inputs] == [(v.shape, v.dtype) for v in first.inputs]
    )


def _adjacent_columns(values: Sequence[Value], batch: tuple[int, ...]) -> int | None:
    """Where the values start, if they are neighbouring columns of one array."""
    cuts = [cut for value in values if (cut := producer(value, "slice"))]
    if len(cuts) < len(values) or cuts[0].inputs[0].shape[:-1] != batch:
        return None
    start = cuts[0].params["start_indices"][-1]
    adjacent = all(
        cut.inputs[0] is cuts[0].inputs[0]
        and cut.output.shape == (*batch, 1)
        and cut.params["start_indices"][-1] == column
        for column, cut in enumerate(cuts, start if isinstance(start, int) else 0)
    )
    return start if adjacent else None
