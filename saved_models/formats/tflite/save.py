"""`save_tflite` and the order of its steps."""

from collections.abc import Iterable, Mapping, Sequence

import tensorflow as tf

from jax2tf._base.errors import import_extra
from jax2tf._base.types import PyTree, StrPath

from ...capture.signature import EntryPoint, named_signatures
from ...verify.tolerance import Tolerance
from ..model_file import FileReport, publishing_model
from .conversion import Conversion
from .further_calls import with_further_calls
from .quantize import Quantize, check_quantize, write_quantized


def save_tflite(
    path: StrPath,
    fn: EntryPoint | Mapping[str, EntryPoint],
    inputs: PyTree[tf.TensorSpec] = None,
    params: PyTree = None,
    quantize: Quantize | None = None,
    examples: Iterable[PyTree] | None = None,
    *,
    polymorphic_shapes: PyTree[str | None] = None,
    polymorphic_constraints: Sequence[str] = (),
    tolerance: Tolerance = None,
) -> FileReport:
    """Writes a JAX function as a TFLite file of builtin ops that was checked against `jax.jit`.

    Args:
      path: the file. It is replaced only once the new model has passed.
      fn: a function, a module of Flax, Equinox or Keras, a `Signature`, or a dict of them by name.
        They share one copy of the weights, and their state. A model with state also gets the
        signature "reset", which restores the initial state, unless one of these has that name.
      inputs: a pytree of `tf.TensorSpec`s for each argument. Sizes may be None.
      params: if given, `fn` is called as `fn(params, *args)`.
      quantize: "float16" or "dynamic" stores the weights in 16 or 8 bits. "int8" and "int16x8"
        also hold activations in 8 or 16 bits, with ranges taken from `examples`. The layers that
        lose most accuracy stay wider. Inputs and outputs keep their types.
      examples: argument tuples to check the model on. By default they are made up.
      polymorphic_shapes: as in `save`.
      polymorphic_constraints: as in `save`.
      tolerance: as in `save`.

    Returns:
      A report with the file's inputs, outputs, ops, size and largest error.

    Raises:
      ConversionError: an equation has no builtin op or fails in LiteRT.
      VerificationError: the file does not give JAX's values, or `quantize` ruins them.
      ModelError: the file cannot be written at `path`.
      ImportError: the `tflite` extra is not installed.

    Example:
      jax2tf.save_tflite("model.tflite", model.apply, [tf.TensorSpec([None, 64])], params)
      run = ai_edge_litert.interpreter.Interpreter("model.tflite").get_signature_runner()
      outputs = run(x=rows)
    """
    import_extra("ai_edge_litert", "tflite")
    signatures = named_signatures(
        fn,
        inputs=inputs,
        params=params,
        polymorphic_shapes=polymorphic_shapes,
        polymorphic_constraints=polymorphic_constraints,
        examples=examples,
    )
    check_quantize(quantize, all(own.examples is not None for own in signatures.values()))
    with publishing_model(path, "TFLite", signatures, tolerance, holds_state=True) as file:
        if any(function.traced.written for function in file.functions):
            file.reference = with_further_calls(file)
        conversion = Conversion(file)
        # A quantized model is allowed errors, which could hide a wrong conversion.
        content = conversion.convert()
        report = conversion.write(content)
        if quantize:
            report = write_quantized(file, content, quantize, conversion)
    return report
