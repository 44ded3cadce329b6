"""The geometry of sliding windows, which convolutions and pooling share."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from ..ir import Dim
from .indexing import take

MAX_TAPS = 1024  # a kernel that adds more elements of a window in turn would drift


@dataclasses.dataclass(frozen=True)
class Axis:
    """How `count` windows of `size` elements lie along one axis."""

    size: Dim
    count: Dim
    stride: Dim = 1
    padding: Sequence[Dim] = (0, 0)
    base_dilation: int = 1
    dilation: int = 1

    @property
    def span(self) -> Dim:
        return (self.size - 1) * self.dilation + 1

    @property
    def has_windows(self) -> bool:
        """Whether a window fits for every positive value of the symbolic sizes."""
        return jax.core.max_dim(self.count, 1) == self.count

    @property
    def is_padded(self) -> bool:
        return tuple(self.padding) != (0, 0) or self.base_dilation != 1

    @property
    def is_trivial(self) -> bool:
        return self.size == 1 and self.stride == 1 and not self.is_padded


def pad_axes(
    x: jax.Array, fill: ArrayLike, axes: Sequence[Axis], first: int = 1
) -> tuple[jax.Array, list[Axis]]:
    """Applies the padding and base dilation of the axes from `first` on, and returns them bare."""
    if any(axis.is_padded for axis in axes):
        config: list[tuple[Dim, ...]] = [(0, 0, 0)] * x.ndim
        config[first : first + len(axes)] = [(*a.padding, a.base_dilation - 1) for a in axes]
        x = lax.pad(x, fill if isinstance(fill, jax.Array) else np.asarray(fill, x.dtype), config)
    return x, [dataclasses.replace(axis, padding=(0, 0), base_dilation=1) for axis in axes]


def named_padding(x: jax.Array, axes: Sequence[Axis]) -> str | None:
    """TensorFlow's name for the padding of `x[batch, *axes, features]`, if it has one."""
    if not any(axis.is_padded for axis in axes):
        return "VALID"
    spans, strides = [axis.span for axis in axes], [axis.stride for axis in axes]
    same = lax.padtype_to_pads(x.shape[1:-1], spans, strides, "SAME")
    matches = all(tuple(a.padding) == tuple(p) and a.base_dilation == 1 for a, p in zip(axes, same))
    return "SAME" if matches else None


def take_windows(x: jax.Array, index: int, axis: Axis) -> jax.Array:
    """Replaces the unpadded axis `index` with two: the window, and the element within it."""
    grid = (axis.count, axis.size)
    window, element = (lax.broadcasted_iota(np.int32, grid, i) for i in range(2))
    return take(x, window * axis.stride + element * axis.dilation, index)
