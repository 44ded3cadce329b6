"""What the formats of one file share: tracing, checking, publishing and the report."""

import contextlib
import dataclasses
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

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
from ..store.inspect import accuracy_facts, fact_lines, readable_size, tensor_lines
from ..store.publishing.draft import publishing_file
from ..store.tensors import Tensor
from ..verify.accuracy import LayerError, Reduction
from ..verify.fault.explain import explaining_mismatches
from ..verify.reference import Reference
from ..verify.tolerance import Tolerance
from .trials import SIDES

_MAX_LINE = 80


class SignatureTensors(NamedTuple):
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]


@dataclasses.dataclass(frozen=True)
class FileReport:
    """A model file for another runtime. Print it, or read its fields.

    Attributes:
      inputs: by name, in the order of the function's flattened arguments.
      outputs: by name, in the order of its flattened results.
      signatures: the inputs and outputs of each signature. Those above are the first one's.
      state: the names of the arrays that calls change.
      size: the file's bytes.
      largest_error: the largest absolute difference from JAX in a float output of the examples.
      relative_error: with `quantize`, mean |got - want| / mean |want| of the worst float output.
      changed_labels: with `quantize`, the share of an integer or boolean output that changed. If
        the model has none, it is the share of rows that have another largest element.
      worst_layers: the layers that lose most in 8 bits, each with its `layer`, `error` and how it
        is `stored`.
      ops: how often each TFLite op occurs.
    """

    path: Path
    runtime: str
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    signatures: dict[str, SignatureTensors]
    state: list[str]
    size: int
    largest_error: float
    warnings: list[str]
    quantize: str | None = None
    relative_error: float | None = None
    changed_labels: float | None = None
    worst_layers: Sequence[LayerError] = ()
    ops: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        quantized = f', with quantize="{self.quantize}"' if self.quantize else ""
        facts = {
            "Size": readable_size(self.size),
            "Ops": ", ".join(f"{count} {name}" for name, count in self.ops.items()),
            "State": textwrap.shorten(", ".join(self.state), _MAX_LINE, placeholder=" ..."),
            "Largest error": f"{self.largest_error:.2g} against JAX{quantized}",
            **accuracy_facts(self.relative_error, self.changed_labels),
            "Worst layers": f"\n{'':17}".join(map(str, self.worst_layers)),
        }
        return "\n".join(
            [
                f"{self.runtime} model {self.path}",
                *fact_lines(facts),
                *self._signature_lines(),
                *(f"Warning: {text}" for text in self.warnings),
            ]
        )

    def _signature_lines(self) -> Iterator[str]:
        for name, tensors in self.signatures.items():
            if list(self.signatures) != [DEFAULT_SIGNATURE]:
                yield f"Signature {name}"
            yield from tensor_lines(*tensors)


@contextlib.contextmanager
def publishing_model(
    path: StrPath,
    runtime: str,
    signatures: Signature | Mapping[str, Signature],
    tolerance: Tolerance,
    *,
    holds_state: bool = False,
) -> Iterator[ModelFile]:
    """Traces the signatures. What the block writes last replaces `path`, if the block succeeds."""
    if isinstance(signatures, Signature):
        signatures = {DEFAULT_SIGNATURE: signatures}
    with showing_stages(path, "Tracing"), publishing_file(path) as draft:
        functions = [TracedSignature(name, signature) for name, signature in signatures.items()]
        for function in functions:
            check_portable(function, runtime, holds_state=holds_state)
        begin_stage("Running the examples in JAX")
        reference = Reference(functions, tolerance)
        sides = SIDES.get(runtime, [])
        begin_stage(f"Converting to {runtime}")
        try:
            warnings = [text for function in functions for text in function.standalone.warnings]
            with explaining_mismatches(
                sides, f"{runtime}'s converter or runtime", if_reduced=False
            ):
                yield ModelFile(Path(path), draft, runtime, functions, reference, warnings)
        except EngineError as error:
            raise ConversionError(f"{runtime}'s runtime cannot run the model: {error}") from None
        begin_stage("Publishing")


@dataclasses.dataclass
class ModelFile:
    """A model's signatures with their weights, and the answers that its file must give."""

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
        signatures = {function.name: _tensors(function) for function in self.functions}
        written = [p for function in self.functions for p in function.traced.written]
        return FileReport(
            path=self.path,
            runtime=self.runtime,
            inputs=signatures[self.function.name].inputs,
            outputs=signatures[self.function.name].outputs,
            signatures=signatures,
            state=list({p.key: p.name for p in written}.values()),
            size=len(content),
            largest_error=max(passed.errors),
            relative_error=passed.accuracy.relative_error,
            changed_labels=passed.accuracy.changed_labels,
            warnings=self.warnings,
        )


def _tensors(function: TracedSignature) -> SignatureTensors:
    results = dict(zip(function.outputs, jax.tree.leaves(function.results)))
    return SignatureTensors(_described(function.inputs), _described(results))


def _described(specs: Mapping[str, tf.TensorSpec]) -> dict[str, Tensor]:
    return {name: Tensor(spec.dtype.name, tuple(spec.shape)) for name, spec in specs.items()}


def check_portable(function: TracedSignature, runtime: str, *, holds_state: bool = False) -> None:
    function.standalone.checks.refuse(f"{runtime} files", "Save a SavedModel")
    if function.stages:
        raise ConversionError(
            f"signature '{function.name}' has preprocess or postprocess, which only TensorFlow "
            f"runs. Leave them out of the {runtime} file."
        )
    if function.traced.written and not holds_state:
        raise ConversionError(
            f"each call changes '{function.traced.written[0].name}', but {runtime} files "
            "hold no state. Put the model in inference mode, or make its state an input and "
            "an output."
        )
    if function.traced.tf_state:
        raise ConversionError(
            f"fn uses TensorFlow's variables or random numbers, which {runtime} files "
            "cannot hold. Pass the values in params, and draw numbers with jax.random."
        )
    # These runtimes cannot refuse a value that does not fit the narrower type.
    for (name, spec), aval in zip(function.inputs.items(), function.avals):
        if spec.dtype != to_tf(aval.dtype):
            raise ConversionError(
                f"input '{name}' is {spec.dtype.name}, but JAX computes in {aval.dtype}. "
                f"Declare it as {aval.dtype}, or set jax_enable_x64."
            )
