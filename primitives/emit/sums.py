"""Sums whose error does not grow with their length.

JAX adds in a tree. So does TensorFlow along the last axis, but along any other it adds one term at
a time, as TFLite may along all. The mean of a 4K image of 200s would come out as 213.7. A long sum
is therefore cut into short ones, whose results are summed in the same way.
"""

import itertools
import math
from collections.abc import Collection, Sequence

import tensorflow as tf

from jax2tf._base.sizes import Size

from ..ir import Dim, is_static
from ..ir.cost import is_small
from .context import Context
from .tensors import in_double, reshaped

MAX_IN_TURN = 256  # terms; their sum is off by 2e-6 at most in practice
_SYMBOLIC_CUTS = 2  # which leave a short sum of up to 256**3 terms


def would_drift(ctx: Context, shape: Sequence[Dim], axes: Collection[int]) -> bool:
    """Whether one op might add too many terms in turn."""
    length = math.prod(shape[axis] for axis in axes)
    if length == 0 or (is_static(length) and length <= MAX_IN_TURN):
        return False
    first = min(axis for axis in axes if shape[axis] != 1)
    if any(shape[axis] != 1 for axis in range(first, len(shape)) if axis not in axes):
        return True
    return ctx.target.sums_in_turn and not (is_static(length) and length <= ctx.target.longest_row)


def accurate_sum(
    ctx: Context, x: tf.Tensor, shape: Sequence[Dim], axes: Collection[int]
) -> tf.Tensor:
    """Sums over each run of neighbouring axes, from the last. The caller restores the shape."""
    runs = itertools.groupby(range(len(shape)), lambda axis: axis in axes)
    groups = [(summed, math.prod(shape[axis] for axis in run)) for summed, run in runs]
    sizes = [size for _, size in groups]
    for index in reversed(range(len(groups))):
        if groups[index][0]:
            view = math.prod(sizes[:index]), sizes[index], math.prod(sizes[index + 1 :])
            x = _sum_middle_axis(ctx, x, view)
            sizes[index] = 1
    return x


def _sum_middle_axis(ctx: Context, x: tf.Tensor, view: Sequence[Dim]) -> tf.Tensor:
    x = reshaped(ctx, x, view)
    if not would_drift(ctx, view, [1]):
        return tf.reduce_sum(x, 1)
    before, length, after = map(ctx.size, view)
    if isinstance(length, int):
        while length > MAX_IN_TURN:
            x, length = _shorten(x, before, length, after)
        return tf.reduce_sum(x, 1)
    if not ctx.target.has_executor_ops:  # a converter may not know float64
        for _ in range(_SYMBOLIC_CUTS):
            x, length = _shorten(x, before, length, after)
        return tf.reduce_sum(x, 1)
    # Two casts are quicker than the ops that work out a cut, as long as there is little to cast.
    if not is_small(view):
        x, _ = _shorten(x, before, length, after)
    return in_double(lambda x: tf.reduce_sum(x, 1), x)


def _shorten(x: tf.Tensor, before: Size, length: Size, after: Size) -> tuple[tf.Tensor, Size]:
    """Adds up equal pieces of the middle axis, and returns their sum and its length."""
    least = (length + MAX_IN_TURN - 1) // MAX_IN_TURN
    if isinstance(length, int):
        # Pieces that fit exactly spare a padded copy.
        exact = (size for size in range(least, 16 * least) if length % size == 0 and size < length)
        piece = next(exact, least)
    else:
        piece = tf.maximum(least, 1)
    count = (length + piece - 1) // piece
    missing = count * piece - length
    if tf.is_tensor(missing) or missing:
        x = tf.pad(x, [[0, 0], [0, missing], [0, 0]])
    total = tf.reduce_sum(tf.reshape(x, [before, count, piece * after]), 1)
    return tf.reshape(total, [before, piece, after]), piece
