"""`convert`: a JAX function as a TensorFlow function. `save` builds on the same tracing."""

from .._compat.jax.exports import PolyShape
from .api import (
    DisabledSafetyCheck,
    convert,
    dtype_of_val,
    eval_polymorphic_shape,
    split_to_logical_devices,
)
from .computation import Computation
from .emitter import ComputationOptions
from .exported import is_64_bit
from .python_signature import positional_names, signature_of
from .tracing import TracedFunction, trace

__all__ = [
    "Computation",
    "ComputationOptions",
    "DisabledSafetyCheck",
    "PolyShape",
    "TracedFunction",
    "convert",
    "dtype_of_val",
    "eval_polymorphic_shape",
    "is_64_bit",
    "positional_names",
    "signature_of",
    "split_to_logical_devices",
    "trace",
]
