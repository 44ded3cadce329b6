"""Replacing primitives by the JAX code that defines them, and leaving prints out.

A primitive whose lowering is `mlir.lower_fun(f)` runs as `f` under `jax.jit`, so it needs no rule
of its own. Every jaxpr keeps its type, and so is edited in place of being traced again.
"""

import functools
from collections.abc import Callable, Container, Iterator
from typing import Any

import jax
from jax.extend import core

from jax2tf._base.jaxprs import CALLS, equations
from jax2tf._compat import equinox
from jax2tf._compat.jax.checks import called_function, is_print, without_printing
from jax2tf._compat.jax.definitions import lowered_function
from jax2tf._compat.jax.high_level import as_call, expanded
from jax2tf._compat.jax.jaxprs import source_line

from ..ir.graph import CONTROL_FLOW
from ..rules import RULES
from .recognize import is_check


def opened(jaxpr: core.Jaxpr, *, prints: bool) -> core.Jaxpr:
    return Opener(RULES, prints=prints).open(jaxpr)


class Opener:
    """Opens the primitives whose names are not in `ruled`. `prints` keeps the prints."""

    def __init__(self, ruled: Container[str], *, prints: bool) -> None:
        self._ruled, self._prints = ruled, prints
        self._done: dict[core.Jaxpr, core.Jaxpr] = {}
        self._callers: list[core.JaxprEqn] = []
        self.omitted_prints: list[str] = []

    def open(self, jaxpr: core.Jaxpr) -> core.Jaxpr:
        """The very same jaxpr, if there is nothing to do."""
        return self._jaxpr(expanded(jaxpr))

    def _jaxpr(self, jaxpr: core.Jaxpr) -> core.Jaxpr:
        if jaxpr not in self._done:
            eqns = [new for eqn in jaxpr.eqns for new in self._equation(eqn)]
            self._done[jaxpr] = jaxpr
            if list(map(id, eqns)) != list(map(id, jaxpr.eqns)):
                self._done[jaxpr] = jaxpr.replace(eqns=eqns, effects=self._left(jaxpr.effects))
        return self._done[jaxpr]

    def _left(self, effects: Any) -> Any:
        return effects if self._prints else without_printing(effects)

    def _equation(self, eqn: core.JaxprEqn) -> Iterator[core.JaxprEqn]:
        if not self._prints and is_print(eqn):
            self._omit(eqn)
            return
        if not self._prints and (called := called_function(eqn)) and equinox.only_observes(called):
            self._omit(eqn)
            yield as_call(eqn, _traced(lambda *operands, **_: operands, eqn))
            return
        self._callers.append(eqn)
        eqn = self._with_opened_bodies(eqn)
        if function := self._definition(eqn):
            eqn = as_call(eqn, self.open(_traced(function, eqn)))
        self._callers.pop()
        yield eqn

    def _omit(self, eqn: core.JaxprEqn) -> None:
        self.omitted_prints.append(source_line(eqn, *reversed(self._callers)))

    def _with_opened_bodies(self, eqn: core.JaxprEqn) -> core.JaxprEqn:
        params = {name: self._parameter(value) for name, value in eqn.params.items()}
        if all(params[name] is value for name, value in eqn.params.items()):
            return eqn
        return eqn.replace(params=params, effects=self._left(eqn.effects))

    def _parameter(self, value: Any) -> Any:
        if isinstance(value, core.Jaxpr):
            return self._jaxpr(value)
        if not (isinstance(value, tuple) and any(isinstance(x, core.Jaxpr) for x in value)):
            return value
        items = [self._jaxpr(x) if isinstance(x, core.Jaxpr) else x for x in value]
        if all(new is old for new, old in zip(items, value)):
            return value
        return getattr(value, "_make", tuple)(items)

    def _definition(self, eqn: core.JaxprEqn) -> Callable[..., Any] | None:
        name = eqn.primitive.name
        if CALLS.get(name) in eqn.params or name in CONTROL_FLOW:
            return None
        # A rule has no way to return the state of the checks in a jaxpr that it calls.
        bodies = list(core.jaxprs_in_params(eqn.params))
        if name in self._ruled and not (bodies and any(map(is_check, equations(*bodies)))):
            return None
        # A definition may name the mesh's axes. The rule for `shard_map` opens it later.
        if any(caller.primitive.name == "shard_map" for caller in self._callers):
            return None
        return lowered_function(eqn.primitive)


def _traced(function: Callable[..., Any], eqn: core.JaxprEqn) -> core.Jaxpr:
    call = functools.partial(function, **eqn.params)
    with eqn.ctx.manager:
        return jax.make_jaxpr(lambda *operands: call(*operands))(*(x.aval for x in eqn.invars))
