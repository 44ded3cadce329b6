"""What the runtimes that take a model as one file share: tracing, reference answers, the report."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import jax
import tensorflow as tf

from jax2tf._base.dtypes import to_tf
from jax2tf._base.errors import ConversionError
from jax2tf._base.types import StrPath

from ..capture.signature import Signature
from ..capture.traced_signature import TracedSignature
from ..store.commands import Tensor
from ..store.folder import DEFAULT_SIGNATURE
from ..store.inspect import readable_size
from ..verify.reference import Passed, Reference, Tolerance


@dataclasses.dataclass(frozen=True)
class FileReport:
    """A model file for another runtime. Print it, or read its fields.

    Attributes:
      inputs: by name, in the order of the function's flattened arguments.
      outputs: by name, in the order of its flattened results.
      size: the file's bytes.
      largest_error: the largest absolute difference from JAX in a float output of the examples.
      ops: how often each TFLite op occurs.
    """

    path: Path
    runtime: str
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    size: int
    largest_error: float
    warnings: list[str]
    quantize: str | None = None
    ops: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        quantized = f', with quantize="{self.quantize}"' if self.quantize else ""
        facts = {
            "Size": readable_size(self.size),
            "Ops": ", ".join(f"{count} {name}" for name, count in self.ops.items()),
            "Largest error": f"{self.largest_error:.2g} against JAX{quantized}",
        }
        return "\n".join(
            [
                f"{self.runtime} model {self.path}",
                *(f"  {name + ':':15}{text}" for name, text in facts.items() if text),
                *(f"  input   {name}: {tensor}" for name, tensor in self.inputs.items()),
                *(f"  output  {name}: {tensor}" for name, tensor in self.outputs.items()),
                *(f"Warning: {text}" for text in self.warnings),
            ]
        )


class ModelFile:
    """A pure function with its weights, and the requests that its file must answer as JAX does."""

    def __init__(self, runtime: str, signature: Signature, tolerance: Tolerance) -> None:
        self.runtime = runtime
        self.function = function = TracedSignature(DEFAULT_SIGNATURE, signature)
        self._check_portable()
        self.reference = Reference([function], tolerance)
        self.requests = self.reference.requests(function)

    def _check_portable(self) -> None:
        function = self.function
        if function.traced.written:
            raise ConversionError(
                f"each call changes '{function.traced.written[0].name}', but {self.runtime} files "
                "hold no state. Put the model in inference mode, or make its state an input and "
                "an output."
            )
        if function.traced.tf_state:
            raise ConversionError(
                f"fn uses TensorFlow's variables or random numbers, but {self.runtime} files hold "
                "no state. Pass the values in params, and draw numbers with jax.random."
            )
        # Neither runtime can refuse a value that does not fit the narrower type.
        for (name, spec), aval in zip(function.inputs.items(), function.avals):
            if spec.dtype != to_tf(aval.dtype):
                raise ConversionError(
                    f"input '{name}' is {spec.dtype.name}, but JAX computes in {aval.dtype}. "
                    f"Declare it as {aval.dtype}, or set jax_enable_x64."
                )

    def report(self, path: StrPath, content: bytes, passed: Passed) -> FileReport:
        def described(spec: tf.TensorSpec) -> Tensor:
            return Tensor(spec.dtype.name, tuple(spec.shape))

        function = self.function
        inputs = {name: described(spec) for name, spec in function.inputs.items()}
        outputs = dict(zip(function.outputs, map(described, jax.tree.leaves(function.results))))
        facts = inputs, outputs, len(content), max(passed.errors), passed.warnings
        return FileReport(Path(path), self.runtime, *facts)
