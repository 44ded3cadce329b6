"""Symbolic sizes by experiment: TensorFlow is asked at several sizes, and a polynomial is fitted.

There are more samples than coefficients, from the smallest size allowed to a very large one, so
that a size such as `min(n, 5)` or `n // 2` fits no polynomial.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf
from jax.extend import core

from jax2tf._base.errors import ShapeError
from jax2tf._base.types import Shape
from jax2tf._compat.jax.jaxprs import dimension_variables

from ..tracing.function import TfFunction

LARGE = 65_537
_SPARE_SAMPLES = 2


@dataclasses.dataclass(frozen=True)
class Samples:
    variables: list[Any]
    points: list[list[int]]

    @classmethod
    def take[T](
        cls, function: TfFunction, measure: Callable[[TfFunction], T | None], smallest: int
    ) -> tuple[Samples, list[T]]:
        """Measures the function at each point where it is defined; nothing if those are too few."""
        dims = [d for a in function.in_avals for d in a.shape if jax.export.is_symbolic_dim(d)]
        names = sorted({name for dim in dims for name in dimension_variables(dim)})
        variables = list(jax.export.symbolic_shape(",".join(names), scope=dims[0].scope))
        lowest = np.array([max(_lower_bound(variable), smallest) for variable in variables])
        needed = len(_monomials(variables)) + _SPARE_SAMPLES
        offsets = np.random.default_rng(0).permutation(np.arange(5, 16 * needed * len(names)))
        ordinary = offsets[: needed * len(names)].reshape(needed, -1)
        ordinary[:2] = ordinary[:2] // 2 * 2 + [[0], [1]]  # each size is once even and once odd
        points, found = [], []
        for offset in [0 * lowest, *LARGE * np.eye(len(names), dtype=int), *ordinary]:
            point = (lowest + offset).tolist()
            try:
                result = measure(function.with_sizes(dict(zip(names, point))))
            except ShapeError:
                raise
            except ValueError, tf.errors.OpError:  # such as a window larger than the input
                continue
            if result is not None:
                points.append(point)
                found.append(result)
        return cls(variables, points), found if len(found) >= needed else []

    def fit(self, values: Sequence[Any]) -> Any:
        """The polynomial with integer coefficients that has these values, or None."""
        if len(set(values)) == 1:
            return values[0]
        rows = [_monomials(point) for point in self.points]
        # The large points would swamp the fit, so they only check it.
        usual = [i for i, point in enumerate(self.points) if max(point) < LARGE]
        matrix, wanted = np.array(rows, float)[usual], np.array(values, float)[usual]
        if not np.isfinite(wanted).all():
            return None
        coefficients = [round(c) for c in np.linalg.lstsq(matrix, wanted, rcond=None)[0]]
        evaluate = lambda monomials: sum(c * m for c, m in zip(coefficients, monomials) if c)
        if any(evaluate(row) != value for row, value in zip(rows, values)):
            return None
        return evaluate(_monomials(self.variables))

    def fit_shape(self, shapes: Sequence[Sequence[int]]) -> Shape | None:
        if len(set(map(len, shapes))) > 1:
            return None
        dims = tuple(map(self.fit, zip(*shapes)))
        return None if any(dim is None for dim in dims) else dims


def _monomials(values: Sequence[Any]) -> list[Any]:
    pairs = [a * b for a, b in itertools.combinations_with_replacement(values, 2)]
    return [1, *values, *pairs, *[math.prod(values)] * (len(values) > 2)]


def _lower_bound(variable: Any) -> int:
    bound = 1
    try:
        while variable > bound:
            bound += 1
    except core.InconclusiveDimensionOperation:
        pass
    return bound
