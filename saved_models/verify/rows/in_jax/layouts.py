"""Symbolic sizes that hold the batch, and the primitives that merge it with other axes."""

import math
from collections.abc import Mapping
from typing import Any

from jax.extend import core

from jax2tf._base.jaxprs import equations
from jax2tf._compat.jax.jaxprs import dimension_variables
from jax2tf.primitives.ir.graph import Node, Value

from ..facts import Rows


class Batch:
    """The symbolic size that counts the rows."""

    def __init__(self, size: Any) -> None:
        self.size, self._name = size, str(size)

    def is_in(self, thing: object) -> bool:
        """Whether a size, or any size in a tuple or a jaxpr, depends on this one."""
        if isinstance(thing, tuple | list):
            return any(map(self.is_in, thing))
        if isinstance(thing, Mapping):
            return any(map(self.is_in, thing.values()))
        if isinstance(thing, core.Jaxpr):
            return any(self.is_in(eqn.params) for eqn in equations(thing))
        return self._name in dimension_variables(thing)

    def axes(self, value: Value) -> list[int]:
        return [axis for axis, size in enumerate(value.shape) if self.is_in(size)]

    def quotient(self, size: Any, divisor: Any) -> Any:
        """`size / divisor` if that is whole and the same for any batch, or else None."""
        if divisor == 0:
            return None
        whole, rest = divmod(size, divisor)
        return whole if rest == 0 and not self.is_in(whole) else None

    def fits(self, value: Value, rows: Rows) -> bool:
        """Whether the value's shape is that of whole rows in this layout."""
        if self.axes(value) != [rows.axis]:
            return False
        size = value.shape[rows.axis]
        run = 1 if rows.run is None else rows.run
        if run == 1 and size == self.size:
            return True
        return self.quotient(size, self.size * run) is not None


def reshaped(node: Node, rows: Rows, batch: Batch) -> Rows | None:
    """A reshape keeps the distance in memory from one row to the next."""
    operand, axes = node.inputs[0], batch.axes(node.output)
    if node.params["dimensions"] is not None or len(axes) != 1:
        return None
    (axis,) = axes
    size = operand.shape[rows.axis]
    before = math.prod(operand.shape[rows.axis + 1 :])
    after = math.prod(node.output.shape[axis + 1 :])
    if before == after and size == node.output.shape[axis]:
        return Rows(axis, rows.run)
    runs = [batch.quotient(size, batch.size), 1] if rows.run is None else [rows.run]
    for run in runs:
        new_run = batch.quotient(run * before, after)
        if new_run is not None and batch.fits(node.output, Rows(axis, new_run)):
            return Rows(axis, new_run)
    return None


def regrouped(node: Node, rows: Rows, batch: Batch) -> Rows | None:
    """Whole batches, one after the other, may be joined and split on their own axis."""
    rows = Rows(rows.axis, 1 if rows.run is None else rows.run)
    return rows if all(batch.fits(part, rows) for part in (*node.inputs, *node.outputs)) else None
