"""`save_iree`: JAX's own StableHLO, compiled ahead of time and checked in IREE's runtime."""

import re
import sysconfig
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from jax2tf._base.errors import ConversionError, import_extra
from jax2tf._base.types import NamedArrays, StrPath
from jax2tf._compat.jax import exports, stablehlo
from jax2tf._xla import Target, refuse_jaxlib_kernels, written_for
from jax2tf._xla.lowerings import portable_rules

from ..capture.signature import Signature
from ..capture.traced_signature import TracedSignature
from ..store.folder import brief
from ..store.publish import publishing_file
from ..verify.reference import Tolerance
from .model_file import FileReport, ModelFile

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
    fn: Any,
    inputs: Any,
    params: Any = None,
    examples: Any = None,
    *,
    polymorphic_shapes: Any = None,
    polymorphic_constraints: Sequence[str] = (),
    tolerance: Tolerance = None,
    cpu: str = "generic",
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
    """
    if cpu not in ("generic", "host"):
        raise ValueError(f'cpu must be "generic" or "host", but got {cpu!r}.')
    compiler, runtime = (import_extra(f"iree.{name}", "iree") for name in ("compiler", "runtime"))
    signature = Signature(
        fn,
        inputs,
        params,
        polymorphic_shapes=polymorphic_shapes,
        polymorphic_constraints=polymorphic_constraints,
        examples=examples,
    )
    with publishing_file(path) as draft:
        model = ModelFile("IREE", signature, tolerance)
        content = _compile(compiler, model.function, cpu)
        main = runtime.load_vm_flatbuffer(content, driver="local-task").main
        answers = [_answer(main, model.function, request) for request in model.requests]
        passed = model.reference.check(answers)
        draft.write_bytes(content)
    return model.report(path, content, passed)


def _export(function: TracedSignature) -> bytes:
    weights = [parameter.value for parameter in function.traced.parameters]

    def model(*args: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(core.jaxpr_as_fun(function.traced.jaxpr)(*weights, *args))

    with function.dtypes():
        jitted = jax.jit(model, keep_unused=True)
        exported = exports.export(jitted, function.avals, ["cpu"], [], portable_rules())
    return exported.mlir_module_serialized


def _compile(compiler: Any, function: TracedSignature, cpu: str) -> bytes:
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
    is_variable = any(jax.export.is_symbolic_dim(d) for a in function.avals for d in a.shape)
    return ConversionError(
        f"IREE cannot compile {f'the equation at {lines[0]}' if lines else 'the model'}: "
        f"{cause[1] if cause else 'its compiler stopped':.200}. "
        + (
            "IREE compiles fewer ops with variable sizes; try fixed sizes in inputs."
            if is_variable
            else "Write it with other operations."
        )
    )


def _answer(main: Any, function: TracedSignature, request: NamedArrays) -> NamedArrays:
    try:
        results = main(*request.values())
    except (RuntimeError, ValueError, TypeError) as error:
        raise ConversionError(f"IREE's runtime cannot run the model: {brief(error)}") from None
    results = results if isinstance(results, tuple) else (results,)
    return {
        name: result.to_host().copy()
        for name, result in zip(function.outputs, results, strict=True)
    }
