"""Replaying a model's stored examples on this machine's TensorFlow. Needs no JAX."""

import contextlib
import dataclasses
from pathlib import Path

import tensorflow as tf

from jax2tf._base.errors import VerificationError
from jax2tf._base.types import NamedArrays, StrPath

from ..runtime.engine import EngineError
from ..runtime.session import SessionEngine
from ..store.folder import XLA_WORKS, local_path
from ..store.metadata import read_metadata
from ..store.records import read_cases
from .compare import check, never_compared


@dataclasses.dataclass(frozen=True)
class Verification:
    path: Path
    examples: int
    largest_error: float
    unchecked: list[str]  # the outputs whose values were not compared, as "signature/output"
    checked: bool  # whether any was
    xla_runs: bool | None  # whether XLA forms were checked too; None if the model has none

    def __str__(self) -> str:
        runtime = f"TensorFlow {tf.__version__}"
        if not self.checked:
            return f"{self.path} runs on {runtime}, but no output's values could be compared."
        result = (
            f"{self.examples} stored examples give JAX's values on {runtime} "
            f"(largest error {self.largest_error:.2g})"
        )
        if self.xla_runs:
            result += ", both with XLA and as plain ops"
        elif self.xla_runs is not None:
            result += " as plain ops, since its XLA form does not run here"
        if self.unchecked:
            return (
                f"{self.path}: {result}, but these were not compared: {', '.join(self.unchecked)}."
            )
        return f"{self.path} is verified: {result}."


def verify(path: StrPath) -> Verification:
    """Checks that a model answers its stored examples as JAX did when it was saved.

    Args:
      path: the folder of a model that `save` wrote.

    Raises:
      VerificationError: an answer differs, or a signature fails on this TensorFlow.
      ModelError: the model is damaged, or has no stored examples.

    Example:
      print(verify("models/classifier/1").largest_error)
    """
    folder = local_path(path)
    with loaded(folder) as engine:
        cases = read_cases(folder)
        errors = [check(case, engine(case.signature, case.inputs)) for case in cases]
        xla_runs = engine.uses_xla_forms()
    if xla_runs:
        with loaded(folder) as engine:  # again, for the state as it was saved
            engine.use_xla_forms(False)
            errors += [check(case, engine(case.signature, case.inputs)) for case in cases]
    outputs = {(case.signature, name) for case in cases for name in case.expected}
    unchecked = never_compared(cases)
    names = [f"{signature}/{name}" for signature, name in unchecked]
    if metadata := read_metadata(folder):
        names += sorted(metadata.signatures.keys() - {case.signature for case in cases})
    checked = len(unchecked) < len(outputs)
    return Verification(folder, len(cases), max(errors), names, checked, xla_runs)


def loaded(path: Path) -> contextlib.closing[OnTrial]:
    """Loads a model as TF Serving does, and frees its weights when the block ends."""
    # A GPU would multiply float32 matrices with fewer bits.
    return contextlib.closing(OnTrial(path, tf.compat.v1.ConfigProto(device_count={"GPU": 0})))


class OnTrial(SessionEngine):
    """A model that fails its verification if it cannot answer a request."""

    def uses_xla_forms(self) -> bool | None:
        """What the model's probe found, until `use_xla_forms`. None if it has no XLA form."""
        try:
            handle = self._session.graph.get_tensor_by_name(f"{XLA_WORKS}:0")
        except KeyError:
            return None
        with handle.graph.as_default():
            return bool(
                self._session.run(tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.bool))
            )

    def use_xla_forms(self, is_on: bool) -> None:
        handle = self._session.graph.get_tensor_by_name(f"{XLA_WORKS}:0")
        with handle.graph.as_default():
            self._session.run(tf.raw_ops.AssignVariableOp(resource=handle, value=is_on))

    def __call__(
        self, signature: str, inputs: NamedArrays, timeout: float | None = None
    ) -> NamedArrays:
        found = self.signatures.get(signature)
        if found is None or found.inputs.keys() != inputs.keys():
            raise VerificationError(
                f"the model has no signature '{signature}' with the inputs {list(inputs)}."
            )
        try:
            return super().__call__(signature, inputs, timeout)
        except EngineError as error:
            raise VerificationError(
                f"signature '{signature}' fails on TensorFlow {tf.__version__}: {error}"
            ) from error
