"""Moving values between JAX and TensorFlow, without a copy where that is safe."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import tensorflow as tf

from jax2tf._base.dtypes import to_jax
from jax2tf._compat.jax.primitives import on_default_device
from jax2tf._compat.tensorflow.graphs import recording, view

from .narrowing import overflow_message

# TensorFlow's kernels abort the process on memory that is less aligned than this.
_ALIGNMENT = 64
_SHARED_DTYPES = frozenset(
    {np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
    | {np.dtype(f"float{bits}") for bits in (16, 32, 64)}
)


def eager_scope() -> contextlib.AbstractContextManager[None]:
    """JAX may compute with actual values while TensorFlow is tracing a function."""
    return contextlib.nullcontext() if tf.executing_eagerly() else _outside_graph()


@contextlib.contextmanager
def _outside_graph() -> Iterator[None]:
    with tf.init_scope(), recording():
        yield


def to_tensor(value: jax.typing.ArrayLike, dtype: np.dtype | None = None) -> tf.Tensor:
    """JAX's arrays never change, and TensorFlow never writes into memory that it does not own."""
    if isinstance(value, jax.Array) and _can_share(value):
        return tf.experimental.dlpack.from_dlpack(value.__dlpack__())
    return tf.constant(np.array(value, dtype))  # JAX keeps scalars as Python numbers


def to_array(tensor: tf.Tensor) -> jax.Array:
    """A variable copies its buffer before an update while anyone else still holds it."""
    dtype = to_jax(tensor.dtype)
    on_cpu = tensor.backing_device.endswith("CPU:0")
    if not on_cpu and dtype in _SHARED_DTYPES and dtype == tensor.dtype.as_numpy_dtype:
        return jax.dlpack.from_dlpack(tensor)
    return on_default_device(to_numpy(tensor, dtype))


def to_numpy(tensor: tf.Tensor, dtype: np.dtype) -> np.ndarray:
    """A view of the tensor, or a copy if it has to be narrowed to `dtype`."""
    array = view(tensor)
    narrowed = array.astype(dtype, copy=False)
    if narrowed is not array and tensor.dtype.is_integer and not np.array_equal(narrowed, array):
        raise OverflowError(overflow_message(array.dtype.name, narrowed.dtype.name))
    return narrowed


def _can_share(array: jax.Array) -> bool:
    if array.dtype not in _SHARED_DTYPES or len(array.sharding.device_set) > 1 or not array.size:
        return False
    device: Any = next(iter(array.sharding.device_set))
    if device.platform == "cpu":
        reachable = device.id == 0
    else:  # TensorFlow keeps int32 in host memory, whatever the device
        gpus = len(tf.config.list_logical_devices("GPU"))
        reachable = device.platform == "gpu" and device.id < gpus and array.dtype != np.int32
    return reachable and array.unsafe_buffer_pointer() % _ALIGNMENT == 0
