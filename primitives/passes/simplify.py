"""Removes what does nothing, computes small constants, and gives each view one spelling.

Other patterns can then expect a change of rank to be a `reshape`, and a chain of reshapes or of
transposes to be one node.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from ..ir import Editor, Node, Value, behind, both_orders, constant, matches, producer, scalar_of
from ..ir.evaluate import can_evaluate, evaluate

_IDENTITIES = frozenset(
    {"copy", "stop_gradient", "name", "device_put", "sharding_constraint", "reshard", "stage"}
)
_NEUTRAL = {"mul": 1, "div": 1, "max": -math.inf, "min": math.inf}
_SMALL = 64  # elements; Grappler folds larger constants when it loads the graph


def drop_identity(edit: Editor, node: Node) -> Sequence[Value] | None:
    match node.op:
        case "convert_element_type":
            does_nothing = node.inputs[0].dtype == node.output.dtype
        case "reshape" | "broadcast_in_dim" | "slice" | "concatenate":
            same_shape = [value.shape for value in node.inputs] == [node.output.shape]
            does_nothing = same_shape and _keeps_order(node) and not node.params.get("dimensions")
        case _:
            does_nothing = node.op in _IDENTITIES
    return node.inputs if does_nothing else None


def _keeps_order(node: Node) -> bool:
    axes = list(node.params.get("broadcast_dimensions", ()))
    return axes == sorted(axes)


def fold_small_constants(edit: Editor, node: Node) -> list[Value] | None:
    arrays = [value.constant for value in node.inputs if value.constant is not None]
    if not arrays or len(arrays) < len(node.inputs) or not can_evaluate(node):
        return None
    if any(math.prod(value.shape) > _SMALL for value in node.outputs):
        return None
    if node.op == "broadcast_in_dim" and not (
        node.output.ndim == 1 and arrays[0].dtype.kind == "i"
    ):
        return None  # index vectors are worth knowing; other broadcasts are better left lazy
    return [constant(a, value.aval) for a, value in zip(evaluate(node, arrays), node.outputs)]


@matches("select_n")
def known_choice(edit: Editor, node: Node) -> Value | None:
    choice, cases = scalar_of(node.inputs[0]), node.inputs[1:]
    if choice is None or not 0 <= choice < len(cases):
        return None
    return edit.broadcast(cases[choice], node.output.shape)


@matches(*_NEUTRAL)
def drop_neutral_operand(edit: Editor, node: Node) -> Value | None:
    """x * 1, x / 1 and max(x, -inf), for floats."""
    if not jnp.issubdtype(node.output.dtype, jnp.floating):
        return None
    for kept, other in [node.inputs] if node.op == "div" else both_orders(node):
        if scalar_of(other) == _NEUTRAL[node.op] and kept.dtype == node.output.dtype:
            return edit.broadcast(kept, node.output.shape)
    return None


@matches("integer_pow", "pow")
def square(edit: Editor, node: Node) -> Value | None:
    if node.output.dtype not in ("float32", "float64"):
        return None
    x = node.inputs[0]
    exponent = node.params["y"] if node.op == "integer_pow" else scalar_of(node.inputs[1])
    if exponent != 2 or x.shape != node.output.shape:
        return None
    return edit.arithmetic(lax.mul_p, x, x)


@matches("reshape", "squeeze")
def merge_reshapes(edit: Editor, node: Node) -> Value | None:
    (x,) = node.inputs
    if node.op == "reshape" and node.params["dimensions"] is not None:
        return edit.reshape(edit.transpose(x, node.params["dimensions"]), node.output.shape)
    if node.op == "squeeze" or x.op == "reshape":
        return edit.reshape(behind(x, "reshape"), node.output.shape)
    return None


@matches("transpose")
def merge_transposes(edit: Editor, node: Node) -> Value | None:
    (x,), order = node.inputs, node.params["permutation"]
    if list(order) == sorted(order):
        return x
    inner = producer(x, "transpose")
    if not inner:
        return None
    return edit.transpose(inner.inputs[0], [inner.params["permutation"][i] for i in order])


@matches("rev")
def cancel_reversals(edit: Editor, node: Node) -> Value | None:
    inner = producer(node.inputs[0], "rev")
    return inner.inputs[0] if inner and inner.params == node.params else None


@matches("transpose")
def transpose_of_unit_axes(edit: Editor, node: Node) -> Value | None:
    """Moving only axes of size 1 moves no data."""
    moved = [i for i in node.params["permutation"] if node.inputs[0].shape[i] != 1]
    return edit.reshape(node.inputs[0], node.output.shape) if moved == sorted(moved) else None


@matches("broadcast_in_dim")
def split_broadcast(edit: Editor, node: Node) -> Value | None:
    """broadcast_in_dim(x) -> stretch(reshape(x)), since the stretch can often be left out."""
    if not _keeps_order(node):
        return None
    x, shape = node.inputs[0], node.output.shape
    if inner := producer(x, "broadcast_in_dim"):
        source = inner.inputs[0]
        if source.ndim == 0 or source.ndim == len(shape) == x.ndim:
            return edit.broadcast(source, shape)
    if x.ndim in (0, len(shape)):
        return None
    sizes = dict(zip(node.params["broadcast_dimensions"], x.shape))
    return edit.broadcast(edit.reshape(x, [sizes.get(i, 1) for i in range(len(shape))]), shape)


@matches("gather")
def constant_index(edit: Editor, node: Node) -> Value | None:
    """x[:, 0] is a gather when a size is symbolic; a slice is faster."""
    if node.inputs[1].ndim != 1 or node.inputs[1].constant is None:
        return None
    x, sizes = node.inputs[0], node.params["slice_sizes"]
    given = dict(zip(node.params["dimension_numbers"].start_index_map, node.inputs[1].constant))
    if not all(isinstance(size, int) for i in given for size in (x.shape[i], sizes[i])):
        return None
    if not all(0 <= start <= x.shape[i] - sizes[i] for i, start in given.items()):
        return None
    starts = [int(given.get(i, 0)) for i in range(x.ndim)]
    return edit.reshape(edit.slice(x, starts, sizes), node.output.shape)


PATTERNS = (
    drop_identity,
    split_broadcast,
    merge_reshapes,
    merge_transposes,
    cancel_reversals,
    fold_small_constants,
    known_choice,
    drop_neutral_operand,
    square,
    constant_index,
)
