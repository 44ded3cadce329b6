"""What JAX answers to a list of requests, and holding a converted model to those answers."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import tensorflow as tf
from jax.extend import core

from jax2tf._errors import Error, VerificationError
from jax2tf.saved_models import _compare, _rounding
from jax2tf.saved_models._compare import Arrays, Case
from jax2tf.saved_models._folder import brief
from jax2tf.saved_models._function import Function
from jax2tf.saved_models._memory import release
from jax2tf.saved_models._records import to_array
from jax2tf.saved_models._trace import Traced

type Request = tuple[Function, Arrays]

_MAX_NUDGED_RUNS = 12


class _Program(NamedTuple):
    traced: Traced
    exact: Callable[..., Any]
    rough: Callable[..., Any]


class Reference:
    """Runs requests in order under `jax.jit`, with state carried from each to the next."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests = requests
        self._programs: dict[Hashable, _Program] = {}
        self._nudged: list[list[Arrays]] = []
        self._tolerances = {f: _rounding.tolerance(f.traced.jaxpr) for f in dict(requests)}
        self._cases = [
            Case(function.name, inputs, expected, self._tolerances[function])
            for (function, inputs), expected in zip(requests, self._answers(None))
        ]
        for (function, _), case in zip(requests, self._cases):
            if function.is_random:
                case.slack = {name: np.array(np.inf) for name in case.expected}

    def cases(self) -> list[Case]:
        return [dataclasses.replace(case) for case in self._cases]

    def check(self, answers: Sequence[Arrays], advice: str = "") -> tuple[list[Case], list[float]]:
        """The cases that `answers` pass, and the largest error of each. Raises if one is wrong.

        An output gets slack only where JAX's own value is as sensitive to rounding.
        """
        cases, errors = self.cases(), []
        for index, (case, outputs) in enumerate(zip(cases, answers, strict=True)):
            names = _compare.differing(case, outputs)
            for runs in range(1, _MAX_NUDGED_RUNS + 1):
                if not _compare.differing(case, outputs):
                    break
                if len(self._nudged) < runs:
                    self._nudged.append(self._answers(np.random.default_rng(runs)))
                case.slack = _compare.noise_slack(case, names, [run[index] for run in self._nudged])
            errors.append(_compare.check(case, outputs, advice))
        return cases, errors

    def _answers(self, rng: np.random.Generator | None) -> list[Arrays]:
        state: dict[Hashable, np.ndarray] = {}
        with contextlib.ExitStack() as stack:
            # Accelerators multiply float32 matrices with fewer bits.
            stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
            stack.enter_context(tf.device("CPU"))
            for function in self._tolerances:
                stack.enter_context(function.restoring_variables())
            return [self._answer(*request, state, rng) for request in self._requests]

    def _answer(
        self,
        function: Function,
        inputs: Arrays,
        state: dict[Hashable, np.ndarray],
        rng: np.random.Generator | None,
    ) -> Arrays:
        with _explained(function, "preprocess"):
            tensors = function.operands([tf.constant(array) for array in inputs.values()])
        operands = list(map(to_array, tensors))
        traced, exact, rough = self._program(function, tuple(x.shape for x in operands))
        run = exact if rng is None else functools.partial(rough, rng.uniform(0, 100))
        with function.dtypes():
            args = [*(state.get(p.key, p.value) for p in traced.parameters), *operands]
            if traced.tf_state:
                args += map(to_array, traced.tf_state.read())
            if rng is not None:
                args = [_rounding.nudged(arg, self._tolerances[function], rng) for arg in args]
            outputs, written, tf_values = traced.split([np.array(x) for x in run(*args)])
            state.update(zip((parameter.key for parameter in traced.written), written))
            if traced.tf_state:
                traced.tf_state.write(list(map(tf.constant, tf_values)))
        with _explained(function, "postprocess"):
            answer = function.answer(list(map(tf.constant, outputs)))
        return {name: to_array(tensor) for name, tensor in answer.items()}

    def _program(self, function: Function, shapes: Any) -> _Program:
        if (function, shapes) not in self._programs:
            release([function])
            traced, tolerance = function.traced_on(shapes), self._tolerances[function]
            self._programs[function, shapes] = _Program(
                traced,
                jax.jit(core.jaxpr_as_fun(traced.jaxpr)),
                jax.jit(functools.partial(_rounding.run_roughly, traced.jaxpr, tolerance)),
            )
        return self._programs[function, shapes]


@contextlib.contextmanager
def _explained(function: Function, stage: str) -> Iterator[None]:
    is_generated = function.signature.examples is None
    advice = "Pass examples that are valid requests." if is_generated else ""
    try:
        yield
    except tf.errors.OpError as error:
        if isinstance(error, Error) and not is_generated:
            raise
        subject = "made-up inputs" if is_generated else "one of the examples"
        raise VerificationError(
            f"{stage} fails on {subject}: {brief(error)} {advice}".strip()
        ) from error
