"""Running TensorFlow's converter."""

import re
import tempfile
from collections.abc import Mapping

import tensorflow as tf

from jax2tf._compat.tensorflow.lite import ConverterError, keep_infinities

from ...store.folder import brief

type Concrete = tf.types.experimental.ConcreteFunction


class Unconverted(Exception):
    """`details` is a text with the names of the ops that `cause` applies to."""

    def __init__(self, cause: str, details: str) -> None:
        self.cause, self.details = cause, details


def to_tflite(root: tf.Module, signatures: Mapping[str, Concrete]) -> bytes:
    """`root` holds the variables that the signatures read."""
    with tempfile.TemporaryDirectory() as folder:
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        try:
            tf.saved_model.save(root, folder, signatures, options)
            converter = tf.lite.TFLiteConverter.from_saved_model(folder, list(signatures))
            # An op without a builtin then comes back by name, not as pages of MLIR on stderr.
            converter.allow_custom_ops = True
            keep_infinities(converter)
            return converter.convert()
        except (ConverterError, RuntimeError, ValueError) as error:
            # A message may begin with a long list of locations.
            cause = re.search(r"error: (?:loc\(.*\): )?(.*)", str(error))
            details = str(getattr(error, "errors", "")) + str(error)
            raise Unconverted(cause[1] if cause else brief(error), details) from None
