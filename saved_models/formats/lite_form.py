"""The TFLite form that a SavedModel may hold: a signature for each shape, over shared weights."""

from collections.abc import Hashable, Sequence
from typing import Any

import tensorflow as tf

from jax2tf._base.errors import ConversionError, import_extra
from jax2tf._base.sizes import Sizes
from jax2tf.primitives.ir import sweep
from jax2tf.primitives.passes.lite.range_check import add_range_check
from jax2tf.primitives.passes.lite.splits import split_by_slicing
from jax2tf.primitives.passes.lite.unroll import unroll_short_scans

from ..capture.traced_signature import TracedSignature
from ..store.engines import IN_RANGE, Choice
from .model_file import check_portable
from .tflite.converter import Concrete, Unconverted, to_tflite
from .tflite.flatbuffer import MAX_BYTES
from .tflite.operators import read_operators
from .tflite.program import lite_program


class LiteForm:
    """Collects signatures, and converts any choice of their shapes to one file."""

    def __init__(self) -> None:
        self._variables: dict[Hashable, tf.Variable] = {}
        self._functions: dict[str, Concrete] = {}

    def add(self, function: TracedSignature, choices: Sequence[Choice]) -> None:
        """Raises ConversionError if LiteRT cannot be trusted with the signature."""
        import_extra("ai_edge_litert", "tflite")
        if function.stages:
            raise ConversionError("it has preprocess or postprocess, which only TensorFlow runs")
        check_portable(function, "TFLite")
        program = lite_program(function)
        if (size := sum(weight.value.nbytes for weight in program.weights)) >= MAX_BYTES:
            raise ConversionError(
                f"the weights take {size / 2**30:.1f} GiB, but TFLite's converter holds 2 GiB."
            )
        names = sorted(function.inputs)
        specs = [
            [
                tf.TensorSpec(choice.shapes[name], spec.dtype, f"input_{names.index(name)}")
                for name, spec in function.inputs.items()
            ]
            for choice in choices
        ]
        sizes = [Sizes.solve(function.avals, own) for own in specs]

        def largest_size(size: Any) -> int:
            return max(own.shape([size])[0] for own in sizes)

        arrays = dict(zip(program.graph.inputs, (weight.value for weight in program.weights)))
        with function.dtypes():
            sweep(program.graph, [split_by_slicing])
            unroll_short_scans(program.graph)
            add_range_check(program.graph, arrays, largest_size)
        with tf.device("CPU"):
            for weight in program.weights:
                if weight.key not in self._variables:
                    self._variables[weight.key] = tf.Variable(weight.value, trainable=False)
        variables = [self._variables[weight.key] for weight in program.weights]

        def serve(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
            weights = [variable.read_value() for variable in variables]
            *results, in_range = program.emit(
                tensors, Sizes.solve(function.avals, tensors), weights
            )
            answer = function.answer(results)
            outputs = {f"output_{i}": answer[name] for i, name in enumerate(sorted(answer))}
            return outputs | {IN_RANGE: in_range}

        for choice, own in zip(choices, specs):
            with function.dtypes():
                concrete = tf.function(serve, autograph=False).get_concrete_function(*own)
            self._functions[choice.lite_signature] = concrete

    def convert(self, choices: Sequence[Choice]) -> bytes:
        """Raises ConversionError if TFLite has no builtin for an op."""
        root = tf.Module()
        root.weights = list(self._variables.values())
        signatures = {c.lite_signature: self._functions[c.lite_signature] for c in choices}
        try:
            content = to_tflite(root, signatures)
        except Unconverted as error:
            raise ConversionError(f"TFLite's converter fails: {error.cause:.200}") from None
        if missing := sorted({op.name for op in read_operators(content) if op.is_custom}):
            raise ConversionError(f"TFLite has no builtin {', '.join(missing)} for its types")
        return content
