"""`x[jnp.arange(len(x)), i]`, where each row's position serves only to find that same row."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jax2tf.primitives.ir.graph import Node, Value

from ..facts import Fact, Mixed, Rows
from .axes import RULES, SCATTERS, others
from .layouts import Batch, reshaped

type Facts = Callable[[Value], Fact]


@dataclasses.dataclass(frozen=True)
class RowNumbers(Mixed):
    """Each element is its own index along `axis`, which is as long as the batch.

    With `column`, that holds at this index of the last axis, and the rest keeps rows apart.
    """

    axis: int
    column: int | None = None


def holds_any_row_number(value: Value) -> bool:
    return value.dtype in (np.int32, np.int64, np.uint32, np.uint64)


def simplified(node: Node, fact_of: Facts, batch: Batch) -> Fact | None:
    """The result's fact, if the node is a step of such indexing."""
    if node.op == "select_n" and _is_false(node.inputs[0], fact_of):
        return fact_of(node.inputs[1])  # JAX adds the batch size to negative indices
    facts = list(map(fact_of, node.inputs))
    found = [(i, fact) for i, fact in enumerate(facts) if isinstance(fact, RowNumbers)]
    if len(found) != 1:
        return None
    ((position, numbers),) = found
    if node.op in ("gather", *SCATTERS):
        return _indexed(node, facts, numbers, batch) if position == 1 else None
    if node.op == "convert_element_type":
        return numbers if holds_any_row_number(node.output) else None
    if numbers.column is not None:
        return None
    if node.op in ("add", "mul"):
        neutral = 0 if node.op == "add" else 1
        is_same = _scalar(node.inputs[1 - position]) == neutral
        return numbers if is_same and holds_any_row_number(node.output) else None
    if node.op == "broadcast_in_dim":
        rows: Rows | None = Rows(node.params["broadcast_dimensions"][numbers.axis])
    elif node.op == "reshape":
        rows = reshaped(node, Rows(numbers.axis), batch)
    elif node.op == "concatenate" and node.params["dimension"] == node.output.ndim - 1:
        rest = [fact for fact in facts if fact is not numbers]
        if node.inputs[position].shape[-1] != 1 or not all(_on(numbers.axis, f) for f in rest):
            return None
        column = sum(part.shape[-1] for part in node.inputs[:position])
        return dataclasses.replace(numbers, column=column)
    else:
        return None
    if rows and batch.fits(node.output, rows) and node.output.shape[rows.axis] == batch.size:
        return dataclasses.replace(numbers, axis=rows.axis)
    return None


def _indexed(node: Node, facts: list[Fact], numbers: RowNumbers, batch: Batch) -> Rows | None:
    operand, indices = node.inputs[:2]
    rows, dimensions = facts[0], node.params["dimension_numbers"]
    column = 0 if indices.shape[-1] == 1 else numbers.column
    if column is None or not isinstance(rows, Rows) or operand.shape[rows.axis] != batch.size:
        return None
    if node.op == "gather":
        indexed = dimensions.start_index_map[column]
        axis = RULES["gather"](node, 1, numbers.axis)
        is_own = indexed == rows.axis and indexed in dimensions.collapsed_slice_dims
        return Rows(axis) if is_own and axis is not None else None
    indexed = dimensions.scatter_dims_to_operand_dims[column]
    axis = others(node.inputs[2].ndim, dimensions.update_window_dims)[numbers.axis]
    is_own = indexed == rows.axis and indexed in dimensions.inserted_window_dims
    return Rows(indexed) if is_own and _on(axis, facts[2]) else None


def _on(axis: int, fact: Fact) -> bool:
    return isinstance(fact, Rows) and fact.axis == axis


def _is_false(condition: Value, fact_of: Facts) -> bool:
    """Whether it asks if a row number, or a constant that is not negative, is below zero."""
    node = condition.node
    if node is None or node.op != "lt" or _scalar(node.inputs[1]) != 0:
        return False
    fact, number = fact_of(node.inputs[0]), _scalar(node.inputs[0])
    if number is not None:
        return number >= 0
    return isinstance(fact, RowNumbers) and fact.column is None


def _scalar(value: Value) -> int | None:
    is_integer = value.constant is not None and not value.ndim and holds_any_row_number(value)
    return int(np.asarray(value.constant)) if is_integer else None
