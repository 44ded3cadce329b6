"""Guessing how much work an op does, before its symbolic sizes are known.

oneDNN wakes its threads for every op, which takes tens of microseconds. TensorFlow's own kernels
are slower for each element but start at once, so they win on small tensors, as in a decoding step.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence

from jax2tf._compat.jax.jaxprs import Factor, dimension_terms

from .axes import Dim, is_static

SMALL = 4096  # elements for each example
_TYPICAL_LENGTH = 256
_OPERATIONS: dict[str, Callable[..., int]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": max,
    "min": min,
}


def size_per_example(shape: Sequence[Dim]) -> int:
    """The number of elements, if one dimension variable is the batch and the others are typical."""
    size = math.prod(size_given(dim, {}) for dim in shape)
    return size if is_static(*shape) else size // _TYPICAL_LENGTH


def is_small(shape: Sequence[Dim]) -> bool:
    return size_per_example(shape) <= SMALL


def size_given(dim: Dim, variables: Mapping[str, int]) -> int:
    """The size for these values of its variables. One that is left out has a typical value."""
    if is_static(dim):
        return int(dim)

    def value(factor: Factor) -> int:
        if isinstance(factor, str):
            return variables.get(factor, _TYPICAL_LENGTH)
        return _OPERATIONS[factor[0]](*(size_given(inner, variables) for inner in factor[1]))

    return sum(k * math.prod(map(value, factors)) for k, factors in dimension_terms(dim))
