"""`save_iree`: JAX's own StableHLO, compiled ahead of time and checked in IREE's runtime."""

import functools
import re
import sysconfig
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Literal

import jax
import tensorflow as tf
from jax.extend import core

from jax2tf._base.errors import ConversionError, import_extra
from jax2tf._base.types import PyTree, StrPath
from jax2tf._compat.jax import exports, stablehlo
from jax2tf._xla import Target, portable_rules, refuse_jaxlib_kernels, written_for

from ..capture.signature import Signature
from ..capture.traced_signature import TracedSignature
from ..runtime.iree import IreeEngine
from ..verify.tolerance import Tolerance
from .model_file import FileReport, publishing_model

# IREE compiles the ops that this TensorFlow reads: no sharding dialect and no composites.
_OPS_OF = "2.18"
_CAUSE = r"error: (?:loc\(.*?\): )?(.*?)(?: that was explicitly|, but got|$)"
_LIBRARIES = sysconfig.get_path("purelib")
_FLAGS = (
    "--iree-input-demote-f64-to-f32=false",
    "--iree-input-demote-i64-to-i32=false",
    "--iree-llvmcpu-debug-symbols=false",
)


def save_iree(
    path: StrPath,
    fn: Callable[..., PyTree] | jax.export.Exported,
    inputs: PyTree[tf.TensorSpec],
    params: PyTree = None,
    examples: Iterable[PyTree] | None = None,
    *,
    polymorphic_shapes: PyTree[str | None] = None,
    polymorphic_constraints: Sequence[str] = (),
    tolerance: Tolerance = None,
    cpu: Literal["generic", "host"] = "generic",
) -> FileReport:
    """Compiles a JAX function to a `.vmfb` file that was checked against `jax.jit`.

    The file's function `main` takes the flattened arguments and returns the flattened results.

    Args:
      path: the file. It is replaced only once the new model has passed.
      fn: a function, a module of Flax, Equinox or Keras, or a `jax.export.Exported`.
      inputs: a pytree of `tf.TensorSpec`s for each argument.
      params: if given, `fn` is called as `fn(params, *args)`. The file holds the weights.
      examples: argument tuples to check the model on. By default they are made up.
      polymorphic_shapes: as in `save`.
      polymorphic_constraints: as in `save`.
      tolerance: as in `save`.
      cpu: "generic" runs on any CPU of this architecture; "host" is faster, and needs this one's
        instructions.

    Returns:
      A report with the file's inputs, outputs, size and largest error.

    Raises:
      ConversionError: IREE cannot compile or run an equation, or the model has state.
      VerificationError: the compiled model does not give JAX's values.
      ModelError: the file cannot be written at `path`.
      ImportError: the `iree` extra is not installed.

    Example:
      jax2tf.save_iree("model.vmfb", model.apply, [tf.TensorSpec([None, 64])], params)
      module = iree.runtime.load_vm_flatbuffer_file("model.vmfb", driver="local-task")
      scores = module.main(rows).to_host()
    """
    if cpu not in ("generic", "host"):
        raise ValueError(f'cpu must be "generic" or "host", but got {cpu!r}.')
    compiler = import_extra("iree.compiler", "iree")
    signature = Signature(
        fn,
        inputs,
        params,
        polymorphic_shapes=polymorphic_shapes,
        polymorphic_constraints=polymorphic_constraints,
        examples=examples,
    )
    with publishing_model(path, "IREE", signature, tolerance) as file:
        load = functools.partial(IreeEngine, list(file.function.inputs), file.function.outputs)
        return file.write(_compile(compiler, file.function, cpu), load)


def _export(function: TracedSignature) -> bytes:
    weights = [parameter.value for parameter in function.traced.parameters]

    def model(*args: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(core.jaxpr_as_fun(function.standalone.jaxpr)(*weights, *args))

    with function.dtypes():
        jitted = jax.jit(model, keep_unused=True)
        exported = exports.export(jitted, function.avals, ["cpu"], [], portable_rules())
    return exported.mlir_module_serialized


def _compile(compiler: ModuleType, function: TracedSignature, cpu: str) -> bytes:
    def run(serialized: bytes) -> bytes:
        with stablehlo.opened(serialized) as module:
            text = str(module.operation.get_asm(print_generic_op_form=True, enable_debug_info=True))
        # IREE can't lower StableHLO's reshape to variable sizes. MLIR's has the same operands.
        text = text.replace('"stablehlo.dynamic_reshape"(', '"tensor.reshape"(')
        flags = [*_FLAGS, f"--iree-llvmcpu-target-cpu={cpu}"]
        return compiler.compile_str(
            text, input_type="stablehlo", target_backends=["llvm-cpu"], extra_args=flags
        )

    with_paths = _export(function)
    artifact = written_for(Target(_OPS_OF).reader, with_paths)
    refuse_jaxlib_kernels(artifact.jaxlib_kernels)
    try:
        return run(artifact.module)
    except compiler.CompilerToolError as error:
        diagnostics = str(error)
    try:  # The file must not hold the author's paths, but the error should.
        run(with_paths)
    except compiler.CompilerToolError as error:
        diagnostics = str(error)
    raise _explained(diagnostics, function)


def _explained(diagnostics: str, function: TracedSignature) -> ConversionError:
    cause = re.search(_CAUSE, diagnostics, re.MULTILINE)
    lines = re.findall(r"^(\S.*?:\d+):\d+: (?:error|note)", diagnostics, re.MULTILINE)
    lines = [line for line in lines if not line.startswith(("<unknown>", _LIBRARIES))]
    subject = f"the equation at {lines[0]}" if lines else "the model"
    advice = "Write it with other operations."
    if any(jax.export.is_symbolic_dim(size) for aval in function.avals for size in aval.shape):
        advice = "IREE compiles fewer ops with variable sizes; try fixed sizes in inputs."
    return ConversionError(
        f"IREE cannot compile {subject}: {cause[1] if cause else 'its compiler stopped':.200}. "
        + advice
    )
