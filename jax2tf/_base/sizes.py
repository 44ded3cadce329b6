"""The run-time values of symbolic dimensions."""

import functools
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self

import jax
import tensorflow as tf

from .._compat.jax.jaxprs import Factor, dimension_terms, dimension_variables
from .errors import ShapeError

type Size = int | tf.Tensor

# Each operation on Python integers, and on tensors.
_OPERATIONS: dict[str, tuple[Callable[..., Size], Callable[..., Size]]] = {
    "floordiv": (operator.floordiv, tf.math.floordiv),
    "mod": (operator.mod, tf.math.floormod),
    "max": (max, tf.maximum),
    "min": (min, tf.minimum),
}


def axis_size(tensor: tf.Tensor, axis: int) -> Size:
    static = tf.compat.dimension_value(tensor.shape[axis])
    return tf.shape(tensor)[axis] if static is None else static


class Sizes:
    """Evaluates symbolic sizes: to integers where TensorFlow knows them, else to int32 tensors."""

    def __init__(
        self, variables: Mapping[str, Size] | None = None, positive: frozenset[str] = frozenset()
    ) -> None:
        self.variables = dict(variables or {})
        self.positive = positive  # the variables that are never 0 at run time
        self._cache: dict[Hashable, Any] = {}

    @classmethod
    def solve(cls, avals: Sequence[Any], tensors: Sequence[tf.Tensor]) -> Self:
        """Reads the dimension variables off the tensors' shapes, without checking those."""
        sizes = cls()
        pending = [
            (dim, tensor, axis)
            for aval, tensor in zip(avals, tensors, strict=True)
            for axis, dim in enumerate(aval.shape)
            if jax.export.is_symbolic_dim(dim)
        ]
        while pending:
            unsolved = [equation for equation in pending if not sizes._solve_one(*equation)]
            if len(unsolved) == len(pending):
                names = {name for dim, _, _ in pending for name in dimension_variables(dim)}
                raise ShapeError(
                    "Cannot solve for values of dimension variables "
                    f"{sorted(names - sizes.variables.keys())} from the input shapes. Each must "
                    "appear in some input size that is linear in it, such as 'n' or '2*n + 1'."
                )
            pending = unsolved
        return sizes

    def size(self, dim: Any) -> Size:
        if not jax.export.is_symbolic_dim(dim):
            return int(dim)
        return self._cached(
            str(dim), lambda: self._sum([self._term(*term) for term in dimension_terms(dim)])
        )

    def shape(self, dims: Sequence[Any]) -> list[int] | tf.Tensor:
        sizes = [self.size(dim) for dim in dims]
        if all(isinstance(size, int) for size in sizes):
            return sizes
        return self._cached(tuple(map(str, dims)), lambda: tf.stack(sizes))

    def may_be_zero(self, dim: Any) -> bool:
        """JAX reasons as if every variable were at least 1, but a batch may be empty."""
        unsure = dimension_variables(dim) - self.positive
        if any(tf.is_tensor(self.variables[name]) for name in unsure):
            return True
        size = self.size(dim)
        return size == 0 if isinstance(size, int) else jax.core.max_dim(dim, 1) != dim

    def _solve_one(self, dim: Any, tensor: tf.Tensor, axis: int) -> bool:
        """Uses `dim == tensor.shape[axis]`; false if other variables must be found first."""
        terms = list(dimension_terms(dim))
        known = [term for term in terms if all(map(self._knows, term[1]))]
        match [term for term in terms if term not in known]:
            case []:
                return True
            case [(coefficient, [str(name)])]:
                actual = axis_size(tensor, axis)
                rest = self._sum([actual, *(self._term(-k, factors) for k, factors in known)])
                self.variables[name] = rest if coefficient == 1 else rest // coefficient
                return True
        return False

    def _knows(self, factor: Factor) -> bool:
        if isinstance(factor, str):
            return factor in self.variables
        return all(dimension_variables(dim) <= self.variables.keys() for dim in factor[1])

    def _term(self, coefficient: int, factors: list[Factor]) -> Size:
        values = [self._factor(factor) for factor in factors]
        if coefficient != 1 or not values:
            values.append(coefficient)
        return functools.reduce(operator.mul, values)

    def _factor(self, factor: Factor) -> Size:
        if isinstance(factor, str):
            if factor not in self.variables:
                raise ShapeError(
                    f"Encountered dimension variable '{factor}' that is not appearing in the "
                    "shapes of the function arguments."
                )
            return self.variables[factor]
        operands = [self.size(dim) for dim in factor[1]]
        on_integers, on_tensors = _OPERATIONS[factor[0]]
        if all(isinstance(operand, int) for operand in operands):
            return on_integers(*operands)
        return on_tensors(*operands)

    @staticmethod
    def _sum(values: Sequence[Size]) -> Size:
        return functools.reduce(operator.add, values)

    def _cached(self, key: Hashable, make: Callable[[], Any]) -> Any:
        # A tensor made inside a loop body or a branch is of no use outside it.
        key = (tf.compat.v1.get_default_graph(), key)
        if key not in self._cache:
            self._cache[key] = make()
        return self._cache[key]
