"""Replaying a model's stored examples on this machine's TensorFlow. Needs no JAX."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

import tensorflow as tf

from jax2tf._base.errors import VerificationError
from jax2tf._base.types import NamedArrays, StrPath
from jax2tf._compat.tensorflow.sessions import Runner, load_session

from ..store.folder import brief, explain_load_errors, local_path, read_metadata
from ..store.records import read_cases
from .compare import check, never_compared

type Predict = Callable[[str, NamedArrays], NamedArrays]


@dataclasses.dataclass(frozen=True)
class Verification:
    path: Path
    examples: int
    largest_error: float
    unchecked: list[str]  # the outputs whose values were not compared, as "signature/output"
    checked: bool  # whether any was

    def __str__(self) -> str:
        runtime = f"TensorFlow {tf.__version__}"
        if not self.checked:
            return f"{self.path} runs on {runtime}, but no output's values could be compared."
        result = (
            f"{self.examples} stored examples give JAX's values on {runtime} "
            f"(largest error {self.largest_error:.2g})"
        )
        if self.unchecked:
            return (
                f"{self.path}: {result}, but these were not compared: {', '.join(self.unchecked)}."
            )
        return f"{self.path} is verified: {result}."


def verify(path: StrPath) -> Verification:
    """Raises VerificationError unless the model answers its stored examples as JAX did."""
    folder = local_path(path)
    with loaded(folder) as predict:
        cases = read_cases(folder)
        errors = [check(case, predict(case.signature, case.inputs)) for case in cases]
    outputs = {(case.signature, name) for case in cases for name in case.expected}
    unchecked = never_compared(cases)
    names = [f"{signature}/{name}" for signature, name in unchecked]
    if metadata := read_metadata(folder):
        names += sorted(metadata.signatures.keys() - {case.signature for case in cases})
    return Verification(folder, len(cases), max(errors), names, len(unchecked) < len(outputs))


@contextlib.contextmanager
def loaded(path: Path) -> Iterator[Predict]:
    """Loads a model as TF Serving does, and frees its weights when the block ends."""
    with explain_load_errors(path):
        # A GPU would multiply float32 matrices with fewer bits.
        session, meta_graph = load_session(path, tf.compat.v1.ConfigProto(device_count={"GPU": 0}))

    @functools.cache
    def runner(signature: str, *inputs: str) -> tuple[Runner, list[str]]:
        definition = meta_graph.signature_def.get(signature)
        if definition is None or set(definition.inputs) != set(inputs):
            raise VerificationError(
                f"the model has no signature '{signature}' with the inputs {list(inputs)}."
            )
        tensor, outputs = session.graph.get_tensor_by_name, sorted(definition.outputs)
        feeds = [tensor(definition.inputs[name].name) for name in inputs]
        return Runner(
            session, feeds, [tensor(definition.outputs[n].name) for n in outputs]
        ), outputs

    def predict(signature: str, inputs: NamedArrays) -> NamedArrays:
        run, outputs = runner(signature, *inputs)
        try:
            return dict(zip(outputs, run(list(inputs.values()), None)))
        except tf.errors.OpError as error:
            raise VerificationError(
                f"signature '{signature}' fails on TensorFlow {tf.__version__}: {brief(error)}"
            ) from error

    with contextlib.closing(session):
        yield predict
