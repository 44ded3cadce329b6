"""Makes elementwise ops with one large and one small operand cheap.

    (x * rsqrt(v)) * g   -> x * (rsqrt(v) * g)
    x[h, w, 3] * c[3]    -> x * broadcast(c)[w, 3]

The first only regroups a product, which changes its rounding. The second spells out a part of the
broadcast that the op would make anyway.
"""

import math

from jax import lax

from ...ir import Editor, Node, Value, broadcast_shape, known_size, matches, producer

_SMALLER = 16  # how many times smaller than the result an operand must be to count as small
_SHORT_ROW = 16  # elements; Eigen vectorizes a broadcast only along rows at least this long


def _large_and_small(node: Node) -> tuple[Value, Value] | None:
    small, large = sorted(node.inputs, key=lambda value: value.known_size)
    fits = large.shape == node.output.shape and small.known_size * _SMALLER <= large.known_size
    return (large, small) if fits and large.dtype == small.dtype == "float32" else None


@matches("mul")
def merge_scales(edit: Editor, node: Node) -> Value | None:
    """(x * rsqrt(v)) * g -> x * (rsqrt(v) * g), where that product is small, as in group norm."""
    if not (outer := _large_and_small(node)) or edit.is_shared(outer[0]):
        return None
    first = producer(outer[0], "mul")
    if not first or not (inner := _large_and_small(first)) or inner[1].op != "rsqrt":
        return None
    shape = broadcast_shape([inner[1], outer[1]])
    if known_size(shape) * _SMALLER > node.output.known_size:
        return None
    return edit.arithmetic(lax.mul_p, inner[0], edit.arithmetic(lax.mul_p, inner[1], outer[1]))


@matches("add", "sub", "mul", "div")
def lengthen_rows(edit: Editor, node: Node) -> Value | None:
    """Stretches the small operand over the last few axes, such as 3 colours over an image row."""
    if not (pair := _large_and_small(node)):
        return None
    (large, small), shape = pair, list(pair[1].shape)
    if all(size == 1 for size in shape) or _row_length(shape, large) >= _SHORT_ROW:
        return None
    for axis in reversed(range(large.ndim)):
        if not isinstance(large.shape[axis], int):
            return None
        shape[axis] = large.shape[axis]
        if math.prod(shape[axis:]) >= _SHORT_ROW:
            break
    if known_size(shape) * _SMALLER > large.known_size or tuple(shape) == small.shape:
        return None
    operands = [edit.broadcast(small, shape) if v is small else v for v in node.inputs]
    return edit.copy(node, operands, large.shape)


def _row_length(shape: list[int], large: Value) -> int:
    """How many of the last elements are either all copied from the operand or all repeated."""
    axes = [(size == 1, full) for size, full in zip(shape, large.shape) if full != 1][::-1]
    length = 1
    for repeated, full in axes:
        if repeated != axes[0][0]:
            break
        length *= full if isinstance(full, int) else _SHORT_ROW
    return length
