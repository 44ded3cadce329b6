"""`save_onnx`, and the file's inputs and outputs."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import tensorflow as tf

from jax2tf._base.dtypes import physical_shape, tensor_spec
from jax2tf._base.errors import ConversionError, import_extra
from jax2tf._base.sizes import Sizes
from jax2tf._base.types import PyTree, StrPath, Tensors
from jax2tf.primitives.ir import profiles
from jax2tf.primitives.program import Program, Weight

from ...capture.signature import Signature
from ...capture.traced_signature import TracedSignature
from ...runtime.engine import EngineError
from ...runtime.onnx import OnnxEngine
from ...verify.tolerance import Tolerance
from ..model_file import FileReport, publishing_model
from ..size_check import CHECK_NAME, failing_index
from ..sources import Sources
from .converter import Untranslated, to_onnx

_MAX_BYTES = 2**31  # of a protocol buffer


def save_onnx(
    path: StrPath,
    fn: Callable[..., PyTree],
    inputs: PyTree[tf.TensorSpec],
    params: PyTree = None,
    examples: Iterable[PyTree] | None = None,
    *,
    polymorphic_shapes: PyTree[str | None] = None,
    polymorphic_constraints: Sequence[str] = (),
    tolerance: Tolerance = None,
) -> FileReport:
    """Writes a JAX function as an ONNX file that was checked against `jax.jit` in ONNX Runtime.

    The file has standard ops of opset 18. Its inputs and outputs are named as in `save`.

    Args:
      path: the file. It is replaced only once the new model has passed.
      fn: a function, or a module of Flax, Equinox or Keras.
      inputs: a pytree of `tf.TensorSpec`s for each argument. Sizes may be None.
      params: if given, `fn` is called as `fn(params, *args)`. The file holds the weights.
      examples: argument tuples to check the model on. By default they are made up.
      polymorphic_shapes: as in `save`. Its variables name the file's sizes.
      polymorphic_constraints: as in `save`.
      tolerance: as in `save`.

    Returns:
      A report with the file's inputs, outputs, ops, size and largest error.

    Raises:
      ConversionError: an equation has no ONNX form or fails in ONNX Runtime, or the model has
        state.
      VerificationError: the file does not give JAX's values.
      ModelError: the file cannot be written at `path`.
      ImportError: the `onnx` extra is not installed.

    Example:
      jax2tf.save_onnx("model.onnx", model.apply, [tf.TensorSpec([None, 64])], params)
      (scores,) = onnxruntime.InferenceSession("model.onnx").run(None, {"x": rows})
    """
    for module in ("tf2onnx", "onnxruntime"):
        import_extra(module, "onnx")
    signature = Signature(
        fn,
        inputs,
        params,
        polymorphic_shapes=polymorphic_shapes,
        polymorphic_constraints=polymorphic_constraints,
        examples=examples,
    )
    with publishing_model(path, "ONNX", signature, tolerance) as file:
        model, sources = onnx_model(file.function)
        try:
            report = file.write(model.SerializeToString(), OnnxEngine)
        except EngineError as error:
            text = str(error.__cause__)
            sources.refuse({f"ONNX Runtime fails: {_without_names(text)}": text})
    ops = collections.Counter(node.op_type for node in _nodes(model.graph))
    return dataclasses.replace(report, ops=dict(ops.most_common()))


def onnx_model(function: TracedSignature) -> tuple[Any, Sources]:
    """The unchecked `ModelProto`, and the equations behind its nodes."""
    results = function.traced.split(function.traced.jaxpr.out_avals)[0]
    inputs, outputs = (
        dict(zip(function.inputs, function.avals)),
        dict(zip(function.outputs, results)),
    )
    _check_interface(inputs, outputs)
    program = _program(function)
    sources = Sources(program.graph, "ONNX")

    @tf.function(autograph=False)
    def serve(*tensors: tf.Tensor) -> Tensors:
        weights = [tf.constant(weight.value) for weight in program.weights]
        answer = function.answer(
            program.emit(tensors, Sizes.solve(function.avals, tensors), weights)
        )
        if (index := failing_index(function, tensors)) is None:
            return [answer[name] for name in outputs]
        # Each output goes through the check, since a caller may ask for any one alone.
        return [tf.gather(answer[name][None], index[0], name=CHECK_NAME) for name in outputs]

    with function.dtypes():
        traced = serve.get_concrete_function(*map(tensor_spec, function.avals))
    try:
        model = to_onnx(traced, list(inputs), list(outputs))
    except Untranslated as error:
        sources.refuse(error.causes)
    for value in (*model.graph.input, *model.graph.output):
        _declare_shape(value, (inputs | outputs)[value.name])
    return model, sources


def _check_interface(inputs: dict[str, Any], outputs: dict[str, Any]) -> None:
    for name, aval in (inputs | outputs).items():
        if name in inputs and name in outputs:
            raise ConversionError(
                f"'{name}' names both an input and an output, but ONNX needs a name for each. "
                f"Return it under another key, such as 'new_{name}'."
            )
        subject = f"{'input' if name in inputs else 'output'} '{name}' is {aval.dtype}"
        if jax.dtypes.issubdtype(aval.dtype, jnp.complexfloating):
            raise ConversionError(
                f"{subject}, which ONNX Runtime lacks. Pass the real and imaginary parts apart; "
                "inside the function, complex numbers work."
            )
        if tensor_spec(aval).dtype == tf.bfloat16:
            raise ConversionError(
                f"{subject}, which ONNX Runtime cannot exchange with NumPy. Use float32 for it; "
                "inside the function, bfloat16 works."
            )


def _program(function: TracedSignature) -> Program:
    frozen = {i: Weight(p.name, p.value, p.key) for i, p in enumerate(function.traced.parameters)}
    with function.dtypes():
        program = Program(function.traced.jaxpr, profiles.ONNX, frozen=frozen)
    if (size := sum(weight.value.nbytes for weight in program.weights)) >= _MAX_BYTES:
        raise ConversionError(
            f"the weights take {size / 2**30:.1f} GiB, but one ONNX file holds 2 GiB."
        )
    return program


def _declare_shape(value: Any, aval: Any) -> None:
    """tf2onnx makes up a name for each size that it does not know. JAX knows them all."""
    shape = value.type.tensor_type.shape
    shape.Clear()
    shape.SetInParent()  # a scalar has a shape too
    for size in physical_shape(aval):
        if jax.export.is_symbolic_dim(size):
            shape.dim.add(dim_param=str(size))
        else:
            shape.dim.add(dim_value=size)


def _nodes(graph: Any) -> Iterable[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def _without_names(error: str) -> str:
    """The cause in one of ONNX Runtime's messages, which begin with codes and a node's name."""
    cause = error.rpartition("Status Message: ")[2].split(" : ", 3)[-1]
    return cause.partition(" node with name")[0].strip()
