"""Everything about `quantize`: a checked float file becomes a smaller one, checked again."""

import dataclasses
from typing import Literal

import tensorflow as tf

from jax2tf._compat.tensorflow.lite import keep_infinities

from ...verify.compare import Reduction
from ..model_file import FileReport, ModelFile
from .conversion import Conversion

type Quantize = Literal["float16", "dynamic", "int8"]

# Each quantization, and what to try if it ruins a model.
_QUANTIZATIONS = {
    "float16": "Leave quantize out.",
    "dynamic": 'Try quantize="float16".',
    "int8": 'Give examples that cover the range of real inputs, or try quantize="dynamic".',
}
# A mean relative error. Eight bits cost a deep network about a tenth, with its classes intact.
_RUINOUS_ERROR = 0.25


def check_quantize(quantize: Quantize | None, has_examples: bool) -> None:
    if quantize not in (None, *_QUANTIZATIONS):
        raise ValueError(
            f"quantize must be None or one of {list(_QUANTIZATIONS)}, but got {quantize!r}."
        )
    if quantize == "int8" and not has_examples:
        raise ValueError('quantize="int8" takes its ranges from examples. Pass some real inputs.')


def write_quantized(
    file: ModelFile, content: bytes, quantize: Quantize, conversion: Conversion
) -> FileReport:
    """Writes the quantized form of the float file `content`, if it is close enough to JAX.

    The file has a signature for each of `file.functions`. Its state is in resource variables, so
    `file.reference.cases()` must run in their order, in a fresh interpreter.
    """

    def configure(converter: tf.lite.TFLiteConverter) -> None:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        if quantize == "float16":
            converter.target_spec.supported_types = [tf.float16]
        if quantize == "int8":  # whose ranges must be finite
            converter.representative_dataset = lambda: iter(file.reference.requests(file.function))
        else:
            keep_infinities(converter)

    reduction = Reduction(f'quantize="{quantize}"', _QUANTIZATIONS[quantize], _RUINOUS_ERROR)
    report = conversion.write(conversion.convert(configure), reduction)
    return dataclasses.replace(report, quantize=quantize)
