"""Weights as integers, rounded so that their layers' outputs move as little as possible."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .network import Layer, Weight

_LARGEST = 127
_CHUNK = 2**20  # elements that are rounded at a time
# Neighbours in an image or a sound are about this alike.
_LIKENESS = 0.7
_MOST_TAPS = 128
_FLOAT16_ERROR = 2**-10


class Rounded(NamedTuple):
    integers: np.ndarray
    scales: np.ndarray  # which broadcast against them


def round_weight(weight: Weight, least_scales: np.ndarray | float = 0.0) -> Rounded:
    value, shape = weight.value, weight.scale_shape
    axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
    reach = np.maximum(value.max(axes, keepdims=True), -value.min(axes, keepdims=True))
    # A channel of zeros may have any scale, but kernels refuse extreme ones.
    floor = 1e-6 * float(reach.max()) or 1.0
    scales = np.maximum(np.maximum(reach, floor).ravel() / _LARGEST, least_scales)
    scales = np.maximum(scales, np.finfo(np.float32).tiny).astype(np.float32).reshape(shape)
    integers = np.empty(value.shape, np.int8)
    # A transposed convolution's neighbouring taps go to different outputs.
    has_taps = weight.kind in ("CONV_2D", "DEPTHWISE_CONV_2D")
    for rows in _chunks(value):
        steps = value[rows] / np.broadcast_to(scales, value.shape)[rows]
        if has_taps and 1 < math.prod(value.shape[1:3]) <= _MOST_TAPS:
            integers[rows] = _round_taps(steps)
        else:
            integers[rows] = np.rint(steps)
    return Rounded(integers, scales)


def _round_taps(kernel: np.ndarray) -> np.ndarray:
    """Each tap's rounding error goes to the taps beside it, which see nearly the same input.

    With C as the correlation of the taps' inputs, the Cholesky factor of its inverse gives the
    least-squares correction of the taps that are still to be rounded.
    """
    outputs, height, width, inputs = kernel.shape
    along = [_LIKENESS ** abs(np.subtract.outer(*[np.arange(n)] * 2)) for n in (height, width)]
    correlation = np.kron(*along) + 0.07 * np.eye(height * width)
    factor = np.linalg.cholesky(np.linalg.inv(correlation))
    shares = (factor / np.diag(factor)).astype(np.float32)
    taps = kernel.reshape(outputs, -1, inputs).transpose(1, 0, 2).reshape(height * width, -1)
    rounded, errors = np.empty_like(taps), np.empty_like(taps)
    for tap in range(len(taps)):
        wanted = taps[tap] - shares[tap, :tap] @ errors[:tap]
        rounded[tap] = np.clip(np.rint(wanted), -_LARGEST, _LARGEST)
        errors[tap] = wanted - rounded[tap]
    return rounded.reshape(-1, outputs, inputs).transpose(1, 0, 2).reshape(kernel.shape)


def corrected_bias(layer: Layer, rounded: Rounded, means: np.ndarray | None) -> np.ndarray:
    """The layer's bias, less what rounding its weight adds for an average input."""
    if means is None or layer.kind == "TRANSPOSE_CONV":
        return layer.bias
    value, outputs = layer.weight.value, len(layer.bias)
    if layer.kind == "DEPTHWISE_CONV_2D":
        errors = (rounded.integers * rounded.scales - value).sum((0, 1, 2))
        return layer.bias - errors * np.repeat(means, outputs // len(means))
    groups = means.reshape(-1, value.shape[-1])
    group_of = np.arange(outputs) * len(groups) // outputs
    shift = np.empty(outputs, np.float32)
    for rows in _chunks(value):
        errors = rounded.integers[rows] * rounded.scales[rows] - value[rows]
        errors = errors.reshape(len(errors), -1, value.shape[-1]).sum(1)
        shift[rows] = (errors * groups[group_of[rows]]).sum(1)
    return layer.bias - shift


def as_float16(weight: Weight) -> np.ndarray | None:
    """None if a channel is too large or too small for it, or if it holds counts that it rounds."""
    value = np.atleast_2d(weight.value)
    with np.errstate(over="ignore"):
        halves = value.astype(np.float16)
    error = size = 0.0
    is_whole = True
    for rows in _chunks(value):
        error += abs(halves[rows] - value[rows]).sum(dtype=np.float64)
        size += abs(value[rows]).sum(dtype=np.float64)
        is_whole = is_whole and bool((np.rint(value[rows]) == value[rows]).all())
    if error > (0 if is_whole else _FLOAT16_ERROR * size):
        return None
    return halves.reshape(weight.value.shape)


def _chunks(value: np.ndarray) -> Iterator[slice]:
    step = max(1, _CHUNK * len(value) // value.size)
    return (slice(start, start + step) for start in range(0, len(value), step))
