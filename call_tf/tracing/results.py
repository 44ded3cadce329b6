"""Checking what a TensorFlow function returns."""

import contextlib
from collections.abc import Sequence

import jax
import numpy as np
import tensorflow as tf
from jax.tree_util import PyTreeDef

from jax2tf._base.containers import untracked
from jax2tf._base.dtypes import to_jax
from jax2tf._base.errors import ShapeError
from jax2tf._base.types import PyTree, Tensors

from ..types import Array, Aval


def flatten_results(results: PyTree) -> tuple[Tensors, PyTreeDef]:
    # While tracing, an op without outputs (such as tf.print) returns itself in place of None.
    leaves, tree = jax.tree.flatten(untracked(results))
    if any(isinstance(leaf, tf.Operation) for leaf in leaves):
        kept = [None if isinstance(leaf, tf.Operation) else leaf for leaf in leaves]
        leaves, tree = jax.tree.flatten(jax.tree.unflatten(tree, kept))
    return list(map(_as_tensor, leaves)), tree


def _as_tensor(leaf: object) -> tf.Tensor:
    if isinstance(leaf, bool | int | float | complex | np.generic | np.ndarray | jax.Array):
        leaf = tf.constant(np.asarray(leaf))
    if isinstance(leaf, tf.Variable | tf.IndexedSlices) or hasattr(leaf, "__tf_tensor__"):
        leaf = tf.convert_to_tensor(leaf)
    if isinstance(leaf, tf.Tensor):
        with contextlib.suppress(TypeError):
            to_jax(leaf.dtype)
            return leaf
    found = f"a {leaf.dtype.name} tensor" if isinstance(leaf, tf.Tensor) else type(leaf).__name__
    raise ValueError(
        f"The called TF function returns a result that is not convertible to JAX: {found}. "
        "Return dense tensors of numbers or booleans."
    )


def check_declared(results: Sequence[Array | Aval | tf.Tensor], declared: Sequence[Aval]) -> None:
    """Compares arrays, or graph tensors as far as their shapes are known, with their types."""
    for index, (result, wanted) in enumerate(zip(results, declared, strict=True)):
        dtype = to_jax(result.dtype)
        shape = [None if jax.export.is_symbolic_dim(d) else d for d in wanted.shape]
        if dtype != wanted.dtype or not tf.TensorShape(result.shape).is_compatible_with(shape):
            raise ShapeError(
                "The shapes or dtypes returned by the TensorFlow function do not match the "
                f"declared output_shape_dtype: result {index} is {dtype}{result.shape}, not "
                f"{wanted.dtype}{wanted.shape}."
            )
