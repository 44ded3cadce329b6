"""Puts matrix products in the form that oneDNN runs best and Grappler fuses.

    dot(transpose(a), b)   -> transpose(dot(a, b))
    w @ x                  -> transpose(x.T @ w.T), with the weights on the right
    x[b, t, i] @ w         -> reshape(x[b * t, i] @ w)

They only relabel axes, and sum the same products.
"""

import math
from collections.abc import Sequence

from ...ir import Editor, Node, Value, free_axes, matches, producer

type Axes = Sequence[int]


def _dot(
    edit: Editor, node: Node, a: Value, b: Value, contracted: Sequence[Axes], batch: Sequence[Axes]
) -> Value:
    shape = [
        *(a.shape[i] for i in batch[0]),
        *(a.shape[i] for i in free_axes(a.ndim, contracted[0], batch[0])),
        *(b.shape[i] for i in free_axes(b.ndim, contracted[1], batch[1])),
    ]
    numbers = tuple(tuple(tuple(map(int, axes)) for axes in pair) for pair in (contracted, batch))
    return edit.copy(node, [a, b], shape, dimension_numbers=numbers)


def _swapped(edit: Editor, node: Node, order: Axes) -> Value:
    """The node's result with its axes in this order, computed with its operands exchanged."""
    (a, b), (contracted, batch) = node.inputs, node.params["dimension_numbers"]
    product = _dot(edit, node, b, a, contracted[::-1], batch[::-1])
    start = len(batch[0])
    middle = start + len(free_axes(b.ndim, contracted[1], batch[1]))
    position = [*range(start), *range(middle, product.ndim), *range(start, middle)]
    return edit.transpose(product, [position[i] for i in order])


@matches("dot_general")
def absorb_transposes(edit: Editor, node: Node) -> Value | None:
    """dot(transpose(a), b) -> transpose(dot(a, b))."""
    if not any(_is_absorbable(edit, v) for v in node.inputs):
        return None
    contracted, batch = map(list, node.params["dimension_numbers"])
    operands, order = list(node.inputs), list(range(len(batch[0])))
    for side, x in enumerate(node.inputs):
        view = x.node if _is_absorbable(edit, x) else None
        source = view.params["permutation"] if view else range(x.ndim)
        free = [source[i] for i in free_axes(x.ndim, contracted[side], batch[side])]
        order += [len(order) + sorted(free).index(axis) for axis in free]
        operands[side] = view.inputs[0] if view else x
        contracted[side] = [source[i] for i in contracted[side]]
        batch[side] = [source[i] for i in batch[side]]
    if order != sorted(order) and node.output.known_size > max(v.known_size for v in node.inputs):
        return None
    return edit.transpose(_dot(edit, node, operands[0], operands[1], contracted, batch), order)


def _is_absorbable(edit: Editor, value: Value) -> bool:
    return value.op == "transpose" and not edit.is_settled(value)


@matches("dot_general")
def weights_on_the_right(edit: Editor, node: Node) -> Value | None:
    """w @ x under vmap puts the batch last; x @ w.T keeps features last, where biases fuse."""
    if node.params["dimension_numbers"][1][0]:
        return None
    a, b = (_weight_likeness(edit, value) for value in node.inputs)
    return _swapped(edit, node, range(node.output.ndim)) if a > b else None


def _weight_likeness(edit: Editor, value: Value) -> tuple[bool, bool]:
    return edit.is_fixed(value), all(isinstance(size, int) for size in value.shape)


@matches("transpose")
def keep_last_axis(edit: Editor, node: Node) -> Value | None:
    """Exchanges a batched product's operands if its transposed result then moves whole rows."""
    dot = producer(node.inputs[0], "dot_general")
    if not dot or edit.is_shared(dot.output):
        return None
    contracted, batch = dot.params["dimension_numbers"]
    order = node.params["permutation"]
    last_of_left = dot.inputs[0].ndim - len(contracted[0]) - 1
    if not batch[0] or order[-1] != last_of_left or not len(batch[0]) <= order[-1] < len(order) - 1:
        return None
    return _swapped(edit, dot, order)


@matches("dot_general")
def to_matrices(edit: Editor, node: Node) -> Value | None:
    (a, b), (contracted, batch) = node.inputs, node.params["dimension_numbers"]
    if batch[0] or not contracted[0] or (a.ndim, b.ndim, len(contracted[0])) == (2, 2, 1):
        return None
    summed_a, summed_b = zip(*sorted(zip(*contracted)))
    left, left_axis = _matrix(edit, a, summed_a, 1)
    right, right_axis = _matrix(edit, b, summed_b, 0)
    with edit.settled([left, right]):
        product = _dot(edit, node, left, right, ([left_axis], [right_axis]), ([], []))
    return edit.reshape(product, node.output.shape)


def _matrix(edit: Editor, x: Value, summed: Axes, preferred: int) -> tuple[Value, int]:
    """x as a matrix, and which of its two axes is summed: `preferred`, unless that moves data."""
    free = free_axes(x.ndim, summed)
    layouts = [(summed, free), (free, summed)]
    in_place = [i for i in (0, 1) if [*layouts[i][0], *layouts[i][1]] == list(range(x.ndim))]
    axis = in_place[0] if len(in_place) == 1 else preferred
    rows, columns = layouts[axis]
    shape = [math.prod(x.shape[i] for i in axes) for axes in (rows, columns)]
    return edit.reshape(edit.transpose(x, [*rows, *columns]), shape), axis


@matches("dot_general")
def store_inputs_first(edit: Editor, node: Node) -> Value | None:
    """x @ w.T -> x @ wt, with wt made at export: oneDNN repacks transposed weights on each call."""
    if node.inputs[1].ndim != 2:
        return None
    (x, weights), (contracted, batch) = node.inputs, node.params["dimension_numbers"]
    if not _reads_transposed(node, weights):
        return None
    # A decoder reads each weight twice: for its prompt, and in its loop.
    if not edit.can_rearrange(weights, agrees=lambda reader: _reads_transposed(reader, weights)):
        return None
    return _dot(edit, node, x, edit.transpose(weights, (1, 0)), (contracted[0], [0]), batch)


def _reads_transposed(node: Node | None, weights: Value) -> bool:
    if not node or node.op != "dot_general" or node.inputs[0] is weights:
        return False
    contracted, batch = node.params["dimension_numbers"]
    return not batch[0] and tuple(contracted[1]) == (1,)


@matches("dot_general")
def batch_axes_first(edit: Editor, node: Node) -> Value | None:
    """Spells out the transposes that a batched product's rule would add, so that they fold."""
    contracted, batch = node.params["dimension_numbers"]
    leading = tuple(range(len(batch[0])))
    if all(tuple(axes) == leading for axes in batch):
        return None
    orders = [[*axes, *free_axes(x.ndim, axes)] for x, axes in zip(node.inputs, batch)]
    a, b = map(edit.transpose, node.inputs, orders)
    summed = [[order.index(i) for i in axes] for order, axes in zip(orders, contracted)]
    return _dot(edit, node, a, b, summed, (leading, leading))


PATTERNS = (absorb_transposes, weights_on_the_right, keep_last_axis, to_matrices)
