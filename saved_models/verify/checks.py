"""Everything that a written SavedModel must pass, and the requests that it then stores."""

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path

from jax2tf._base.errors import ModelError, VerificationError
from jax2tf._base.types import NamedArrays

from ..capture.traced_signature import TracedSignature
from ..runtime.engine import Engine
from ..runtime.timing import time_calls
from ..store.folder import DRY_RUN_PREFIX
from ..store.records import Case
from . import examples
from .compare import Reduction, differing, never_compared
from .deadline import Deadline
from .reference import Passed, Reference, Request, Tolerance
from .replay import loaded

_TIMING_SECONDS = 0.1
_OPT_IN = "store_examples=True stores your own examples instead."


@dataclasses.dataclass
class Checked:
    """What is known about a model that has passed."""

    largest_errors: dict[str, float | None]  # by signature; None if no output was compared
    stored: list[Case]
    warmup: list[tuple[str, NamedArrays]]
    warnings: list[str]
    milliseconds: float  # to answer each example once; 0 if that was not timed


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
        self._reference = Reference(functions, tolerance)
        self._deadline = Deadline(time.perf_counter() - start)
        self._private = [
            function
            for function in functions
            if function.signature.examples is not None and not store_examples
        ]

    def run(self, folder: Path, advice: str, *, timed: bool) -> Checked:
        """Raises, with `advice`, unless the model in `folder` gives JAX's values."""
        with contextlib.ExitStack() as stack:
            engine = stack.enter_context(loaded(folder))
            passed = self._reference.check(engine, advice, self._reduction)
            for function in self._functions:
                if function.signature.independent_rows:
                    _refute_independence(function, passed.cases, engine)
            milliseconds = _best_time(engine, passed.cases) if timed else 0
            stored, warnings = passed.cases, list[str]()
            if self._private:
                if any(function.is_stateful for function in self._functions):
                    stack.close()  # `verify` starts from the state as it was saved
                    engine = stack.enter_context(loaded(folder))
                stored, warnings = self._stand_ins(engine, advice)
            warmup = self._warmup(stored)
            for name, request in warmup:
                if self._buckets or name.startswith(DRY_RUN_PREFIX):
                    engine(name, request)
        errors = {f.name: _largest_error(f, passed) for f in self._functions}
        return Checked(errors, stored, warmup, [*passed.warnings, *warnings], milliseconds)

    def _stand_ins(self, engine: Engine, advice: str) -> tuple[list[Case], list[str]]:
        """Cases to store that hold nothing of the user's examples, and what they lack."""
        requests: list[Request] = []
        warnings = []
        for function in self._functions:
            own = self._reference.requests(function)
            if function in self._private:
                own = examples.stand_ins(function, own)
            requests += [(function, request) for request in own]
            if not own:
                warnings.append(
                    f"signature '{function.name}' has no warm-up requests, and `jax2tf verify` "
                    f"cannot check it, since it refuses made-up inputs. {_OPT_IN}"
                )
        try:
            reference = self._reference.on(requests, self._deadline)
            cases = reference.check(engine, advice, self._reduction).cases
        except (VerificationError, TimeoutError) as error:
            return [], [
                f"the model has no warm-up requests, and `jax2tf verify` cannot check it. "
                f"{_OPT_IN} Made-up ones were left out, since {error}"
            ]
        known = never_compared(self._reference.cases())
        warnings += [
            f"`jax2tf verify` cannot check output '{output}' of signature '{name}', since JAX "
            f"gives no numbers for it on made-up inputs. {_OPT_IN}"
            for name, output in never_compared(cases)
            if (name, output) not in known
        ]
        return cases, warnings

    def _warmup(self, stored: Sequence[Case]) -> list[tuple[str, NamedArrays]]:
        requests = []
        for function in self._functions:
            name = DRY_RUN_PREFIX + function.name if function.is_stateful else function.name
            own = [case.inputs for case in stored if case.signature == function.name]
            requests += [
                (name, request) for request in examples.for_warmup(function, own, self._buckets)
            ]
        return requests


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


def _best_time(engine: Engine, cases: Sequence[Case]) -> float:
    return sum(min(time_calls(engine, c.signature, c.inputs, _TIMING_SECONDS)) for c in cases)
