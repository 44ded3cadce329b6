"""Everything that a written SavedModel must pass, and the requests that it then stores."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from jax2tf._base.errors import ModelError, VerificationError
from jax2tf._base.types import NamedArrays

from ..capture.traced_signature import TracedSignature
from ..runtime.engine import Engine
from ..store.folder import DRY_RUN_PREFIX
from ..store.metadata import XlaFormMetadata
from ..store.records import DEFAULT_MAX_BATCH_SIZE, Case
from . import examples, failing_requests
from .accuracy import Accuracy, Reduction
from .compare import differing, never_compared
from .deadline import Deadline
from .reference import Passed, Reference, Request
from .replay import OnTrial, loaded
from .tolerance import Tolerance

_OPT_IN = "store_examples=True stores your own examples instead."


@dataclasses.dataclass
class Checked:
    """What is known about a model that has passed."""

    largest_errors: dict[str, float | None]  # by signature; None if no output was compared
    stored: list[Case]
    warmup: list[tuple[str, NamedArrays]]
    warnings: list[str]
    accuracy: Accuracy


class XlaFormError(VerificationError):
    """The model's plain ops have passed, and its XLA form has not."""


class Checks:
    def __init__(
        self,
        functions: Sequence[TracedSignature],
        tolerance: Tolerance,
        store_examples: bool,
        reduction: Reduction | None,
        buckets: Sequence[int],
    ) -> None:
        self._functions, self._reduction, self._buckets = functions, reduction, buckets
        start = time.perf_counter()
        self.reference = Reference(functions, tolerance)
        self._deadline = Deadline(time.perf_counter() - start)
        self._private = [
            function
            for function in functions
            if function.signature.examples is not None and not store_examples
        ]

    def declared(self, function: TracedSignature) -> list[dict[str, int]]:
        """The dimension variables of each shape that warm-up can cover."""
        requests = self.reference.requests(function)
        if function.preprocess and function in self._private:  # its shapes may depend on values
            requests = examples.stand_ins(function, requests)
        return [sizes for sizes, _ in examples.declared(function, requests, self._buckets)]

    def run(self, folder: Path, advice: str, xla_forms: Mapping[str, XlaFormMetadata]) -> Checked:
        """Raises, with `advice`, unless each form of the model in `folder` gives JAX's values."""
        with contextlib.closing(_Trials(folder, self._functions)) as trials:
            passed = self._check(self.reference, trials, advice, self._reduction)
            for function in self._functions:
                if function.signature.independent_rows:
                    _refute_independence(function, passed.cases, trials.engine(xla=False))
            stored, warnings = passed.cases, list[str]()
            if self._private:
                stored, warnings = self._stand_ins(trials, advice)
            warmup = [
                entry
                for function in self._functions
                for entry in self._warmup(function, stored, xla_forms.get(function.name))
            ]
            if any(function.standalone.checks for function in self._functions):
                engine = trials.engine(xla=False)
                warmup = [entry for entry in warmup if failing_requests.is_answered(engine, *entry)]
            # Any other warm-up request only repeats rows that the model has answered.
            dry_runs = {DRY_RUN_PREFIX + f.name for f in self._functions if f.is_stateful}
            if untried := [entry for entry in warmup if self._buckets or entry[0] in dry_runs]:
                engine = trials.engine(xla=False)
                for name, request in untried:
                    engine(name, request)
        errors = {f.name: _largest_error(f, passed) for f in self._functions}
        return Checked(errors, stored, warmup, [*passed.warnings, *warnings], passed.accuracy)

    def _check(
        self, reference: Reference, trials: _Trials, advice: str, reduction: Reduction | None
    ) -> Passed:
        plain = reference.check(trials.engine(xla=False), advice, reduction)
        if trials.xla_runs is None:
            return plain
        if not trials.xla_runs:
            raise XlaFormError("this TensorFlow cannot run it.")
        try:
            compiled = reference.check(trials.engine(xla=True), "", reduction)
        except VerificationError as error:
            problem = str(error)
            if self._private and reference is self.reference:  # the model will store this text
                problem = 'it differs from JAX on your examples. backend="xla" shows where.'
            raise XlaFormError(problem) from error
        return Passed(
            list(map(_passed_by_both, plain.cases, compiled.cases)),
            list(map(max, plain.errors, compiled.errors)),
            list(dict.fromkeys([*plain.warnings, *compiled.warnings])),
            plain.accuracy.worst_with(compiled.accuracy),
        )

    def _stand_ins(self, trials: _Trials, advice: str) -> tuple[list[Case], list[str]]:
        """Cases to store that hold nothing of the user's examples, and what they lack."""
        requests: list[Request] = []
        warnings = []
        for function in self._functions:
            own = self.reference.requests(function)
            if function in self._private:
                own = examples.stand_ins(function, own)
            requests += [(function, request) for request in own]
            if not own:
                warnings.append(
                    f"signature '{function.name}' has no warm-up requests, and `jax2tf verify` "
                    f"cannot check it, since it refuses made-up inputs. {_OPT_IN}"
                )
        try:
            reference = self.reference.on(requests, self._deadline)
            reduction = self._reduction and self._reduction.for_stand_ins()
            cases = self._check(reference, trials, advice, reduction).cases
        except (VerificationError, TimeoutError) as error:
            return [], [
                f"the model has no warm-up requests, and `jax2tf verify` cannot check it. "
                f"{_OPT_IN} Made-up ones were left out, since {error}"
            ]
        known = never_compared(self.reference.cases())
        warnings += [
            f"`jax2tf verify` cannot check output '{output}' of signature '{name}', since JAX "
            f"gives no numbers for it on made-up inputs. {_OPT_IN}"
            for name, output in never_compared(cases)
            if (name, output) not in known
        ]
        return cases, warnings

    def _warmup(
        self, function: TracedSignature, stored: Sequence[Case], xla_form: XlaFormMetadata | None
    ) -> Iterator[tuple[str, NamedArrays]]:
        name = DRY_RUN_PREFIX + function.name if function.is_stateful else function.name
        own = [case.inputs for case in stored if case.signature == function.name]
        requests = examples.for_warmup(function, own, self._buckets)
        if xla_form and own:
            declared = examples.declared(function, own, self._buckets)
            compiled = [request for sizes, request in declared if sizes in xla_form.shapes]
            # TensorFlow optimizes the plain ops when a request first takes them.
            limit = max(self._buckets, default=len(compiled) + 1)
            requests = [
                *compiled,
                *examples.undeclared(function, own[0], compiled, limit),
                *requests,
            ]
            if xla_form.pads:
                yield DRY_RUN_PREFIX + name, examples.with_rows(function, own[0], 1)
        most = max(self._buckets, default=DEFAULT_MAX_BATCH_SIZE)
        for request in requests:
            if (examples.row_count(function, request) or 0) <= most:
                yield name, request
            elif examples.is_accepted(function, cut := examples.with_rows(function, request, most)):
                yield name, cut


class _Trials:
    """The written model, as it was saved, for one round of requests after another.

    Attributes:
      xla_runs: what its probe found, or None if it has no XLA form.
    """

    def __init__(self, folder: Path, functions: Sequence[TracedSignature]) -> None:
        self._folder, self._stack = folder, contextlib.ExitStack()
        self._is_stateful = any(function.is_stateful for function in functions)
        self._engine: OnTrial | None = None
        self.xla_runs: bool | None = None

    def engine(self, *, xla: bool) -> Engine:
        if self._engine is None or self._is_stateful:
            self._stack.close()
            self._engine = self._stack.enter_context(loaded(self._folder))
            self.xla_runs = self._engine.uses_xla_forms()
        if self.xla_runs:
            self._engine.use_xla_forms(xla)
        return self._engine

    def close(self) -> None:
        self._stack.close()


def _passed_by_both(one: Case, other: Case) -> Case:
    """The case with the allowances that either form has needed."""

    def larger(these: Mapping, those: Mapping) -> dict:
        return {n: np.maximum(these.get(n, 0), those.get(n, 0)) for n in (*these, *those)}

    slack = {name: np.asarray(x) for name, x in larger(one.slack, other.slack).items()}
    changes = {name: int(n) for name, n in larger(one.changes, other.changes).items()}
    return dataclasses.replace(one, slack=slack, changes=changes)


def _largest_error(function: TracedSignature, passed: Passed) -> float | None:
    own = [(c, e) for c, e in zip(passed.cases, passed.errors) if c.signature == function.name]
    if len(never_compared(case for case, _ in own)) == len(function.outputs):
        return None
    return max(error for _, error in own)


def _refute_independence(function: TracedSignature, cases: Sequence[Case], engine: Engine) -> None:
    """Raises if a row gets another answer alone, though the user says that rows are independent."""
    batched = examples.batched_inputs(function)
    own = [case for case in cases if case.signature == function.name]
    case = max(own, key=lambda case: examples.row_count(function, case.inputs) or 0)
    rows = examples.row_count(function, case.inputs) or 0
    for index in sorted({0, 1, rows - 1}) if rows > 1 else ():
        row = slice(index, index + 1)
        inputs = {name: x[row] if name in batched else x for name, x in case.inputs.items()}
        if not examples.is_accepted(function, inputs):
            return
        expected = {name: x[row] if x.ndim else x for name, x in case.expected.items()}
        slack = {name: x[row] if x.ndim else x for name, x in case.slack.items()}
        alone = Case(case.signature, inputs, expected, case.tolerances, slack, case.changes)
        with contextlib.suppress(VerificationError):  # another shape
            if not differing(alone, engine(case.signature, inputs)):
                continue
        raise ModelError(
            f"independent_rows is True, but in signature '{function.name}', row {index} of an "
            "example gets another answer when it is sent alone. Leave independent_rows out."
        )
