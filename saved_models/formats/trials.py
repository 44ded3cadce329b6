"""The stages of each file format that the search for a fault can try on a piece of a program."""

import tensorflow as tf

from jax2tf._compat.tensorflow.lite import keep_infinities
from jax2tf.primitives.ir import profiles

from ..runtime.engine import Engine
from ..runtime.litert import LiteRtEngine
from ..runtime.onnx import OnnxEngine
from ..verify.fault.sides import Concrete, Converted, PlainOps, Side
from .onnx.converter import to_onnx


def _in_litert(function: Concrete, inputs: list[str], outputs: list[str]) -> Engine:
    converter = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module())
    converter.allow_custom_ops = True  # or else a refusal prints pages of MLIR
    keep_infinities(converter)
    return LiteRtEngine(converter.convert())


def _in_onnx_runtime(function: Concrete, inputs: list[str], outputs: list[str]) -> Engine:
    return OnnxEngine(to_onnx(function, inputs, outputs).SerializeToString())


# By runtime. IREE has none, since it compiles JAX's own program as a whole.
SIDES: dict[str, list[Side]] = {
    profile.runtime: [PlainOps(profile), Converted(profile, load)]
    for profile, load in [(profiles.LITE, _in_litert), (profiles.ONNX, _in_onnx_runtime)]
}
