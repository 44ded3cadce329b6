"""The shapes of a function's results, which JAX needs before the function runs."""

import jax

from jax2tf._base.errors import ShapeError
from jax2tf._base.types import Shape

from ..state import explicit
from ..tracing import hlo
from ..tracing.function import TfFunction, derived
from ..tracing.samples import fitted_shapes


@derived
def result_shapes(function: TfFunction) -> list[Shape]:
    """The declared shapes, or else those that TensorFlow or XLA infers."""
    if function.out_shapes is not None:
        return list(function.out_shapes)
    inferred = [tensor.shape for tensor in function.concrete.structured_outputs]
    if function.extends is not None:
        first = result_shapes(function.extends)
        return [*first, *map(tuple, inferred[len(first) :])]
    if all(shape.is_fully_defined() for shape in inferred):
        return list(map(tuple, inferred))
    if function.is_symbolic:
        if shapes := fitted_shapes(function, result_shapes):
            return shapes
        given = ", ".join(str(jax.core.ShapedArray(a.shape, a.dtype)) for a in function.in_avals)
        found = f"sizes that are no polynomials in those of {given}"
    else:
        pure = explicit.repeated(function) if function.summary.kinds else function
        if pure.hlo is not None:
            return hlo.result_shapes(pure.hlo)
        found = f"{', '.join(map(str, inferred))}, as far as TensorFlow can tell"
    raise ShapeError(
        f"call_tf cannot call functions whose output has dynamic shape: {function.name} returns "
        f"{found}. If you know the shapes, pass output_shape_dtype or use tf.ensure_shape; "
        "otherwise pad the results to a fixed size, or call the function outside jit."
    )
