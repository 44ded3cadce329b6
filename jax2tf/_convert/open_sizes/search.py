"""Concrete values for symbolic sizes, within what the shapes and the constraints allow."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf

from ..._base.sizes import Sizes
from ..._compat.jax.exports import explicit_constraints
from ..._compat.jax.jaxprs import dimension_variables
from ..._compat.jax.tracing import Question

_USUAL_SIZES = (*range(1, 17), *(2**power for power in range(5, 13)))
_MAX_STEPS = 40


class SizeSearch:
    """Knows what the sizes of inputs with these symbolic and static shapes must meet."""

    def __init__(self, avals: Sequence[Any], static_shapes: Sequence[tf.TensorShape]) -> None:
        places = [(axis, dim) for aval in avals for axis, dim in enumerate(aval.shape)]
        self._places = [(axis, dim) for axis, dim in places if jax.export.is_symbolic_dim(dim)]
        self.names = sorted({name for _, dim in self._places for name in dimension_variables(dim)})
        self._conditions: list[Question] = []
        if not self._places:
            return
        for _, difference, is_equality in explicit_constraints(self._places[0][1].scope):
            self._conditions.append(Question(difference, is_equality))
        for aval, static in zip(avals, static_shapes):
            sizes = [None] * len(aval.shape) if static.rank is None else static
            for dim, size in zip(aval.shape, sizes):
                self._conditions.append(Question(dim - (size or 0), size is not None))

    def near(self, leading: int, other: int, *also: Question) -> dict[str, int] | None:
        """Positive values, close to `leading` for a first axis and from `other` up for the rest."""
        preferred: dict[str, int] = {}
        for axis, dim in sorted(self._places, key=lambda place: place[0] > 0):
            for name in sorted(dimension_variables(dim) - preferred.keys()):
                preferred[name] = other + len(preferred) if axis else leading
        not_empty = [Question(dim - 1, False) for _, dim in self._places]
        return _satisfying([*self._conditions, *not_empty, *also], preferred)

    def allows(self, values: Mapping[str, int]) -> bool:
        return not _misses(self._conditions, values).any()


def holds(question: Question, values: Mapping[str, int]) -> bool:
    return not _misses([question], values).any()


def _misses(conditions: Sequence[Question], values: Mapping[str, int]) -> np.ndarray:
    """How far each condition is from being met."""
    sizes = Sizes(values)
    found = [(int(sizes.size(size)), is_equality) for size, is_equality in conditions]
    return np.array([abs(n) if is_equality else max(-n, 0) for n, is_equality in found], float)


def _satisfying(conditions: Sequence[Question], preferred: dict[str, int]) -> dict[str, int] | None:
    """A local search, which moves one variable at a time."""
    values, weights = preferred, np.ones(len(conditions))
    for _ in range(_MAX_STEPS):
        current = _misses(conditions, values)
        if not current.any():
            return values
        weights[current > 0] *= 2  # a condition that stays unmet comes to outweigh the others
        steps = [sign * int(miss) for miss in current for sign in (1, -1)]
        moves = []  # the best leaves the least unmet, and then strays the least
        for name, value in values.items():
            for size in {*_USUAL_SIZES, *(value + step for step in steps if value + step > 0)}:
                unmet = weights @ _misses(conditions, values | {name: size})
                moves.append((unmet, abs(size - preferred[name]), name, size))
        *_, name, size = min(moves)
        values = values | {name: size}
    return None
