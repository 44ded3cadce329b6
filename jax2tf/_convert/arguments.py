"""Sorts what a caller passes into tensors and static values."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
import tensorflow as tf

from .._base.containers import is_wrapper, untracked
from .._base.dtypes import RangeError, is_key, tensor_spec, to_jax, to_tf
from .._base.shapes import as_tuple
from .._base.types import PyTree, Shape, Tensors
from .._compat.tensorflow import tf_runtime

_TENSOR_TYPES = (tf.Tensor, tf.Variable, tf.IndexedSlices)


@dataclasses.dataclass(frozen=True)
class Static:
    """A value that the function sees as it is, and is traced anew for."""

    value: bool | str
    type: type  # True == 1, but they trace differently


class Operand(NamedTuple):
    """What tracing needs to know of an array."""

    shape: tuple[int | None, ...] | None
    dtype: Any  # TensorFlow's, or JAX's where TensorFlow has none like it
    weak_type: bool = False

    @property
    def tf_dtype(self) -> tf.DType:
        return self.dtype if isinstance(self.dtype, tf.DType) else to_tf(self.dtype)

    @property
    def tensor_spec(self) -> tf.TensorSpec:
        """A stand-in for the tensor, when shapes are checked."""
        return tf.TensorSpec(self.shape) if isinstance(self.dtype, tf.DType) else tensor_spec(self)

    def aval(self, name: str, shape: Shape) -> jax.core.ShapedArray:
        try:
            return jax.core.ShapedArray(tuple(shape), to_jax(self.dtype), weak_type=self.weak_type)
        except TypeError:
            raise not_an_array(name, f"tf.{self.dtype.name}") from None


class Invalid(NamedTuple):
    """A value that JAX cannot take. The error waits until its name is known."""

    type: type


type Kind = Static | Operand | Invalid


def flatten(args: PyTree) -> tuple[Tensors, tuple[Kind, ...], Any]:
    """The tensors in a pytree, the kind of every leaf, and the tree's structure."""
    leaves, tree = jax.tree.flatten(args, is_wrapper)
    tensors, kinds = [], []
    kind: Kind
    for leaf in leaves:
        if type(leaf) is tf_runtime.ResourceVariable and tf.executing_eagerly():
            leaf = tf_runtime.read_eagerly(leaf)
        if type(leaf) is tf_runtime.EagerTensor:
            tensor, kind = leaf, Operand(tf_runtime.eager_shape(leaf), leaf.dtype)
        elif is_wrapper(leaf):
            return flatten(untracked(args))
        else:
            tensor, kind = _sort(leaf)
        kinds.append(kind)
        if tensor is not None:
            tensors.append(tensor)
    return tensors, tuple(kinds), tree


def _sort(leaf: object) -> tuple[tf.Tensor | None, Kind]:
    if isinstance(leaf, bool | str):
        return None, Static(leaf, type(leaf))
    if isinstance(leaf, np.ndarray | np.generic | jax.Array):
        return _from_array(leaf)
    if isinstance(leaf, int | float | complex):
        return _from_array(_number(leaf), weak_type=True)
    if isinstance(leaf, _TENSOR_TYPES) or hasattr(leaf, "__tf_tensor__"):
        tensor = tf.convert_to_tensor(leaf)
        return tensor, Operand(as_tuple(tensor.shape), tensor.dtype)
    return None, Invalid(type(leaf))


def _number(value: int | float | complex) -> np.ndarray:
    """In JAX's type. An integer that does not fit stays wide, to be refused under its name."""
    wide = np.asarray(value)
    if wide.dtype == object:
        raise RangeError(None, None, f"the integer {value} does not fit in 64 bits.")
    narrow = wide.astype(jax.dtypes.canonicalize_dtype(wide.dtype))
    return wide if isinstance(value, int) and narrow != wide else narrow


def _from_array(array: Any, weak_type: bool = False) -> tuple[tf.Tensor | None, Kind]:
    if isinstance(array, jax.core.Tracer):
        raise under_transformation()
    if is_key(array.dtype):
        words = np.asarray(jax.random.key_data(array))
        return tf.constant(words), Operand(array.shape, array.dtype)
    if array.dtype == jax.dtypes.float0:
        return tf.zeros(array.shape, tf.bool), Operand(array.shape, array.dtype)
    if array.dtype.kind in "OSUMm":
        return None, Invalid(array.dtype.type)
    try:
        tensor = tf.constant(np.asarray(array))
    except TypeError, ValueError:
        raise TypeError(f"TensorFlow has no type for an array of {array.dtype}.") from None
    return tensor, Operand(array.shape, tensor.dtype, getattr(array, "weak_type", weak_type))


def not_an_array(name: str, kind: str) -> TypeError:
    return TypeError(
        f"Argument '{name}' of type {kind} is not a valid JAX type. Pass tensors, arrays, numbers, "
        "bools, strings or pytrees of them, and bind anything else with functools.partial."
    )


def under_transformation() -> ValueError:
    return ValueError(
        "convert must be used outside all JAX transformations. Inside them, call the JAX function "
        "itself, or wrap the converted one in jax2tf.call_tf."
    )
