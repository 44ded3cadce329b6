"""Checking input sizes in a format that has no assertion, but whose lookups check their indices."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from jax2tf._base.shapes import size_conditions

from ..capture.traced_signature import TracedSignature

CHECK_NAME = "input_sizes_must_fit"


def failing_index(function: TracedSignature, inputs: Sequence[tf.Tensor]) -> tf.Tensor | None:
    """[0] if the variable sizes fit the signature, or else [2]. None if any sizes do."""
    conditions = [holds for holds in size_conditions(function.avals, inputs) if holds is not True]
    if not conditions:
        return None
    return tf.where(functools.reduce(tf.logical_and, conditions), [0], [2])
