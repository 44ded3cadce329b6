"""Names for the types that recur in this package."""

import jax
import numpy as np
import tensorflow as tf
from jax.extend import core

from jax2tf._base.types import Shape

# JAX's own array, which may be a tracer, or NumPy's.
type Array = jax.Array | np.ndarray
# An array's shape and dtype.
type Aval = jax.ShapeDtypeStruct | jax.core.ShapedArray
type Concrete = tf.types.experimental.ConcreteFunction
# What JAX must know in order to keep a call, or None for a pure one.
type Effect = core.Effect | None
# The results that are differentiated, as pairs of a position and a shape.
type Outputs = tuple[tuple[int, Shape], ...]
