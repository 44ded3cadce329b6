"""`convert`: a JAX function as a TensorFlow function."""

from jax2tf._compat.exports import PolyShape
from jax2tf._convert._api import (
    DisabledSafetyCheck,
    convert,
    dtype_of_val,
    eval_polymorphic_shape,
    split_to_logical_devices,
)
from jax2tf._convert._computation import Computation, Options, first_line

__all__ = [
    "Computation",
    "DisabledSafetyCheck",
    "Options",
    "PolyShape",
    "convert",
    "dtype_of_val",
    "eval_polymorphic_shape",
    "first_line",
    "split_to_logical_devices",
]
