"""Traces a jaxpr anew, with some of its primitives replaced."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from .._compat.jax.jaxprs import call_with_metadata, like_equation, scan_counts
from .jaxprs import CALLS, equations

type Replacements = Mapping[str, Callable[..., Any]]


def rerun(
    jaxpr: Any, args: Sequence[Any], replacements: Replacements, *, unsharded: bool = False
) -> list[Any]:
    """Evaluates `jaxpr`, calling `replacements[name](*operands, **params)` for those primitives.

    Calls that hold a replaced primitive are inlined, and so lose any custom derivative. With
    `unsharded` all calls are, and no type or parameter refers to a mesh afterwards.
    """

    def call(inner: Any, *operands: Any) -> list[Any]:
        return rerun(inner, operands, replacements, unsharded=unsharded)

    def holds_replaced(eqn: core.JaxprEqn) -> bool:
        return any(
            inner.primitive.name in replacements
            for nested in core.jaxprs_in_params(eqn.params)
            for inner in equations(nested)
        )

    values = dict(zip(jaxpr.all_invars, [*jaxpr.consts, *args], strict=True))

    def read(var: Any) -> Any:
        is_literal: bool = isinstance(var, core.Literal)
        if not is_literal:
            return values[var]
        # A literal's own type may name the mesh.
        return np.array(var.val, var.aval.dtype) if unsharded else var.val

    def evaluate(eqn: core.JaxprEqn, operands: list[Any]) -> Any:
        name, params = eqn.primitive.name, eqn.params
        if name in replacements:
            return replacements[name](*operands, **params)
        if unsharded or holds_replaced(eqn):
            if name in RETRACE:
                return RETRACE[name](call, operands, params)
            if name == "xla_metadata_call":  # inlined, it would lose its scheduling group
                return call_with_metadata(params, lambda: call(params["jaxpr"], *operands))
            if CALLS.get(name) in params:
                return call(params[CALLS[name]], *operands)
        if unsharded:
            params = params | dict.fromkeys(params.keys() & {"sharding", "out_sharding"})
        return eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(params))

    for eqn in jaxpr.eqns:
        with like_equation(eqn):
            results = evaluate(eqn, list(map(read, eqn.invars)))
        values.update(zip(eqn.outvars, jax.tree.leaves(results), strict=True))
    return [read(var) for var in jaxpr.outvars]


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
    return lax.while_loop(
        lambda carry: call(params["cond_jaxpr"], *operands[:first], *carry)[0],
        lambda carry: call(params["body_jaxpr"], *operands[first:second], *carry),
        operands[second:],
    )


def _cond(call: Callable[..., Any], operands: list[Any], params: Mapping[str, Any]) -> Any:
    branches = [lambda *args, branch=branch: call(branch, *args) for branch in params["branches"]]
    return lax.switch(operands[0], branches, *operands[1:])


RETRACE = {"scan": _scan, "while": _while, "cond": _cond}
