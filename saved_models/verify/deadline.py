"""Stopping a JAX program whose loops may never end on inputs that it was not meant for."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jax2tf._base.jaxprs import equations
from jax2tf._base.rerun import rerun
from jax2tf._base.types import PyTree
from jax2tf._compat.jax.high_level import expanded

from .rounding import opened

type Run = Callable[..., list[jax.Array]]
type LoopState = tuple[Any, list[jax.Array]]  # the step's number, and the loop's own values

_SECONDS = 5.0
# Asking for the time costs about as much as this many small steps.
_STEPS_BETWEEN_LOOKS = 64


class Deadline:
    """Gives each run a few seconds besides `seconds`, from when it first looks at the clock."""

    def __init__(self, seconds: float = 0.0) -> None:
        self._seconds = _SECONDS + seconds
        self._end: float | None = None
        self._has_passed = False
        self._programs: dict[core.Jaxpr, Run] = {}

    def limit(self, jaxpr: core.Jaxpr, run: Run) -> Run:
        """`run(consts, *args)`, or if `jaxpr` has a while loop, one that may raise TimeoutError."""
        if not any(eqn.primitive.name == "while" for eqn in equations(expanded(jaxpr))):
            return run
        if jaxpr not in self._programs:
            self._programs[jaxpr] = jax.jit(functools.partial(self._evaluate, jaxpr))

        def limited(*args: PyTree) -> list[jax.Array]:
            self._end, self._has_passed = None, False
            results = jax.block_until_ready(self._programs[jaxpr](*args))
            if self._has_passed:
                raise TimeoutError("a while loop does not end on made-up inputs.")
            return results

        return limited

    def _evaluate(
        self, jaxpr: core.Jaxpr, consts: list[jax.Array], *args: jax.Array
    ) -> list[jax.Array]:
        return rerun(
            expanded(opened(jaxpr, consts, args)), [*consts, *args], {"while": self._while}
        )

    def _while(self, *operands: jax.Array, **params: Any) -> list[jax.Array]:
        first = params["cond_nconsts"]
        second = first + params["body_nconsts"]
        call = lambda name, *args: rerun(params[name], args, {"while": self._while})

        def goes_on(state: LoopState) -> jax.Array:
            step, carry = state
            look = lambda: jax.pure_callback(self._has_time, jax.ShapeDtypeStruct((), bool), step)
            is_due = step % _STEPS_BETWEEN_LOOKS == _STEPS_BETWEEN_LOOKS - 1
            (wanted,) = call("cond_jaxpr", *operands[:first], *carry)
            return wanted.any() & lax.cond(is_due, look, lambda: True)

        def advance(state: LoopState) -> LoopState:
            step, carry = state
            (wanted,) = call("cond_jaxpr", *operands[:first], *carry)
            new = call("body_jaxpr", *operands[first:second], *carry)
            if wanted.ndim:  # under `vmap`, each row stops by itself
                rows = lambda x: lax.broadcast_in_dim(wanted, x.shape, range(wanted.ndim))
                new = [lax.select(rows(x), x, old) for x, old in zip(new, carry)]
            return step + 1, new

        return lax.while_loop(goes_on, advance, (np.int32(0), list(operands[second:])))[1]

    def _has_time(self, step: np.ndarray) -> np.bool:
        now = time.monotonic()
        self._end = self._end or now + self._seconds
        self._has_passed = now > self._end
        return np.bool(not self._has_passed)
