"""Edits of single StableHLO ops, where TensorFlow would not give JAX's result."""

from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

_EXTREMES = ("stablehlo.maximum", "stablehlo.minimum", "stablehlo.clamp")
_GATHERS = ("stablehlo.gather", "stablehlo.dynamic_gather")


def propagate_nans(op: Any) -> None:
    """Follows a `max` or `min` with `where(isnan(x), x, result)` for each operand `x`.

    TensorFlow compiles for CPUs with XLA's "fast" forms of them, which drop a NaN operand. That
    flag belongs to the process that runs the model, so the module has to hold the cure.
    """
    if op.name not in _EXTREMES or not isinstance(op.result.type.element_type, ir.FloatType):
        return
    with ir.InsertionPoint(op), op.location:
        result = op.clone().result
        not_equal = stablehlo.ComparisonDirectionAttr.get("NE")
        for x in op.operands:
            if x.type == result.type:  # the bounds of a clamp may be scalars
                result = stablehlo.select(stablehlo.compare(x, x, not_equal), x, result)
    _replace(op, result)


def allow_empty_gather(op: Any) -> None:
    """Makes a gather with no indices take slices of size 0 from the axes that it indexes.

    JAX takes symbolic sizes to be positive, and a slice of 1 from an empty batch does not compile.
    """
    if op.name not in _GATHERS:
        return
    operand, indices, *given_sizes = op.operands
    numbers = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    indexed = _dynamic_axes(operand) & {
        *numbers.collapsed_slice_dims,
        *numbers.operand_batching_dims,
    }
    if not (indexed and _dynamic_axes(indices)):
        return
    with ir.InsertionPoint(op), op.location:
        if given_sizes:
            sizes = given_sizes[0]
        else:
            sizes = mlir.ir_constant(np.array(list(op.attributes["slice_sizes"]), np.int32))
        one = any_index = mlir.ir_constant(np.ones(1, np.int32))
        for axis in sorted(_dynamic_axes(indices)):
            size = stablehlo.reshape(one.type, stablehlo.get_dimension_size(indices, axis))
            any_index = stablehlo.minimum(any_index, size)
        factors = [any_index if axis in indexed else one for axis in range(operand.type.rank)]
        factor = stablehlo.convert(sizes.type, stablehlo.concatenate(factors, 0))
        result = ir.Operation.create(
            _GATHERS[1],
            [op.result.type],
            [operand, indices, stablehlo.multiply(sizes, factor)],
            {
                n: op.attributes[n]
                for n in ("dimension_numbers", "indices_are_sorted")
                if n in op.attributes
            },
        ).result
    _replace(op, result)


def _dynamic_axes(value: Any) -> set[int]:
    return {axis for axis in range(value.type.rank) if value.type.is_dynamic_dim(axis)}


def _replace(op: Any, result: Any) -> None:
    op.result.replace_all_uses_with(result)
    op.erase()
