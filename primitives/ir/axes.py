"""Sizes and axes, and how those of two shapes with the same number of elements correspond."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax

from jax2tf._base.types import Shape

type Dim = Any  # an integer, or one of JAX's symbolic sizes, whose class is private


def is_static(*dims: Dim) -> bool:
    return not any(map(jax.export.is_symbolic_dim, dims))


def known_size(shape: Sequence[Dim]) -> int:
    """The number of elements if every symbolic size were 1."""
    return math.prod(filter(is_static, shape))


def axis_groups(
    before: Sequence[Dim], after: Sequence[Dim]
) -> list[tuple[list[int], list[int]]] | None:
    """The smallest runs of axes that a reshape maps onto each other, leaving out unit axes.

    (b, t, 12, 64) -> (b*t, 768) gives [([0, 1], [0]), ([2, 3], [1])].
    """
    if 0 in before:
        return None
    old, new = ([i for i, size in enumerate(shape) if size != 1] for shape in (before, after))
    old_totals = itertools.accumulate((before[i] for i in old), operator.mul)
    new_totals = list(itertools.accumulate((after[i] for i in new), operator.mul))
    groups, old_start, new_start = [], 0, 0
    for old_end, total in enumerate(old_totals, 1):
        if total in new_totals[new_start:]:
            new_end = new_totals.index(total, new_start) + 1
            groups.append((old[old_start:old_end], new[new_start:new_end]))
            old_start, new_start = old_end, new_end
    return groups if (old_start, new_start) == (len(old), len(new)) else None


def regroup(operand: Sequence[Dim], before: Sequence[Dim], after: Sequence[Dim]) -> Shape | None:
    """The shape that broadcasts against `after` as `operand` does against `before`, if any."""
    if not operand:
        return ()
    if (groups := axis_groups(before, after)) is None:
        return None
    shape = [1] * len(after)
    for old, new in groups:
        if all(operand[i] == before[i] for i in old):
            for i in new:
                shape[i] = after[i]
        elif any(operand[i] != 1 for i in old):
            return None
    return tuple(shape)


def free_axes(rank: int, *used: Sequence[int]) -> list[int]:
    return [i for i in range(rank) if not any(i in axes for axes in used)]


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)
