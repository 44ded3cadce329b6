"""What the user's function answers under `jax.jit`, and holding a converted model to that."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import tensorflow as tf

from jax2tf._base.errors import ConversionError, Error, VerificationError
from jax2tf._base.types import NamedArrays
from jax2tf._compat.jax.checks import raising_checks

from ..capture.garbage import release
from ..capture.traced_model import TracedModel
from ..capture.traced_signature import TracedSignature
from ..runtime.engine import Engine
from ..store.folder import brief
from ..store.metadata import sensitive_warning
from ..store.records import Case
from ..store.tensors import to_array
from . import compare, examples, failing_requests, hidden_nan, rounding
from .accuracy import Accuracy, Reduction, check_reduced
from .deadline import Deadline
from .fault.mismatch import Mismatch, Suspect
from .precision import RANDOM, output_tolerances
from .tolerance import Tolerance, accepted_errors

type Request = tuple[TracedSignature, NamedArrays]

_MAX_NUDGED_RUNS = 12


class Passed(NamedTuple):
    """The cases that a model passed, with the slack that it needed."""

    cases: list[Case]
    errors: list[float]
    warnings: list[str]
    accuracy: Accuracy = Accuracy()  # of a lower precision


class _Program(NamedTuple):
    traced: TracedModel
    exact: Callable[..., Any]
    rough: Callable[..., Any]


class Reference:
    """Runs each signature's requests in order, with state carried from each to the next."""

    def __init__(self, functions: Sequence[TracedSignature], tolerance: Tolerance = None) -> None:
        self._functions = functions
        self._tolerances = output_tolerances(functions)
        self._accepted = accepted_errors(functions, tolerance)
        self._programs: dict[Hashable, _Program] = {}
        self._deadline: Deadline | None = None
        self._run([(f, request) for f in functions for request in examples.requests(f)])
        for function in functions:
            if function.model.may_take_one_example:
                self._refuse_if_ambiguous(function)
            if function.signature.examples is None:
                self._look_for_numbers(function)
        self._refuse_if_no_numbers()

    def requests(self, function: TracedSignature) -> list[NamedArrays]:
        return [request for owner, request in self._requests if owner is function]

    def cases(self) -> list[Case]:
        return [dataclasses.replace(c, slack=dict(c.slack), changes={}) for c in self._cases]

    def on(self, requests: Sequence[Request], deadline: Deadline) -> Reference:
        """The same functions on other requests, which may be outside of what they are meant for."""
        other = copy.copy(self)
        other._deadline = deadline
        other._run(requests)
        return other

    def check(self, engine: Engine, advice: str = "", reduction: Reduction | None = None) -> Passed:
        """Raises VerificationError if the engine gives a wrong answer to one of the requests.

        An output gets slack only where JAX's own value is as sensitive to rounding. With a
        `reduction`, it is wrong only if it is ruined.
        """
        cases, warnings = self.cases(), self._warnings()
        answers = []
        for index, case in enumerate(cases):
            with self._suspecting([index], cases, None):
                answers.append(engine(case.signature, case.inputs))
        if reduction:
            with self._suspecting(range(len(cases)), self.cases(), None, reduction):
                accuracy = check_reduced(cases, answers, reduction)
            largest = list(map(compare.largest_error, cases, answers))
            return Passed(cases, largest, warnings, accuracy)
        errors = []
        for index, (case, outputs) in enumerate(zip(cases, answers, strict=True)):
            with self._suspecting([index], cases, None):
                names = [n for n in compare.differing(case, outputs) if n not in case.slack]
            for runs in range(1, _MAX_NUDGED_RUNS + 1):
                if set(names).isdisjoint(compare.differing(case, outputs)):
                    break
                if len(self._nudged) < runs:
                    self._nudged.append(self._answers(np.random.default_rng(runs)))
                case.slack |= compare.noise_slack(case, names, [r[index] for r in self._nudged])
            with self._suspecting([index], cases, outputs):
                errors.append(compare.check(case, outputs, advice))
            warnings += [sensitive_warning(case.signature, name) for name in names]
        return Passed(cases, errors, list(dict.fromkeys(warnings)))

    @contextlib.contextmanager
    def _suspecting(
        self,
        failed: Sequence[int],
        cases: Sequence[Case],
        outputs: NamedArrays | None,
        reduction: Reduction | None = None,
    ) -> Iterator[None]:
        """An error in the block gets what the search for its cause needs."""

        def suspects() -> list[Suspect]:
            found, state = [], dict[Hashable, np.ndarray]()
            has_state = any(function.is_stateful for function in self._functions)
            with self._running():
                for index in range(failed[-1] + 1) if has_state else failed:
                    (function, inputs), case = self._requests[index], cases[index]
                    args = _arguments(function.traced, self._operands(function, inputs), state)
                    if function.is_stateful and index < failed[-1]:
                        found.append(Suspect(function, args, case, []))
                        self._answer(function, inputs, state, None)
                    if index in failed:
                        names = compare.differing(case, outputs)[:1] if outputs else case.expected
                        found.append(Suspect(function, args, case, list(names)))
            return found

        try:
            yield
        except VerificationError as error:
            raise Mismatch.of(error, suspects, reduction is not None) from error.__cause__

    def _warnings(self) -> list[str]:
        """What these requests cannot show."""
        texts = []
        free = {(c.signature, name) for c in self._cases for name in c.slack if c.is_free(name)}
        for function in self._functions:
            texts += function.warnings
            for name in function.outputs:
                subject = f"output '{name}' of signature '{function.name}'"
                if self._tolerances[function.name][name] == RANDOM:
                    texts.append(
                        f"{subject} depends on TensorFlow's random numbers, so only its shape and "
                        "dtype were compared with JAX."
                    )
                elif (function.name, name) in free:
                    texts.append(f"{subject} was not compared with JAX, as tolerance asks.")
                elif name in self._always_with_nan(function):
                    texts.append(
                        f"{subject} holds NaN for every example, in JAX too, so those elements "
                        "were not compared."
                    )
        return texts

    def _run(self, requests: Sequence[Request]) -> None:
        self._requests = [
            (function, request)
            for function, own in itertools.groupby(requests, operator.itemgetter(0))
            for request in self._passing(function, [request for _, request in own])
        ]
        self._nudged: list[list[NamedArrays]] = []
        self._cases = list(map(self._case, self._requests, self._answers(None)))
        for function in self._functions:
            self._mark_hidden_nan(function)

    def _passing(self, function: TracedSignature, own: list[NamedArrays]) -> list[NamedArrays]:
        are_made_up = function.signature.examples is None or self._deadline is not None
        run = functools.partial(self._answer, function, state={}, rng=None)
        with self._running():
            return failing_requests.passing(function, own, run, are_made_up=are_made_up)

    def _mark_hidden_nan(self, function: TracedSignature) -> None:
        """Looks behind the outputs that may hide NaN, until a request has numbers there."""
        own = [case for case in self._cases if case.signature == function.name]
        suspects = [
            name
            for name in function.outputs
            if all(hidden_nan.may_hide(case.expected[name]) for case in own)
        ]
        for case in own:
            if not suspects:
                return
            with self._running():
                operands = self._operands(function, case.inputs)
                traced = self._program(function, operands).traced
                with function.dtypes():
                    args = _arguments(traced, operands, {})
                    found = hidden_nan.outputs(function, traced, args)
            case.from_nan = suspects = [name for name in suspects if name in found]

    def _case(self, request: Request, expected: NamedArrays) -> Case:
        function, inputs = request
        case = Case(function.name, inputs, expected, dict(self._tolerances[function.name]))
        for name, tolerance in self._tolerances[function.name].items():
            accepted = math.inf if tolerance == RANDOM else self._accepted[function.name].get(name)
            if accepted is not None:
                case.tolerances[name], case.slack[name] = 0.0, np.array(accepted, np.float64)
        return case

    def _always_with_nan(self, function: TracedSignature) -> list[str]:
        own = [case for case in self._cases if case.signature == function.name]
        lacking = {name for _, name in compare.never_compared(own)}
        return [
            name
            for name in (function.outputs if own else ())
            if not own[0].is_free(name)
            and (name in lacking or all(compare.has_nan(case.expected[name]) for case in own))
        ]

    def _look_for_numbers(self, function: TracedSignature) -> None:
        """Adds made-up requests in other ranges while JAX's answers hold NaN."""
        for request in examples.in_other_ranges(function, self.requests(function)[-1]):
            if not (lacking := self._always_with_nan(function)):
                return
            with contextlib.suppress(VerificationError, TimeoutError):
                more = self.on([*self._requests, (function, request)], Deadline())
                *before, added = more._cases
                if any(_numbers(added, n) > max(_numbers(c, n) for c in before) for n in lacking):
                    self._requests, self._cases = more._requests, more._cases

    def _refuse_if_no_numbers(self) -> None:
        free = {(c.signature, name) for c in self._cases for name in c.slack if c.is_free(name)}
        for signature, name in compare.never_compared(self._cases):
            if (signature, name) not in free:
                raise VerificationError(
                    f"output '{name}' of signature '{signature}' cannot be checked, since JAX "
                    "gives only NaN or infinities for it, or for what it is computed from. Pass "
                    "examples for which it gives numbers, or leave it unchecked with "
                    f"tolerance={{'{name}': math.inf}}."
                )

    def _refuse_if_ambiguous(self, function: TracedSignature) -> None:
        """Nothing in a module says whether it is written for one example or for a batch."""
        requests = [(function, request) for request in self.requests(function)]
        try:
            with self._running():
                for request in requests:
                    self._program(function, self._operands(*request), the_other_way=True)
        except Exception:  # it runs only one way
            return
        if not all(map(self._is_same_either_way, requests)):
            raise ConversionError(
                f"the module of signature '{function.name}' runs both on the whole input and on "
                "each row of it, with different results. Say which you mean: pass "
                "`lambda x: model(x)` for the whole input, or `jax.vmap(model)` for each row."
            )

    def _is_same_either_way(self, request: Request) -> bool:
        with self._running():
            chosen, other = (self._answer(*request, {}, None, way) for way in (False, True))
        try:
            return not compare.differing(self._case(request, chosen), other)
        except VerificationError:  # another shape
            return False

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # Accelerators multiply float32 matrices with fewer bits.
            stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
            stack.enter_context(tf.device("CPU"))
            for function in self._functions:
                stack.enter_context(function.restoring_variables())
                if function.standalone.checks:
                    stack.enter_context(raising_checks())
            yield

    def _answers(self, rng: np.random.Generator | None) -> list[NamedArrays]:
        state: dict[Hashable, np.ndarray] = {}
        with self._running():
            return [self._answer(*request, state, rng) for request in self._requests]

    def _operands(self, function: TracedSignature, inputs: NamedArrays) -> list[np.ndarray]:
        with self._explained(function, "preprocess"):
            tensors = function.operands([tf.constant(array) for array in inputs.values()])
        return list(map(to_array, tensors))

    def _answer(
        self,
        function: TracedSignature,
        inputs: NamedArrays,
        state: dict[Hashable, np.ndarray],
        rng: np.random.Generator | None,
        the_other_way: bool = False,
    ) -> NamedArrays:
        operands = self._operands(function, inputs)
        traced, run, rough = self._program(function, operands, the_other_way)
        with function.dtypes():
            args = _arguments(traced, operands, state)
            if rng is not None:
                args = [rounding.nudged(arg, self._nudge(function), rng) for arg in args]
                run = functools.partial(rough, rng.uniform(0, 100))
            elif self._deadline:
                run = self._deadline.limit(traced.jaxpr, run)
            with failing_requests.explained(traced.jaxpr, args):
                results = [np.array(x) for x in run(traced.jaxpr.consts, *args)]
            outputs, written, tf_values = traced.split(results)
            for parameter, value in zip(traced.written, written):
                # A random stream that no output depends on is not saved.
                if parameter.origin != "seed" or parameter in function.traced.written:
                    state[parameter.key] = value
            if traced.tf_state:
                traced.tf_state.write(list(map(tf.constant, tf_values)))
        with self._explained(function, "postprocess"):
            answer = function.answer(list(map(tf.constant, outputs)))
        return {name: to_array(tensor) for name, tensor in answer.items()}

    def _nudge(self, function: TracedSignature) -> float:
        """The strictest tolerance, so that an imprecise output does not excuse a precise one."""
        tolerances = self._tolerances[function.name].values()
        floor = compare.TOLERANCES["float64" if function.is_64_bit else "float32"]
        return max(floor, min(*tolerances, max(compare.TOLERANCES.values())))

    def _program(
        self, function: TracedSignature, operands: Sequence[np.ndarray], the_other_way: bool = False
    ) -> _Program:
        shapes = tuple(operand.shape for operand in operands)
        key = function, shapes, the_other_way
        if key not in self._programs:
            release([function])
            traced = function.as_called(shapes, the_other_way=the_other_way)
            jaxpr = traced.jaxpr
            # Closed-over weights are arguments here, or XLA would compile them into the program.
            self._programs[key] = _Program(
                traced,
                jax.jit(functools.partial(jax.core.eval_jaxpr, jaxpr)),
                jax.jit(functools.partial(rounding.run_roughly, jaxpr, self._nudge(function))),
            )
        return self._programs[key]

    @contextlib.contextmanager
    def _explained(self, function: TracedSignature, stage: str) -> Iterator[None]:
        is_made_up = function.signature.examples is None or self._deadline is not None
        try:
            yield
        except tf.errors.OpError as error:
            if isinstance(error, Error) and not is_made_up:
                raise
            subject = "made-up inputs" if is_made_up else "one of the examples"
            message = f"{stage} fails on {subject}: {brief(error)}"
            if function.signature.examples is None:
                message += " Pass examples that are valid requests."
            raise VerificationError(message) from error


def _arguments(
    traced: TracedModel, operands: Sequence[np.ndarray], state: Mapping[Hashable, np.ndarray]
) -> list[np.ndarray]:
    args = [*(state.get(p.key, p.value) for p in traced.parameters), *operands]
    if traced.tf_state:
        args += map(to_array, traced.tf_state.read())
    return args


def _numbers(case: Case, name: str) -> float:
    """The share of an output's elements that are finite, and do not stand for NaN."""
    array = case.expected.get(name, np.empty(0))
    if not array.size or name in case.from_nan:
        return 0.0
    return float(np.isfinite(array).mean()) if compare.is_inexact(array.dtype) else 1.0
