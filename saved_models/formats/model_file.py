"""What the formats of one file share: tracing, checking, publishing and the report."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import jax
import tensorflow as tf

from jax2tf._base.dtypes import to_tf
from jax2tf._base.errors import ConversionError
from jax2tf._base.types import StrPath

from ..capture.signature import Signature
from ..capture.traced_signature import TracedSignature
from ..progress import begin_stage, showing_stages, stage
from ..runtime.engine import Engine, EngineError
from ..store.folder import DEFAULT_SIGNATURE
from ..store.inspect import fact_lines, readable_size, tensor_lines
from ..store.publishing.draft import publishing_file
from ..store.tensors import Tensor
from ..verify.compare import Reduction
from ..verify.reference import Reference, Tolerance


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
                *fact_lines(facts),
                *tensor_lines(self.inputs, self.outputs),
                *(f"Warning: {text}" for text in self.warnings),
            ]
        )


@contextlib.contextmanager
def publishing_model(
    path: StrPath, runtime: str, signature: Signature, tolerance: Tolerance
) -> Iterator[ModelFile]:
    """Traces the signature. What the block writes last replaces `path`, if the block succeeds."""
    with showing_stages(path, "Tracing"), publishing_file(path) as draft:
        function = TracedSignature(DEFAULT_SIGNATURE, signature)
        check_portable(function, runtime)
        begin_stage("Running the examples in JAX")
        reference = Reference([function], tolerance)
        begin_stage(f"Converting to {runtime}")
        try:
            yield ModelFile(Path(path), draft, runtime, [function], reference)
        except EngineError as error:
            raise ConversionError(f"{runtime}'s runtime cannot run the model: {error}") from None
        begin_stage("Publishing")


@dataclasses.dataclass
class ModelFile:
    """A pure function with its weights, and the answers that its file must give."""

    path: Path
    draft: Path
    runtime: str
    functions: list[TracedSignature]
    reference: Reference
    warnings: list[str] = dataclasses.field(default_factory=list)

    @property
    def function(self) -> TracedSignature:
        """The first signature, which most formats have alone."""
        return self.functions[0]

    def write(
        self, content: bytes, load: Callable[[bytes], Engine], reduction: Reduction | None = None
    ) -> FileReport:
        """Writes `content` if it gives JAX's values in the engine that `load` makes of it."""
        with stage("Comparing it with JAX"):
            passed = self.reference.check(load(content), reduction=reduction)
        self.warnings += [text for text in passed.warnings if text not in self.warnings]
        self.draft.write_bytes(content)
        results = dict(zip(self.function.outputs, jax.tree.leaves(self.function.results)))
        return FileReport(
            path=self.path,
            runtime=self.runtime,
            inputs=_described(self.function.inputs),
            outputs=_described(results),
            size=len(content),
            largest_error=max(passed.errors),
            warnings=self.warnings,
        )


def _described(specs: Mapping[str, tf.TensorSpec]) -> dict[str, Tensor]:
    return {name: Tensor(spec.dtype.name, tuple(spec.shape)) for name, spec in specs.items()}


def check_portable(function: TracedSignature, runtime: str) -> None:
    if function.traced.written:
        raise ConversionError(
            f"each call changes '{function.traced.written[0].name}', but {runtime} files "
            "hold no state. Put the model in inference mode, or make its state an input and "
            "an output."
        )
    if function.traced.tf_state:
        raise ConversionError(
            f"fn uses TensorFlow's variables or random numbers, but {runtime} files hold "
            "no state. Pass the values in params, and draw numbers with jax.random."
        )
    # These runtimes cannot refuse a value that does not fit the narrower type.
    for (name, spec), aval in zip(function.inputs.items(), function.avals):
        if spec.dtype != to_tf(aval.dtype):
            raise ConversionError(
                f"input '{name}' is {spec.dtype.name}, but JAX computes in {aval.dtype}. "
                f"Declare it as {aval.dtype}, or set jax_enable_x64."
            )
