"""The dtypes and shapes that a stored model declares, and its tensors' values."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np
import tensorflow as tf
from tensorflow.core.framework.tensor_shape_pb2 import TensorShapeProto

# The dtypes that TF Serving's REST API carries.
REST_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint32", "uint64")
REST_DTYPES = ("float32", "float64", "bool", "string", *REST_INTEGERS)


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A dtype's name and a shape. None is a size, or a rank, that is left open."""

    dtype: str
    shape: tuple[int | None, ...] | None

    @classmethod
    def from_proto(cls, dtype: int, shape: TensorShapeProto | None) -> Self:
        sizes = None if shape is None or shape.unknown_rank else tuple(tf.TensorShape(shape))
        return cls(tf.as_dtype(dtype).name if dtype else "composite", sizes)

    @property
    def has_rows(self) -> bool:
        """Whether the first size is open."""
        return self.shape is not None and self.shape[:1] == (None,)

    def accepts(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(shape, self.shape)
        return len(shape) == len(self.shape) and all(want in (None, got) for got, want in pairs)

    def with_hidden_axes(self, array: np.ndarray) -> np.ndarray:
        """JSON's `[]` does not show the axes after an empty one, so they are this type's."""
        hidden = (self.shape or ())[array.ndim :]
        fixed = [size for size in hidden if size is not None]
        if array.size or len(fixed) < len(hidden):
            return array
        return array.reshape(*array.shape, *fixed)

    def ones(self) -> np.ndarray:
        """An array of this type, with 1 for each open size. It is a view, and takes no memory."""
        one = np.array(
            b"1" if self.dtype == "string" else 1, tf.as_dtype(self.dtype).as_numpy_dtype
        )
        return np.broadcast_to(one, [1 if size is None else size for size in self.shape or ()])

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return f"{self.dtype}[{sizes}]"


def described(infos: Mapping[str, tf.compat.v1.TensorInfo]) -> dict[str, Tensor]:
    """The inputs or the outputs of a SignatureDef, in the order of their names."""
    return {
        name: Tensor.from_proto(x.dtype, x.tensor_shape if x.HasField("tensor_shape") else None)
        for name, x in sorted(infos.items())
    }


def to_array(tensor: tf.Tensor) -> np.ndarray:
    """The tensor's value, with scalars as arrays too and strings as objects."""
    return np.asarray(tensor.numpy(), tensor.dtype.as_numpy_dtype)
