"""Turning checks into values: the program also returns which of them failed first.

The program runs on after a failure, with values that its author has ruled out. So from then on no
loop takes another step, and nothing outside of JAX is called.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jax2tf._base.errors import ConversionError
from jax2tf._base.jaxprs import CALLBACKS, CALLS, argument_specs, equations
from jax2tf._base.rerun import where_running
from jax2tf._compat.jax.checks import checkify_failures, is_checkify
from jax2tf._compat.jax.jaxprs import like_equation, scan_counts, source_line

from .assertions import Checks
from .messages import Message, template
from .recognize import error_if, is_check

type Arrays = list[Any]
# The code of `Checks`, and then the values that its messages show.
type State = list[Any]

_OUTSIDE = (*CALLBACKS, "call_tf")


def with_failures(jaxpr: core.Jaxpr) -> tuple[core.Jaxpr, Checks]:
    """The jaxpr without checks, and with their state after its results."""
    table = _Table(jaxpr)
    checks = Checks(tuple(table.messages), tuple(table.lines), len(table.avals))

    def run(*args: jax.Array) -> Arrays:
        state = [np.int32(0), *(jnp.zeros(aval.shape, aval.dtype) for aval in table.avals)]
        results, state = _Threading(table).run(jaxpr, args, state)
        return [*results, *state] if checks else results

    return jax.make_jaxpr(run)(*argument_specs(jaxpr.in_avals)), checks


class _Table:
    """Numbers the messages and the values that they show, which loops must know in advance."""

    def __init__(self, jaxpr: core.Jaxpr) -> None:
        self.messages: list[Message] = []
        self.lines: list[str] = []
        self.avals: list[Any] = []
        self.first_code: dict[int, int] = {}  # by the id of an equation
        self.slots: dict[tuple[int, int], int] = {}  # by that id and an operand's position
        self._visit(jaxpr, (), set())

    def _visit(
        self, jaxpr: core.Jaxpr, callers: tuple[core.JaxprEqn, ...], seen: set[core.Jaxpr]
    ) -> None:
        seen.add(jaxpr)
        for eqn in jaxpr.eqns:
            if is_check(eqn):
                messages = self._messages(eqn)
                self.first_code[id(eqn)] = len(self.messages) + 1
                self.messages += messages
                self.lines += [source_line(eqn, *callers)] * len(messages)
            for body in core.jaxprs_in_params(eqn.params):
                if body not in seen:
                    self._visit(body, (eqn, *callers), seen)

    def _messages(self, eqn: core.JaxprEqn) -> list[Message]:
        if found := error_if(eqn):
            return [(message,) for message in found.messages]
        return [
            template(failure.exception, dict(self._slot(eqn, index) for index in failure.shown))
            for failure in checkify_failures(eqn)
        ]

    def _slot(self, eqn: core.JaxprEqn, operand: int) -> tuple[int, Any]:
        slot = self.slots.setdefault((id(eqn), operand), len(self.avals))
        if slot == len(self.avals):
            self.avals.append(eqn.invars[operand].aval)
        return slot, self.avals[slot]


class _Threading:
    """Evaluates jaxprs, and passes the state through their calls, branches and loops."""

    def __init__(self, table: _Table) -> None:
        self._table = table
        self._may_have_failed = False

    def run(self, jaxpr: core.Jaxpr, args: Sequence[Any], state: State) -> tuple[Arrays, State]:
        values = dict(zip(jaxpr.all_invars, [*jaxpr.consts, *args], strict=True))

        def read(atom: Any) -> Any:
            is_literal: bool = isinstance(atom, core.Literal)
            return atom.val if is_literal else values[atom]

        for eqn in jaxpr.eqns:
            with like_equation(eqn, unsharded=False):
                results, state = self._equation(eqn, list(map(read, eqn.invars)), state)
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars)), state

    def _equation(self, eqn: core.JaxprEqn, operands: Arrays, state: State) -> tuple[Arrays, State]:
        name, params = eqn.primitive.name, eqn.params
        parts = [eqn, *equations(*core.jaxprs_in_params(params))]
        check = next((part for part in parts if id(part) in self._table.first_code), None)
        self._may_have_failed |= check is not None
        must_stop = any(part.primitive.name in ("while", *_OUTSIDE) for part in parts)
        if check is None and not (self._may_have_failed and must_stop):
            return _bind(eqn, operands), state
        if check is eqn:
            return self._check(eqn, operands, state)
        if CALLS.get(name) in params:
            return self.run(params[CALLS[name]], operands, state)
        match name:
            case "cond":
                branches = [functools.partial(self.run, branch) for branch in params["branches"]]
                return lax.switch(operands[0], branches, operands[1:], state)
            case "while":
                return self._while(eqn, operands, state)
            case "scan":
                return self._scan(eqn, operands, state)
        if check is not None:
            raise ConversionError(
                f"the check at {source_line(check, eqn)} is inside a {name}, from where its "
                "failure cannot be returned. Make the check before that call or after it."
            )
        zeros = lambda: [jnp.zeros_like(x) for x in argument_specs([v.aval for v in eqn.outvars])]
        return lax.cond(state[0] == 0, lambda: _bind(eqn, operands), zeros), state

    def _check(self, eqn: core.JaxprEqn, operands: Arrays, state: State) -> tuple[Arrays, State]:
        first = self._table.first_code[id(eqn)]
        if found := error_if(eqn):
            (index,) = core.jaxpr_as_fun(found.choice)(*operands[1:])
            codes = first + jnp.asarray(index, np.int32) % len(found.messages)
            state = _record(state, operands[0] == 1, codes, {})
            return self.run(found.passing, operands[1:], state)
        for code, failure in enumerate(checkify_failures(eqn), first):
            failed = operands[failure.failed] & (operands[failure.code] == failure.number)
            shown = {self._table.slots[id(eqn), index]: operands[index] for index in failure.shown}
            state = _record(state, failed, np.int32(code), shown)
        return [], state

    def _while(self, eqn: core.JaxprEqn, operands: Arrays, state: State) -> tuple[Arrays, State]:
        test, body = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
        first = eqn.params["cond_nconsts"]
        second = first + eqn.params["body_nconsts"]
        if test.out_avals[0].ndim:
            _refuse_checkify(eqn)

        def tested(carry: Arrays, state: State) -> tuple[Any, Arrays, State]:
            (running,), state = self.run(test, [*operands[:first], *carry], state)
            return running, carry, state

        def step(running: Any, carry: Arrays, state: State) -> tuple[Any, Arrays, State]:
            new, state = self.run(body, [*operands[first:second], *carry], state)
            if running.ndim:
                new = where_running(running, new, carry)
            return tested(new, state)

        def goes_on(running: Any, carry: Arrays, state: State) -> jax.Array:
            return (running.any() if running.ndim else running) & (state[0] == 0)

        initial = tested(operands[second:], state)
        return lax.while_loop(_on_tuple(goes_on), _on_tuple(step), initial)[1:]

    def _scan(self, eqn: core.JaxprEqn, operands: Arrays, state: State) -> tuple[Arrays, State]:
        params = eqn.params
        constants, carried = scan_counts(params)

        def step(both: tuple[Arrays, State], items: tuple[Any, Arrays]) -> tuple[Any, Arrays]:
            args = [*operands[:constants], *both[0], *items[1]]
            results, state = self.run(params["jaxpr"], args, both[1])
            return (results[:carried], state), results[carried:]

        rest = operands[constants:]
        counter = lax.iota(np.int32, params["length"])  # a symbolic length needs an operand
        (carry, state), stacks = lax.scan(
            step,
            (rest[:carried], state),
            (counter, rest[carried:]),
            reverse=params["reverse"],
            unroll=params["unroll"],
        )
        return [*carry, *stacks], state


def _bind(eqn: core.JaxprEqn, operands: Arrays) -> Arrays:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def _on_tuple[T](fn: Callable[..., T]) -> Callable[[tuple[Any, ...]], T]:
    return lambda args: fn(*args)


def _record(state: State, failed: Any, code: Any, shown: dict[int, Any]) -> State:
    """The state after a check. An earlier failure stays."""
    is_first = jnp.logical_and(failed, state[0] == 0)
    new = {0: code} | {slot + 1: value for slot, value in shown.items()}
    return [lax.select(is_first, new[i], old) if i in new else old for i, old in enumerate(state)]


def _refuse_checkify(loop: core.JaxprEqn) -> None:
    """Members that have finished still run the body, on values that it was not meant for."""
    for eqn in equations(*core.jaxprs_in_params(loop.params)):
        if is_checkify(eqn) and checkify_failures(eqn):
            raise ConversionError(
                f"the check at {source_line(eqn, loop)} is in a while loop under jax.vmap, which "
                "checkify does not support. Apply checkify.checkify inside the vmap, and pass its "
                "error to checkify.check_error outside."
            )
