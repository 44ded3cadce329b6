"""Replaying a model's stored examples on this machine's TensorFlow. Needs no JAX."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from jax2tf._base.errors import VerificationError
from jax2tf._base.types import NamedArrays, StrPath
from jax2tf._compat.tensorflow.sessions import Runner

from ..runtime.engine import Engine, EngineError
from ..runtime.served import LiteShapes
from ..runtime.session import SessionEngine
from ..store.engines import shape_key
from ..store.folder import XLA_WORKS, local_path
from ..store.metadata import read_metadata
from ..store.records import Case, read_cases
from .compare import check, never_compared


@dataclasses.dataclass(frozen=True)
class Verification:
    path: Path
    examples: int
    largest_error: float
    unchecked: list[str]  # the outputs whose values were not compared, as "signature/output"
    checked: bool  # whether any was
    xla_runs: bool | None  # whether XLA forms were checked too; None if the model has none
    lite_runs: bool | None  # the same for a TFLite form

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
        if self.lite_runs:
            result += ", and so does its form for LiteRT"
        elif self.lite_runs is not None:
            result += "; its TFLite form was not checked, since LiteRT is not installed"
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
        try:
            lite_runs = None
            if lite := LiteShapes.read(folder):
                errors += check_lite(lite, cases, engine)
                lite_runs = True
        except ImportError:
            lite_runs = False
        except EngineError as error:
            raise VerificationError(f"the model's TFLite form fails in LiteRT: {error}") from error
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
    return Verification(folder, len(cases), max(errors), names, checked, xla_runs, lite_runs)


def check_lite(lite: LiteShapes, cases: Sequence[Case], tensorflow: Engine) -> list[float]:
    """The errors of a TFLite form. At a shape that no case has, `tensorflow` stands in for JAX."""
    errors = []
    for key, (choice, _) in lite.routes.items():
        own = [case for case in cases if case.signature == choice.signature]
        fitting = [case for case in own if shape_key(case.signature, case.inputs) == key]
        if own and not fitting:
            case = own[0]
            inputs = {name: np.resize(case.inputs[name], s) for name, s in choice.shapes.items()}
            slack = {name: np.asarray(x.max(initial=0)) for name, x in case.slack.items()}
            expected = tensorflow(case.signature, inputs)
            fitting = [Case(case.signature, inputs, expected, case.tolerances, slack)]
        for case in fitting:
            if (outputs := lite.run(case.signature, case.inputs)) is not None:
                errors.append(check(case, outputs, "That answer is LiteRT's."))
    return errors


def loaded(path: Path) -> contextlib.closing[OnTrial]:
    """Loads a model as TF Serving does, and frees its weights when the block ends."""
    # A GPU would multiply float32 matrices with fewer bits.
    return contextlib.closing(OnTrial(path, tf.compat.v1.ConfigProto(device_count={"GPU": 0})))


class OnTrial(SessionEngine):
    """A model that fails its verification if it cannot answer a request."""

    def uses_xla_forms(self) -> bool | None:
        """What the model's probe found, until `use_xla_forms`. None if it has no XLA form."""
        return (
            None if self._switch is None else bool(self._switch([np.array(-1, np.int32)], None)[0])
        )

    def use_xla_forms(self, is_on: bool) -> None:
        assert self._switch
        self._switch([np.array(is_on, np.int32)], None)

    @functools.cached_property
    def _switch(self) -> Runner | None:
        """Sets the probe's flag to 0 or 1, or leaves it at -1, and returns it.

        One run serves all three, since TensorFlow goes through the whole graph for each new one.
        """
        try:
            handle = self._session.graph.get_tensor_by_name(f"{XLA_WORKS}:0")
        except KeyError:
            return None
        with handle.graph.as_default():
            wanted = tf.compat.v1.placeholder(tf.int32, ())
            old = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.bool)
            new = tf.where(wanted < 0, old, wanted > 0)
            with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=handle, value=new)]):
                return Runner(self._session, [wanted], [tf.identity(new)])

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
