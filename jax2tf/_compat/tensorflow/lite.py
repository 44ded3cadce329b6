"""TensorFlow's converter to TFLite."""

from typing import Any

from tensorflow.lite.python.convert_phase import ConverterError

__all__ = ["ConverterError", "keep_infinities"]


def keep_infinities(converter: Any) -> None:
    """By default an infinite constant becomes the largest float, so `x == inf` is never true."""
    converter.canonicalizing_inf_as_min_max_float = False
