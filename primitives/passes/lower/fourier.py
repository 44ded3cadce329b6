"""A Fourier transform of any length -> products with small matrices.

    a short length          one product with the transform's matrix
    a length of a * b       b transforms of length a, a rotation, and a of length b (Cooley-Tukey)
    a long prime length     a convolution with a chirp, by transforms of a longer one (Bluestein)

A symbolic length has no known factors, so it goes the last way, with its tables made at run time.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import FftType

from jax2tf._base.types import Shape

from ...ir import Dim, is_static

_LONGEST_MATRIX = 128
_FIXED_FACTOR = 256  # of the convolution's length, where that is symbolic


def transform(x: jax.Array, kind: FftType, lengths: Sequence[Dim], shape: Shape) -> jax.Array:
    """`lax.fft`, whose result has `shape`."""
    real = jnp.finfo(x.dtype).dtype
    if 0 in x.shape or 0 in shape or not lengths:
        dtype = real if kind == FftType.IRFFT else _complex_type(x)
        return jnp.zeros(shape, dtype) if lengths else x.astype(dtype)
    is_inverse = kind in (FftType.IFFT, FftType.IRFFT)
    if is_inverse:  # the conjugate of the forward transform of the conjugate
        x = x.conj()
    axes = range(x.ndim - len(lengths), x.ndim)
    # The real side's axis is next to the real values.
    for axis in axes if is_inverse else reversed(axes):
        x = jnp.moveaxis(x, axis, -1)
        rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        length = lengths[axis - axes.start]
        if kind == FftType.IRFFT and axis == axes[-1]:
            rows = _with_mirrored_half(rows, length)
        count = shape[axis] if kind == FftType.RFFT else length
        x = jnp.moveaxis(_forward(rows, count).reshape(*x.shape[:-1], count), -1, axis)
    if not is_inverse:
        return x
    scale = 1 / jnp.asarray(math.prod(lengths), real)
    return x.real * scale if kind == FftType.IRFFT else lax.complex(x.real * scale, x.imag * -scale)


def _with_mirrored_half(rows: jax.Array, length: Dim) -> jax.Array:
    """The missing terms are conjugates of given ones, so they double those terms' real parts."""
    index = _count(rows.shape[1])
    weights = 1 + ((index > 0) & (2 * index < length)).astype(rows.real.dtype)
    return _resized(lax.complex(rows.real * weights, rows.imag * weights), length)


def _forward(rows: jax.Array, count: Dim) -> jax.Array:
    """The first `count` terms of each row's transform."""
    length = rows.shape[1]
    if not is_static(length):
        return _resized(_by_convolution(rows), count)
    if length <= _LONGEST_MATRIX:
        return _by_matrix(rows, count)
    factor = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
    return _resized(_by_factors(rows, factor) if factor > 1 else _by_convolution(rows), count)


def _by_matrix(rows: jax.Array, count: Dim) -> jax.Array:
    length = rows.shape[1]
    roots = _roots(_outer(length, count), length, _complex_type(rows))
    return rows.astype(roots.dtype) @ roots


def _by_factors(rows: jax.Array, first: int) -> jax.Array:
    batch, length = rows.shape
    second = length // first
    x = _forward(rows.reshape(batch, first, second).mT.reshape(batch * second, first), first)
    x = x.reshape(batch, second, first) * _roots(_outer(second, first), length, x.dtype)
    x = x.mT.reshape(batch * first, second)
    x = _forward(x, second) if is_static(second) else _by_matrix(x, second)
    return x.reshape(batch, first, second).mT.reshape(batch, length)


def _by_convolution(rows: jax.Array) -> jax.Array:
    """Since 2jk = j*j + k*k - (k - j)**2, the sum over j is a convolution between two chirps."""
    length, dtype = rows.shape[1], _complex_type(rows)
    xp: Any = np if is_static(length) else jnp
    if is_static(length):
        size = 1 << (2 * length - 2).bit_length()
        forward = lambda x: _forward(x, size)
    else:
        size = _FIXED_FACTOR * (2 * length // _FIXED_FACTOR + 1)
        forward = lambda x: _by_factors(x, _FIXED_FACTOR)
    chirp = _chirp(_count(length), length, dtype)
    distance = xp.minimum(_count(size), size - _count(size))
    kernel = (_chirp(distance, length, dtype).conj() * (distance < length))[None]
    spectrum = np.fft.fft(kernel) if is_static(length) else forward(kernel)
    spectrum = (spectrum / xp.asarray(size, jnp.finfo(dtype).dtype)).astype(dtype)
    product = forward(_resized(rows * chirp, size)) * spectrum
    return _resized(forward(product.conj()), length).conj() * chirp


def _chirp(index: Any, length: Dim, dtype: np.dtype) -> Any:
    """exp(-i * pi * index**2 / length). Squaring digit by digit keeps within 32 bits."""
    square = 0
    for unit in (64**3, 64**2, 64, 1):
        digit = index // unit if unit == 64**3 else index // unit % 64
        square = (square * 64 + digit * index) % (2 * length)
    return _roots(square, 2 * length, dtype)


def _roots(steps: Any, length: Dim, dtype: np.dtype) -> Any:
    """exp(-2i * pi * steps / length), as a constant if `steps` is one."""
    if isinstance(steps, np.ndarray):
        return np.exp(-2j * np.pi * (steps % length) / length).round(16).astype(dtype)
    real = jnp.finfo(dtype).dtype
    angle = (steps % length).astype(real) * (-2 * math.pi / jnp.asarray(length, real))
    return lax.complex(jnp.cos(angle), jnp.sin(angle))


def _count(size: Dim) -> Any:
    return np.arange(size) if is_static(size) else lax.iota(np.int32, size)


def _outer(rows: Dim, columns: Dim) -> Any:
    return _count(rows)[:, None] * _count(columns)


def _resized(rows: jax.Array, size: Dim) -> jax.Array:
    """Each row cut, or extended with zeros."""
    length = rows.shape[1]
    if size == length:
        return rows
    if is_static(size, length):
        return rows[:, :size] if size < length else jnp.pad(rows, [(0, 0), (0, size - length)])
    index = lax.iota(np.int32, size)  # JAX may not be able to tell which size is the larger
    return jnp.where(index < length, jnp.take(rows, index, 1, mode="clip"), 0)


def _complex_type(x: jax.Array) -> np.dtype:
    return np.result_type(x.dtype, np.complex64)
