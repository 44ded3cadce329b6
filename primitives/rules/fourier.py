"""Fourier transforms."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import tensorflow as tf
from jax.lax import FftType

from ..emit import Context, Declined, jax_rule, tf_kernel
from ..ir import Dim
from ..ir.traits import is_basic_fft

# By the number of axes, from one to three.
_KERNELS = {
    FftType.FFT: (tf.signal.fft, tf.signal.fft2d, tf.signal.fft3d),
    FftType.IFFT: (tf.signal.ifft, tf.signal.ifft2d, tf.signal.ifft3d),
    FftType.RFFT: (tf.signal.rfft, tf.signal.rfft2d, tf.signal.rfft3d),
    FftType.IRFFT: (tf.signal.irfft, tf.signal.irfft2d, tf.signal.irfft3d),
}


@jax_rule("fft")
def _fft(ctx: Context, x: jax.Array, *, fft_type: FftType, fft_lengths: Sequence[Dim]) -> jax.Array:
    if not (ctx.target.has_linear_algebra or is_basic_fft(fft_type, fft_lengths)):
        raise Declined(
            f"{ctx.target.runtime} has only real forward FFTs, on one or two axes of a power of two"
        )
    shape, dtype = ctx.out_aval.shape, ctx.out_aval.dtype
    if 0 in x.shape:
        return jnp.zeros(shape, dtype)
    if not fft_lengths:
        return x.astype(dtype)
    inner, outer = fft_lengths[-3:], range(-len(fft_lengths), -3)
    kernel = _KERNELS[fft_type][len(inner) - 1]

    def transform(x: tf.Tensor) -> tf.Tensor:
        return kernel(x) if fft_type in (FftType.FFT, FftType.IFFT) else kernel(x, ctx.shape(inner))

    # Axes beyond the third are transformed one by one, while the values are complex.
    if fft_type in (FftType.IFFT, FftType.IRFFT):
        for axis in outer:
            x = jnp.fft.ifft(x, axis=axis)
    x = tf_kernel(transform, x, shape=shape, dtype=dtype)
    if fft_type in (FftType.FFT, FftType.RFFT):
        for axis in outer:
            x = jnp.fft.fft(x, axis=axis)
    return x
