"""The shapes of a function's results, which JAX needs before the function runs."""

from collections.abc import Sequence
from typing import Any

import jax
import tensorflow as tf

from jax2tf._base.errors import ShapeError
from jax2tf._base.sizes import Sizes
from jax2tf._base.types import Shape
from jax2tf._compat.jax.jaxprs import dimension_variables

from ..state import explicit
from ..transforms import hlo
from ..transforms.samples import Samples
from .function import TfFunction
from .results import check_declared


def result_shapes(function: TfFunction) -> list[Shape]:
    if function.out_shapes is not None:
        return list(function.out_shapes)
    if function.extends is not None:
        first = result_shapes(function.extends)
        return [*first, *map(tuple, inferred_by_tensorflow(function)[len(first) :])]
    infer = _symbolic_shapes if function.is_symbolic else _static_shapes
    return function.derive("shapes", lambda: infer(function))


def dynamic_shape_error(name: str, detail: str) -> ShapeError:
    return ShapeError(
        f"call_tf cannot call functions whose output has dynamic shape: {name} {detail}. "
        "If you know the shapes, pass output_shape_dtype or use tf.ensure_shape; otherwise pad "
        "the results to a fixed size, or call the function outside jit."
    )


def check_symbolic_declaration(function: TfFunction, declared: Sequence[Any]) -> None:
    """Refuses shapes that are wrong at every size tried: constraints may rule out some sizes."""
    samples, found = Samples.take(function, lambda sized: sized.concrete.outputs, smallest=1)
    names = list(map(str, samples.variables))
    dims = [d for aval in declared for d in aval.shape if jax.export.is_symbolic_dim(d)]
    if not all(dimension_variables(dim) <= set(names) for dim in dims):
        return
    for count, (point, results) in enumerate(zip(samples.points, found), 1):
        size = Sizes(dict(zip(names, point))).size
        sized = [jax.ShapeDtypeStruct(tuple(map(size, d.shape)), d.dtype) for d in declared]
        try:
            check_declared(results, sized)
            return
        except ShapeError:
            if count == len(found):
                raise


def inferred_by_tensorflow(function: TfFunction) -> list[tf.TensorShape]:
    return [tensor.shape for tensor in function.concrete.structured_outputs]


def _static_shapes(function: TfFunction) -> list[Shape]:
    inferred = inferred_by_tensorflow(function)
    if all(shape.is_fully_defined() for shape in inferred):
        return list(map(tuple, inferred))
    repeated = explicit.repeated(function) if function.summary.kinds else function
    if repeated.hlo is not None:
        return hlo.result_shapes(repeated.hlo)
    shapes = ", ".join(map(str, inferred))
    raise dynamic_shape_error(function.name, f"returns {shapes}, as far as TensorFlow can tell")


def _symbolic_shapes(function: TfFunction) -> list[Shape]:
    inferred = inferred_by_tensorflow(function)
    if all(shape.is_fully_defined() for shape in inferred):
        return list(map(tuple, inferred))
    samples, found = Samples.take(function, _static_shapes, smallest=1)
    shapes: list[Any] = [samples.fit_shape(column) for column in zip(*found)]
    if not found or None in shapes:
        given = ", ".join(str(jax.core.ShapedArray(a.shape, a.dtype)) for a in function.in_avals)
        raise dynamic_shape_error(
            function.name, f"returns sizes that are no polynomials in those of {given}"
        )
    return shapes
