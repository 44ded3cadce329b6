"""Guessing how much work an op does, before its symbolic sizes are known.

oneDNN wakes its threads for every op, which takes tens of microseconds. TensorFlow's own kernels
are slower for each element but start at once, so they win on small tensors, as in a decoding step.
"""

import enum
import math
from collections.abc import Sequence
from typing import Any

from jax2tf._base.sizes import Sizes
from jax2tf._compat.jax.jaxprs import dimension_variables

SMALL = 4096  # elements for each example
_TYPICAL_LENGTH = 256
_WORTH_HALVING = 2**20  # products for each example; below this, twice the ops cost too much


class Halving(enum.Enum):
    """How layers are chosen to run as two halves side by side. The fastest way comes first."""

    BY_WORK = enum.auto()
    BY_WEIGHTS = enum.auto()  # on which signatures with inputs of different sizes agree
    NONE = enum.auto()


def size_per_example(shape: Sequence[Any]) -> int:
    """The number of elements, if one dimension variable is the batch and the others are typical."""
    names = set().union(*map(dimension_variables, shape))
    sizes = Sizes(dict.fromkeys(names, _TYPICAL_LENGTH))
    return math.prod(map(sizes.size, shape)) // (_TYPICAL_LENGTH if names else 1)


def is_small(shape: Sequence[Any]) -> bool:
    return size_per_example(shape) <= SMALL


def is_worth_halving(input_shape: Sequence[Any], outputs: int) -> bool:
    """For a layer that maps the last axis of its input to this many outputs."""
    return size_per_example((*input_shape, outputs)) >= _WORTH_HALVING
