"""Tracing with sizes left open, where a model may need facts about them that nobody stated."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import tensorflow as tf

from jax2tf._base.errors import Error, ShapeError, first_line
from jax2tf._base.shapes import symbolic_shapes
from jax2tf._base.sizes import Sizes
from jax2tf._base.types import Shape
from jax2tf._compat.jax.jaxprs import dimension_terms, dimension_variables
from jax2tf._convert.open_sizes import Observed, Recorder, Trace, observe

from .traced_model import TracedModel

_PROBE_SIZES = (2, 32)


class OpenSizes(NamedTuple):
    """Arguments for `symbolic_shapes`, with a specification or None for each input."""

    names: Sequence[str]
    static: Sequence[tf.TensorShape]
    specs: Sequence[str | None]
    constraints: Sequence[str]


def trace_open(
    trace: Trace[TracedModel], sizes: OpenSizes
) -> tuple[list[Shape], Observed[TracedModel]]:
    """Traces on symbolic shapes, adding the facts without which the program has no meaning.

    Those are that a mask is as long as its tokens, and that a sequence fits its position table.
    When a trace fails, the two sizes that JAX last found unequal suggest one. It is added to the
    shapes or the constraints, so the saved graph refuses the sizes for which it does not hold.
    """
    named = {"batch", *re.findall(r"\w+", str([sizes.specs, sizes.constraints]))}
    while True:
        shapes, recorder = symbolic_shapes(*sizes), Recorder()
        variables = {v for shape in shapes for dim in shape for v in dimension_variables(dim)}
        try:
            return shapes, observe(trace, shapes, recorder, with_rules=bool(variables))
        except Error:
            raise
        except Exception as error:
            if better := _made_equal(sizes, shapes, recorder.last_unequal, variables - named):
                sizes = better
                continue
            is_open = isinstance(error, jax.errors.InconclusiveDimensionOperation)
            if is_open or (variables and _traces_when_fixed(trace, shapes, variables)):
                raise _explained(error, sizes.names, shapes) from error
            raise


def _made_equal(
    sizes: OpenSizes, shapes: Sequence[Shape], pair: Sequence[Any], unnamed: set[str]
) -> OpenSizes | None:
    """`sizes` with a fact that makes the two sizes in `pair` one, if there is such a fact."""
    texts = sorted(map(str, pair), key=lambda text: (len(text), text))
    if pair and unnamed.issuperset(texts):
        dims = [[texts[0] if str(d) in texts else str(d) for d in shape] for shape in shapes]
        return sizes._replace(specs=list(map(", ".join, dims)))
    for bound in _bounds(pair):
        constraints = [*sizes.constraints, bound]
        one, other = jax.export.symbolic_shape(", ".join(texts), constraints=constraints)
        if one == other and bound not in sizes.constraints:
            return sizes._replace(constraints=constraints)
    return None


def _bounds(dims: Sequence[Any]) -> Iterator[str]:
    """For each `min(end, limit)` that clips a slice to its table, the fact that it fits."""
    factors = [f for dim in dims for _, term in dimension_terms(dim) for f in term]
    for operation, operands in (factor for factor in factors if not isinstance(factor, str)):
        limit, end = sorted(operands, key=lambda dim: len(dimension_variables(dim)))
        if operation == "min" and not dimension_variables(limit):
            yield f"{end} <= {limit}"
        yield from _bounds(operands)


def _traces_when_fixed(trace: Trace[TracedModel], shapes: Sequence[Shape], names: set[str]) -> bool:
    for sizes in (Sizes(dict.fromkeys(names, size)) for size in _PROBE_SIZES):
        with contextlib.suppress(Exception):
            trace([tuple(sizes.shape(shape)) for shape in shapes])
            return True
    return False


def _explained(error: Exception, names: Sequence[str], shapes: Sequence[Shape]) -> ShapeError:
    listed = ", ".join(f"'{name}' {shape}" for name, shape in zip(names, shapes))
    return ShapeError(
        f"fn cannot be traced with sizes left open, as in {listed}: "
        f"{first_line(error).rstrip('.:')}. Fix that size in inputs, give equal sizes one name in "
        "polymorphic_shapes, or state what holds for it in polymorphic_constraints. NumPy and "
        "len() need fixed sizes; jax.numpy and .shape do not."
    )
