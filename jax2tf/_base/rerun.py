"""The evaluator of jaxprs: it traces one anew, with some primitives or constants replaced."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from .._compat.jax.jaxprs import call_with_metadata, like_equation, scan_counts
from .jaxprs import CALLS, equations, nested

type Replacements = Mapping[str, Callable[..., Any]]


def rerun(
    jaxpr: core.Jaxpr,
    args: Sequence[Any],
    replacements: Replacements,
    *,
    constants: Mapping[int, jax.Array] = {},
    unsharded: bool = False,
) -> list[Any]:
    """Evaluates `jaxpr`, calling `replacements[name](*operands, **params)` for those primitives.

    `constants` has values for some of `replaceable_constants(jaxpr)`, by their ids. A call that
    holds something replaced is inlined, and so loses any custom derivative. With `unsharded` all
    calls are, and no type or parameter refers to a mesh afterwards.
    """

    def call(inner: core.Jaxpr, *operands: Any) -> list[Any]:
        return rerun(inner, operands, replacements, constants=constants, unsharded=unsharded)

    def holds_replaced(eqn: core.JaxprEqn) -> bool:
        bodies = list(core.jaxprs_in_params(eqn.params))
        if constants and _can_be_opened(eqn):
            held = replaceable_constants(*bodies)
            if any(id(constant) in constants for constant in held):
                return True
        return any(inner.primitive.name in replacements for inner in equations(*bodies))

    def read(atom: Any) -> Any:
        is_literal: bool = isinstance(atom, core.Literal)
        if not is_literal:
            return values[atom]
        # A literal's own type may name the mesh.
        return np.array(atom.val, atom.aval.dtype) if unsharded else atom.val

    def evaluate(eqn: core.JaxprEqn, operands: list[Any]) -> Any:
        name, params = eqn.primitive.name, eqn.params
        if name in replacements:
            return replacements[name](*operands, **params)
        if unsharded or holds_replaced(eqn):
            if name in _CONTROL_FLOW:
                return _CONTROL_FLOW[name](call, operands, params)
            if name == "xla_metadata_call":  # inlined, it would lose its scheduling group
                return call_with_metadata(params, lambda: call(params["jaxpr"], *operands))
            if CALLS.get(name) in params:
                return call(params[CALLS[name]], *operands)
        if unsharded:
            params = params | dict.fromkeys(params.keys() & {"sharding", "out_sharding"})
        return eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))

    given = [constants.get(id(constant), constant) for constant in jaxpr.consts]
    values = dict(zip(jaxpr.all_invars, [*given, *args], strict=True))
    for eqn in jaxpr.eqns:
        with like_equation(eqn, unsharded=unsharded):
            results = evaluate(eqn, list(map(read, eqn.invars)))
        values.update(zip(eqn.outvars, jax.tree.leaves(results), strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def replaceable_constants(*jaxprs: core.Jaxpr) -> list[Any]:
    """The constants, with those that a nested `jit` or a loop keeps to itself."""
    return [constant for inner in nested(jaxprs, _can_be_opened) for constant in inner.consts]


def _can_be_opened(eqn: core.JaxprEqn) -> bool:
    """Opening a call with a custom derivative or batching rule would lose that rule."""
    name = eqn.primitive.name
    is_call = CALLS.get(name) in eqn.params and not name.startswith("custom_")
    return is_call or name in _CONTROL_FLOW


def _scan(call: Callable[..., Any], operands: list[Any], params: Mapping[str, Any]) -> Any:
    constants, carried = scan_counts(params)

    def step(carry: list[Any], slices: list[Any]) -> Any:
        results = call(params["jaxpr"], *operands[:constants], *carry, *slices)
        return results[:carried], results[carried:]

    rest = operands[constants:]
    return lax.scan(step, rest[:carried], rest[carried:], params["length"], params["reverse"])


def _while(call: Callable[..., Any], operands: list[Any], params: Mapping[str, Any]) -> Any:
    first = params["cond_nconsts"]
    second = first + params["body_nconsts"]
    test = lambda carry: call(params["cond_jaxpr"], *operands[:first], *carry)[0]
    step = lambda carry: call(params["body_jaxpr"], *operands[first:second], *carry)
    if not params["cond_jaxpr"].out_avals[0].ndim:
        return lax.while_loop(test, step, operands[second:])

    def step_where_running(carry: list[Any]) -> list[Any]:
        running = test(carry)
        return where_running(running, step(carry), carry)

    return lax.while_loop(lambda carry: test(carry).any(), step_where_running, operands[second:])


def _cond(call: Callable[..., Any], operands: list[Any], params: Mapping[str, Any]) -> Any:
    branches = [lambda *args, branch=branch: call(branch, *args) for branch in params["branches"]]
    return lax.switch(operands[0], branches, *operands[1:])


_CONTROL_FLOW = {"scan": _scan, "while": _while, "cond": _cond}


def where_running(running: jax.Array, new: list[Any], old: list[Any]) -> list[Any]:
    """A while loop's next state under `vmap`, where the rows that have stopped keep their own."""
    masks = [lax.broadcast_in_dim(running, x.shape, range(running.ndim)) for x in old]
    return list(map(lax.select, masks, new, old))
