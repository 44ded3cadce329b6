"""transpose(x) that keeps the last axis -> a gather of x's rows, as around attention's heads.

GatherV2 copies whole rows and starts at once; oneDNN's transpose does neither. If x is some columns
of a wider matrix, the rows come straight from there.

No element leaves its row, so the transpose is only a new order of the rows.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...ir import Editor, Node, Value, behind, is_static, matches, plain_slice
from ...ir.cost import is_small

_SHORTEST_ROW, _SHORTEST_IF_SMALL = 32, 8


class _Rows(NamedTuple):
    """Of every `period` rows of `source`, `taken` are x's, starting at `first`."""

    source: Value
    first: int = 0
    taken: int = 1
    period: int = 1


@matches("transpose")
def transpose(edit: Editor, node: Node) -> Value | None:
    if node.output.dtype not in ("float32", "bfloat16"):
        return None
    (x,), (*order, last) = node.inputs, node.params["permutation"]
    row = x.shape[-1]
    if last != x.ndim - 1 or not isinstance(row, int) or edit.is_fixed(x):
        return None
    if row < (_SHORTEST_IF_SMALL if is_small(x.shape) else _SHORTEST_ROW):
        return None
    kept = next(i for i, axis in enumerate(order) if axis != i)
    moved = node.output.shape[kept:-1]
    source, first, taken, period = _among_columns(x, kept) or _Rows(x)

    def positions() -> jax.Array:
        strides = [jnp.asarray(math.prod(x.shape[i + 1 : -1]), np.int32) for i in order[kept:]]
        steps = (lax.broadcasted_iota(np.int32, moved, i) * s for i, s in enumerate(strides))
        at = functools.reduce(lax.add, steps)
        skipped = period - taken
        return at + lax.div(at, np.int32(taken)) * skipped + first if skipped else at

    rows = edit.reshape(source, (*x.shape[:kept], math.prod(moved) // taken * period, row))
    return edit.fused("fused.take", [rows, edit.apply(positions)], node.output.shape, axis=kept)


def _among_columns(x: Value, kept: int) -> _Rows | None:
    if not (piece := plain_slice(behind(x, "reshape"))):
        return None
    (source,), (*outer, width), row = piece.inputs, piece.output.shape, x.shape[-1]
    columns = piece.params["start_indices"][-1], width, source.shape[-1]
    if source.shape[:-1] != tuple(outer) or not is_static(*columns):
        return None
    if not width or any(size % row for size in columns):
        return None
    rows = _Rows(source, *(int(size) // row for size in columns))
    return rows if math.prod(x.shape[kept:-1]) % rows.taken == 0 else None
