"""`convert`: a JAX function as a TensorFlow function."""

from .._compat.jax.exports import PolyShape
from .api import (
    DisabledSafetyCheck,
    convert,
    dtype_of_val,
    eval_polymorphic_shape,
    split_to_logical_devices,
)
from .computation import Computation, ComputationOptions, first_line

__all__ = [
    "Computation",
    "ComputationOptions",
    "DisabledSafetyCheck",
    "PolyShape",
    "convert",
    "dtype_of_val",
    "eval_polymorphic_shape",
    "first_line",
    "split_to_logical_devices",
]
