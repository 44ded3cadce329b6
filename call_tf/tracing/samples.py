"""Tracing a function of symbolic sizes at several actual ones, since TensorFlow has no symbols.

Samples prove nothing. They refute a wrong declaration early, and they suggest a polynomial for a
result's size, which `TfFunction.emit_checked` then checks on every call. There are more samples
than coefficients, from the smallest size allowed to a very large one, so that a size such as
`min(n, 5)` or `n // 2` is refused at once.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf
from jax.extend import core

from jax2tf._base.errors import ShapeError
from jax2tf._base.sizes import Sizes
from jax2tf._base.types import Shape
from jax2tf._compat.jax.jaxprs import dimension_variables

from ..types import Aval
from .function import TfFunction
from .results import check_declared

# A value for each dimension variable, in the order of their names.
type Point = tuple[int, ...]

_LARGE = 65_537
_SPARE_SAMPLES = 2


def fitted_shapes(
    function: TfFunction, measure: Callable[[TfFunction], list[Shape]]
) -> list[Shape] | None:
    """Polynomial shapes that agree with `measure` at every sample, if there are such."""
    variables = _variables(function.in_avals)
    found = _sample(function, measure)
    shapes = []
    for samples in zip(*found.values()):
        shape = tuple(_fit(dict(zip(found, sizes)), variables) for sizes in zip(*samples))
        if any(size is None for size in shape) or len(set(map(len, samples))) > 1:
            return None
        shapes.append(shape)
    return shapes or None


def refute_declaration(function: TfFunction, declared: Sequence[Aval]) -> None:
    """Refuses shapes that are wrong at every size tried: constraints may rule out some sizes."""
    names = _names(function.in_avals)
    if not set(_names(declared)) <= set(names):
        return
    found = _sample(function, lambda sized: sized.concrete.outputs)
    for count, (point, results) in enumerate(found.items(), 1):
        try:
            check_declared(results, _sized(declared, names, point))
            return
        except ShapeError:
            if count == len(found):
                raise


def _sample[T](function: TfFunction, measure: Callable[[TfFunction], T]) -> dict[Point, T]:
    """Measures the function at each point where it is defined; nothing if those are too few."""
    names = _names(function.in_avals)
    lowest = np.array(list(map(_lower_bound, _variables(function.in_avals))))
    needed = len(_monomials(lowest.tolist())) + _SPARE_SAMPLES
    offsets = np.random.default_rng(0).permutation(np.arange(5, 16 * needed * len(names)))
    ordinary = offsets[: needed * len(names)].reshape(needed, -1)
    ordinary[:2] = ordinary[:2] // 2 * 2 + [[0], [1]]  # each size is once even and once odd
    found = {}
    for offset in [0 * lowest, *_LARGE * np.eye(len(names), dtype=int), *ordinary]:
        point = tuple((lowest + offset).tolist())
        sized = function.variant(function.build, _sized(function.in_avals, names, point))
        try:
            found[point] = measure(sized)
        except ShapeError:
            raise
        except ValueError, tf.errors.OpError:  # such as a window larger than the input
            continue
    return found if len(found) >= needed else {}


def _fit(sizes: dict[Point, int], variables: Sequence[Any]) -> Any:
    """The polynomial with integer coefficients that has these values, or None."""
    # The large points would swamp the fit, so they only check it.
    usual = {point: size for point, size in sizes.items() if max(point) < _LARGE}
    matrix = np.array(list(map(_monomials, usual)), float)
    solution = np.linalg.lstsq(matrix, np.array(list(usual.values()), float))[0]
    evaluate = lambda values: sum(round(c) * term for c, term in zip(solution, _monomials(values)))
    if any(evaluate(point) != size for point, size in sizes.items()):
        return None
    return evaluate(variables)


def _monomials(values: Sequence[Any]) -> list[Any]:
    """The terms up to the second degree, and the product of all the values."""
    terms = [1, *values, *(a * b for a, b in itertools.combinations_with_replacement(values, 2))]
    if len(values) > 2:
        terms.append(math.prod(values))
    return terms


def _names(avals: Sequence[Aval]) -> list[str]:
    return sorted({name for a in avals for size in a.shape for name in dimension_variables(size)})


def _variables(avals: Sequence[Aval]) -> Shape:
    scope = next(d.scope for aval in avals for d in aval.shape if jax.export.is_symbolic_dim(d))
    return tuple(jax.export.symbolic_shape(",".join(_names(avals)), scope=scope))


def _sized(avals: Sequence[Aval], names: Sequence[str], point: Point) -> list[Aval]:
    size = Sizes(dict(zip(names, point))).size
    return [jax.ShapeDtypeStruct(tuple(map(size, aval.shape)), aval.dtype) for aval in avals]


def _lower_bound(variable: Any) -> int:
    bound = 1
    with contextlib.suppress(core.InconclusiveDimensionOperation):
        while variable > bound:
            bound += 1
    return bound
