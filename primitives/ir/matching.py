"""What a pattern asks about the values that it looks at."""

from collections.abc import Sequence
from typing import Any

from jax2tf._base.types import Shape

from .graph import Node, Value


def producer(value: Value, *ops: str) -> Node | None:
    """The node that made the value, if it is one of these."""
    return value.node if value.op in ops else None


def behind(value: Value, op: str) -> Value:
    """The first operand of the node that made the value, if that is `op`; else the value itself."""
    node = producer(value, op)
    return node.inputs[0] if node else value


def both_orders(node: Node) -> tuple[list[Value], list[Value]]:
    """The two operands of a commutative op, as they are and exchanged."""
    return node.inputs, node.inputs[::-1]


def plain_slice(value: Value) -> Node | None:
    """The slice that made the value, if it has no strides."""
    node = producer(value, "slice")
    return node if node and all(stride == 1 for stride in node.params["strides"] or ()) else None


def scalar_of(value: Value) -> Any:
    """The number that a one-element constant holds, else None."""
    array = value.constant
    return array.item() if array is not None and array.size == 1 else None


def broadcast_shape(values: Sequence[Value]) -> Shape:
    """The common shape of scalars and of arrays of one rank."""
    shapes = [value.shape for value in values if value.ndim]
    return tuple(next((d for d in dims if d != 1), 1) for dims in zip(*shapes, strict=True))
