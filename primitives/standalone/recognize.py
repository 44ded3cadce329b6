"""The run-time checks of `checkify` and Equinox, found by the objects that their equations hold.

`eqx.error_if(x, failed, message)` traces to `cond(failed, raise_in_python, lambda: x)`.
"""

from typing import NamedTuple

from jax.extend import core

from jax2tf._compat import equinox
from jax2tf._compat.jax.checks import called_function, is_checkify


class ErrorIf(NamedTuple):
    """Both jaxprs take the operands of the `cond`, after the first."""

    messages: list[str]
    choice: core.Jaxpr  # gives the position of the message
    passing: core.Jaxpr


def is_check(eqn: core.JaxprEqn) -> bool:
    return is_checkify(eqn) or error_if(eqn) is not None


def error_if(eqn: core.JaxprEqn) -> ErrorIf | None:
    if eqn.primitive is not core.primitives.cond_p or len(eqn.params["branches"]) != 2:
        return None
    passing, failing = eqn.params["branches"]
    for position, call in enumerate(failing.eqns):
        function = called_function(call)
        if function and (messages := equinox.error_messages(function)) is not None:
            choice = failing.replace(eqns=failing.eqns[:position], outvars=call.invars)
            return ErrorIf(messages, choice, passing)
    return None
