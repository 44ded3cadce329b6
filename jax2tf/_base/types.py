"""The type aliases that several packages share. They import neither JAX nor TensorFlow."""

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    import tensorflow as tf

# Nested containers as JAX sees them, whose leaves are of type `Leaf`.
type PyTree[Leaf = Any] = Any
# Each size is an integer or one of JAX's symbolic expressions.
type Shape = tuple[Any, ...]
type Tensors = list[tf.Tensor]
# A request or an answer, by the names of a signature's inputs or outputs.
type NamedArrays = dict[str, np.ndarray]
type StrPath = str | os.PathLike[str]
