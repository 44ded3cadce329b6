"""Convert JAX to TensorFlow, call TensorFlow from JAX, and serve the result."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jax2tf._call_tf import call_tf
    from jax2tf.saved_models.capture.signature import Signature
    from jax2tf.saved_models.formats.iree import save_iree
    from jax2tf.saved_models.formats.tflite import save_tflite
    from jax2tf.saved_models.load import from_tf, load
    from jax2tf.saved_models.save import save

    from ._base.errors import ConversionError, Error, ModelError, ShapeError, VerificationError
    from ._convert import (
        DisabledSafetyCheck,
        PolyShape,
        convert,
        dtype_of_val,
        eval_polymorphic_shape,
        split_to_logical_devices,
    )

__all__ = [
    "ConversionError",
    "DisabledSafetyCheck",
    "Error",
    "ModelError",
    "PolyShape",
    "ShapeError",
    "Signature",
    "VerificationError",
    "call_tf",
    "convert",
    "dtype_of_val",
    "eval_polymorphic_shape",
    "from_tf",
    "load",
    "save",
    "save_iree",
    "save_tflite",
    "split_to_logical_devices",
]

# Names load on first use, so that `jax2tf --help` does not wait for JAX and TensorFlow.
_HOMES = {
    "call_tf": "_call_tf",
    "from_tf": "saved_models.load",
    "load": "saved_models.load",
    "save": "saved_models.save",
    "save_iree": "saved_models.formats.iree",
    "save_tflite": "saved_models.formats.tflite",
    "Signature": "saved_models.capture.signature",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'jax2tf' has no attribute {name!r}")
    home = "_base.errors" if name.endswith("Error") else _HOMES.get(name, "_convert")
    value = globals()[name] = getattr(importlib.import_module(f"jax2tf.{home}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
