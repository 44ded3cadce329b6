"""Fitting JAX's arrays to the types that a TensorFlow model declares for its inputs."""

from collections.abc import Callable

import jax
import numpy as np
import tensorflow as tf

from jax2tf._base.errors import ModelError, ShapeError
from jax2tf._base.types import PyTree


def with_fitted_inputs(
    fn: Callable[..., PyTree], specs: PyTree[tf.TypeSpec], *, check_shapes: bool
) -> Callable[..., PyTree]:
    """Calls `fn` with its positional arguments in the types of `specs`, if they line up."""
    wanted = [spec for spec in jax.tree.leaves(specs) if isinstance(spec, tf.TypeSpec)]

    def model(*args: PyTree, **kwargs: PyTree) -> PyTree:
        leaves, tree = jax.tree.flatten(args)
        if len(leaves) == len(wanted):
            names = [getattr(spec, "name", None) or str(i) for i, spec in enumerate(wanted)]
            fitted = [fit_input(*entry, check_shapes) for entry in zip(names, leaves, wanted)]
            args = jax.tree.unflatten(tree, fitted)
        return fn(*args, **kwargs)

    return model


def fit_input(
    name: str, tensor: tf.Tensor, spec: tf.TypeSpec, check_shape: bool = True
) -> tf.Tensor:
    """JAX has no 64-bit values by default, so inputs are widened to what the model takes."""
    if not isinstance(spec, tf.TensorSpec) or spec.dtype == tf.string:
        raise ModelError(
            f"the input '{name}' is {spec}, which JAX has no arrays for. Make it inside a "
            "function that calls the model, and wrap that with jax2tf.from_tf."
        )
    if check_shape and not spec.shape.is_compatible_with(tensor.shape):
        raise ShapeError(
            f"input '{name}' has shape {tensor.shape}, but the model expects {spec.shape}."
        )
    if tensor.dtype == spec.dtype:
        return tensor
    widens = np.can_cast(tensor.dtype.as_numpy_dtype, spec.dtype.as_numpy_dtype)
    if not (widens or (spec.dtype.is_floating and not tensor.dtype.is_complex)):
        raise TypeError(
            f"input '{name}' is {tensor.dtype.name}, but the model expects {spec.dtype.name}."
        )
    return tf.cast(tensor, spec.dtype)
